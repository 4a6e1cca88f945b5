"""Run a source's batches through worker processes, if any, and on to the device."""

from __future__ import annotations

import collections
import contextlib
import functools
import multiprocessing.connection
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from tpuloop.data.batches import Packed
from tpuloop.data.sources import DataError, Source
from tpuloop.process import die_with_parent


class Device(Protocol):
    """What loading needs from a back end. `rows` is the length of a batch in this process."""

    pin_memory: bool

    def send(self, tensors: list[Tensor], rows: int) -> list[Tensor]: ...

    def feed(self, batches: Iterator[list[Tensor]], rows: int) -> Generator[list[Tensor]]: ...


def load(source: Source, starts: range, workers: int, device: Device) -> Generator[Packed]:
    """The batches at `starts`, on the device. Close the generator to end its workers."""
    if workers == 0:
        # A prefetch thread would share the global generators with the step, so there is none.
        for start in starts:
            tensors, outline, position = source[start]
            yield Packed(device.send(tensors, source.rows), outline, position)
        return
    with _workers(source, starts, workers, device.pin_memory) as packed:
        yield from _feed(packed, functools.partial(device.feed, rows=source.rows))


def _feed(
    packed: Iterator[Packed | DataError],
    feed: Callable[[Iterator[list[Tensor]]], Generator[list[Tensor]]],
) -> Iterator[Packed]:
    """The feeding thread would take an error for the end of the data, so errors go around it."""
    rests: collections.deque[Any] = collections.deque()
    errors: list[BaseException] = []

    def tensors() -> Iterator[list[Tensor]]:
        try:
            for item in packed:
                if isinstance(item, DataError):
                    raise item
                rests.append(item[1:])
                yield item.tensors
        except Exception as error:
            errors.append(error)

    with contextlib.closing(feed(tensors())) as fed:
        for on_device in fed:
            yield Packed(on_device, *rests.popleft())
    if errors:
        raise errors[0]


class _Caught:
    """Hands a worker's DataError over as it is: DataLoader would wrap it in a second traceback."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __getitem__(self, start: int) -> Any:
        try:
            return self.source[start]
        except DataError as error:
            return error


@contextlib.contextmanager
def _workers(source: Source, starts: Iterable[int], count: int, pin: bool) -> Iterator[Any]:
    loader: DataLoader[Any] = DataLoader(
        _Caught(source),  # type: ignore[arg-type]
        batch_size=None,
        sampler=starts,
        num_workers=count,
        collate_fn=_unchanged,
        pin_memory=pin,
        worker_init_fn=functools.partial(_start_worker, os.getpid()),
        generator=torch.Generator(),  # or DataLoader would draw from the global one
        multiprocessing_context="fork" if sys.platform == "linux" else None,
    )
    # Workers inherit this mask, so a signal to the whole group leaves them working for the save.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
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
            worker.kill()  # a stuck one is deaf to DataLoader's SIGTERM
            worker.join()


def _start_worker(parent: int, _number: int) -> None:
    die_with_parent(parent)


def _unchanged(item: Any) -> Any:
    return item
