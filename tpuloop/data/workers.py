"""Run a source's batches through worker processes, if any, and on to the device."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import functools
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from tpuloop.data import handover, shared_memory
from tpuloop.data.source import DataError, Source
from tpuloop.errors import Error
from tpuloop.process import die_with_parent
from tpuloop.trees import Packed

_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}

# Moves batches to the device. It takes their tensors, their rows, and whether it may run ahead.
ToDevice = Callable[[Iterator[list[Tensor]], int, bool], Generator[list[Tensor]]]


def fetch(
    source: Source, starts: range, workers: int, pin: bool, may_fork: bool, to_device: ToDevice
) -> Generator[Packed]:
    """The batches at `starts`, on the device. Close the generator to end its workers.

    Without `may_fork`, it may raise CannotHandOver before the first batch.
    """
    if workers == 0:
        # Not ahead: a thread that ran the dataset would share the global generators with the step.
        yield from _send(map(source.__getitem__, starts), to_device, source.rows, ahead=False)
    else:
        with contextlib.ExitStack() as stack:
            maker = source if may_fork else stack.enter_context(handover.parcel_of(source))
            batches = stack.enter_context(_workers(maker, starts, workers, pin))
            yield from _send(batches, to_device, source.rows, ahead=True)


def _send(
    batches: Iterator[Packed | Error], to_device: ToDevice, rows: int, ahead: bool
) -> Iterator[Packed]:
    """MpDeviceLoader would take an error for the end of the data, so errors go around it."""
    waiting: collections.deque[Packed] = collections.deque()
    errors: list[BaseException] = []

    def tensors() -> Iterator[list[Tensor]]:
        try:
            for batch in batches:
                if isinstance(batch, Error):
                    raise batch
                waiting.append(batch._replace(on_host=batch.tensors))
                yield batch.tensors
        except Exception as error:
            errors.append(error)

    with contextlib.closing(to_device(tensors(), rows, ahead)) as sent:
        for on_device in sent:
            yield waiting.popleft()._replace(tensors=on_device)
    if errors:
        raise errors[0]


def _make(source: Source | handover.Parcel, start: int) -> Packed | Error:
    """Hands a worker's DataError over as it is: DataLoader would wrap it in a second traceback."""
    try:
        return shared_memory.share(source[start])
    except (DataError, handover.CannotHandOver) as error:
        return error


def _start_worker(parent: int | None, _number: int) -> None:
    """A worker keeps going through a signal, for the save. It may start processes of its own."""
    if parent is None:  # a fork server stands between it and the training process
        threading.Thread(target=_die_with_trainer, daemon=True).start()
    else:
        die_with_parent(parent)
    multiprocessing.current_process().daemon = False  # or it could have no children
    pipe = _take_children_along() if sys.platform == "linux" else []
    for number in _STOPS:  # not SIG_IGN or a mask, which children would inherit
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)

    def in_child() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a pool ends its processes with it
        while pipe:
            os.close(pipe.pop())

    os.register_at_fork(after_in_child=in_child)


def _die_with_trainer() -> None:
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    trainer.join()
    os._exit(1)


def _take_children_along() -> list[int]:
    """Have Linux kill all that this process starts, once it dies in any way.

    It leads a new process group, and holds both ends of a pipe. Its death closes one end first,
    and the other end is set to report that to the group with SIGKILL.
    """
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # so that it can still print to a terminal
    pipe = list(os.pipe())
    for end in pipe:
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return pipe


@contextlib.contextmanager
def _workers(
    source: Source | handover.Parcel, starts: range, count: int, pin: bool
) -> Iterator[Any]:
    forks = isinstance(source, Source)
    method = ("fork" if forks else "forkserver") if sys.platform == "linux" else None
    loader: DataLoader[Any] = DataLoader(
        starts,  # type: ignore[arg-type]
        batch_size=None,
        num_workers=count,
        collate_fn=functools.partial(_make, source),
        pin_memory=pin,
        worker_init_fn=functools.partial(_start_worker, os.getpid() if forks else None),
        generator=torch.Generator(),  # or DataLoader would draw from the global one
        multiprocessing_context=method,
    )
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # until workers can shrug them off
    try:
        with contextlib.nullcontext() if forks else handover.starting_workers():
            iterator: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    try:
        yield iterator
    except (OSError, EOFError) as error:  # how a death shows when a batch was on its way
        sentinels = {worker.sentinel: worker for worker in iterator._workers}
        for ended in multiprocessing.connection.wait(list(sentinels), timeout=2):
            raise DataError(
                f"DataLoader worker (pid {sentinels[ended].pid}) died. "
                "If memory ran out, lower data.workers."
            ) from error
        raise
    finally:
        iterator._shutdown_workers()
        for worker in iterator._workers:
            worker.kill()  # it ignores SIGTERM, so DataLoader cannot end a stuck one
            worker.join()
