"""Worker processes that make batches: how many, how they start, and when their data is stale."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import functools
import multiprocessing.connection
import os
import re
import resource
import shutil
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from tpuloop import values
from tpuloop.data.batches import CannotPickle, DataError, Source, failure
from tpuloop.data.seeding import search_data
from tpuloop.errors import Error
from tpuloop.process import NO_CONTEXT, STOP_SIGNALS, die_with_parent
from tpuloop.search import Found, Guard, Search, roots
from tpuloop.state import HOOKS, Cursor, State
from tpuloop.values import Packed

_FOLDER = "/dev/shm"
_SIGNS = re.compile(r"out of shared memory|file </torch_.*No space left")
_CLIENTS = ("gcsfs.core", "GCSFileSystem"), ("s3fs.core", "S3FileSystem")
_WINDOW = 16  # steps
_CHEAP_S = 0.002  # to make a batch. Handing one over from a worker costs about as much
_TOO_MUCH_WAITING = 0.25  # of the time
_MOST = 16
_BATCHES_HELD = 4  # in shared memory, for each worker
MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")  # a container's
_SLOWEST_LOOK_S, _SLOW_LOOKS = 0.1, 3  # beyond the time to make a batch, and so many in a row


def _make(source: Any, start: int) -> Packed | Error:
    """Hands a worker's DataError over as it is: DataLoader would wrap it in a second traceback."""
    try:
        return _share(source[start])
    except (DataError, CannotPickle) as error:
        return error


def _start_worker(parent: int | None, _number: int) -> None:
    """A worker keeps going through a signal, for the save. It may start processes of its own."""
    if parent is None:  # a fork server stands between it and the training process
        threading.Thread(target=_die_with_trainer, daemon=True).start()
    else:
        die_with_parent(parent)
    multiprocessing.current_process().daemon = False  # or it could have no children
    pipe = _take_children_along() if sys.platform == "linux" else []
    for number in STOP_SIGNALS:  # not SIG_IGN or a mask, which children would inherit
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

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
def in_workers(source: Source, starts: range, count: int, pin: bool, forks: bool) -> Iterator[Any]:
    """The batches at `starts`. Unless it `forks`, they may begin with a CannotPickle."""
    if forks:
        yield from _run_workers(source, starts, count, pin, NO_CONTEXT)
    else:
        from tpuloop.data import pickled

        with pickled.copy_of(source) as copy:
            yield from _run_workers(copy, starts, count, pin, pickled.starting_workers())


def _run_workers(
    source: Any, starts: range, count: int, pin: bool, starting: AbstractContextManager[None]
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
    # Until workers can shrug them off.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with starting:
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


def _share(batch: Packed) -> Packed:
    """For a worker. DataLoader would do this on a thread that drops the batch if it fails."""
    try:
        for tensor in batch.tensors:
            if tensor.is_cpu and tensor.layout is torch.strided:
                tensor.share_memory_()
    except RuntimeError:
        raise failure("a worker could not hand its batch over") from None
    return batch


@contextlib.contextmanager
def explaining_shared_memory() -> Iterator[None]:
    """A container's /dev/shm has 64 MB by default, and torch's errors do not say what to do."""
    try:
        yield
    except (RuntimeError, DataError) as error:
        if not _SIGNS.search(f"{error}\n{error.__cause__}"):
            raise
        size = shutil.disk_usage(_FOLDER).total / 2**20
        raise Error(
            f"the data workers seem to have filled {_FOLDER}, which holds {size:,.0f} MB. Each "
            "keeps a few batches there. Lower data.workers (0 needs none), or enlarge it: with "
            "--shm-size in Docker, or an emptyDir with `medium: Memory` in Kubernetes. The error "
            f"was: {str(error.__cause__ or error).strip().splitlines()[-1]}"
        ) from None


def has_grpc() -> bool:
    """Once gRPC has started, a fork may crash."""
    channels = "_storage_control_client", "_grpc_client"
    return any(getattr(client, name, None) for client in bucket_clients() for name in channels)


def bucket_clients() -> list[Any]:
    """Those that the user's code has opened in this process. None survives a fork."""
    kinds = [
        getattr(sys.modules[module], name) for module, name in _CLIENTS if module in sys.modules
    ]
    kinds += [subclass for kind in kinds for subclass in kind.__subclasses__()]
    return [client for kind in kinds for client in list(vars(kind).get("_cache", {}).values())]


class WorkerCount:
    """How many workers make the batches. No result depends on it, so it may follow the clock.

    Without a `setting` it starts at `usual`, and not at 0: a dataset that has opened its files
    in the training process could not be forked afterwards.
    """

    def __init__(self, setting: int | None, usual: int) -> None:
        self.count = usual if setting is None else setting
        self._follows = setting is None
        self.making_times = collections.deque[float](maxlen=_WINDOW)  # of the latest batches
        self.start(_MOST, can_restart=False)

    def start(self, limit: int, can_restart: bool) -> None:
        """The data can use `limit` workers at most."""
        self._limit, self._can_restart = limit, can_restart
        self._steps, self._waited_s, self._since = 0, 0.0, time.perf_counter()

    def observe(self, batches: Sequence[Packed], waited_s: float) -> bool:
        """Of one step. Returns whether the count has changed."""
        self._steps += 1
        self._waited_s += waited_s
        if self._steps % _WINDOW or not (self._follows and self._can_restart and self.count):
            return False
        now, before = time.perf_counter(), self.count
        waits = self._waited_s > _TOO_MUCH_WAITING * (now - self._since)
        self._waited_s, self._since = 0.0, now
        if self._are_cheap():
            self.count = 0
        elif waits and self._steps > _WINDOW:  # the first steps wait for workers to start
            self.count = max(before, min(2 * before, self._limit, _room(batches[0])))
        return self.count != before

    def advice(self) -> str | None:
        """For a loop that mostly waits for data. None if there is nothing to gain."""
        if self._are_cheap():
            return "Samples are cheap, so set data.workers: 0." if self.count else None
        if self.count >= self._limit == 1:
            return "One worker reads a stream: decode in parallel inside it, or split it by rank."
        if self.count < min(self._limit, max(_cores(), 1)):
            return f"Raise data.workers (now {self.count}), or make samples cheaper to load."
        return "Make samples cheaper to load. More workers help only if loading waits on a network."

    def making_s(self) -> float:
        """The usual time to make a batch."""
        return statistics.median(self.making_times or [0])

    def _are_cheap(self) -> bool:
        return self.making_s() < _CHEAP_S


def _ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _cores() -> int:
    """For this rank."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(own or 1, (os.cpu_count() or 1) // _ranks_here())


def _room(batch: Packed) -> int:
    """The workers that this rank has cores and memory for, if each copied all of the process."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # there is none, or it is "max"
        memory = min(memory, int(MEMORY_LIMIT.read_text()))
    copies = memory // (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    size = sum(tensor.numel() * tensor.element_size() for tensor in batch.tensors)
    fitting = min(copies // 2, shared // (_BATCHES_HELD * size + 1)) // _ranks_here()
    return min(_cores(), fitting, _MOST)


class Copies:
    """Make it when the copies are taken. Large parts are compared only if a hook names them."""

    def __init__(self, data: dict[str, Any], engine: Any) -> None:
        named = {values.memory_of(each.value) for each in search_hooks(engine).found.values()}
        self.large: list[str] = []
        self._slow_looks = 0

        def in_full(found: Found) -> bool:
            if is_named := values.memory_of(found.value) in named:
                self.large.append(found.path)
            return is_named

        self._guard = Guard(search_data(data, generators=False), in_full)

    def changed(self) -> str | None:
        """The path of something that has changed since."""
        return None if self._guard.holds() else next(self._guard.changes(), [None])[0]

    def is_too_slow(self, extra_s: float) -> bool:
        """Given how much longer a look has taken than making a batch does."""
        self._slow_looks = self._slow_looks + 1 if extra_s > _SLOWEST_LOOK_S else 0
        return bool(self.large) and self._slow_looks >= _SLOW_LOOKS


def search_hooks(engine: Any) -> Search:
    """What the hooks that run during training can reach by the names in their code."""

    def by_name(found: Found) -> bool:
        obj, module = found.value, type(found.value).__module__
        return (
            isinstance(obj, Dataset)
            or obj is engine
            or module.startswith("tpuloop.")
            or values.is_users(module)
        )

    return Search(roots({"self": engine}), HOOKS, by_name, skip=lambda v: isinstance(v, State))


def tracked_by(data: dict[str, Any], state: State) -> dict[str, Any]:
    """The tracked objects that share a part with the data, so that making a batch may change."""
    in_data = _parts(search_data(data))

    def shares(name: str, obj: Any) -> bool:
        if state.dataset_length is None and obj is data.get("data.train"):
            return False  # a stream's state travels with its batches
        if id(obj) in in_data or isinstance(obj, nn.Module | Optimizer | LRScheduler | Cursor):
            return id(obj) in in_data
        return not in_data.isdisjoint(_parts(search_data({name: obj})))

    return {name: obj for name, obj in state.tracked.items() if shares(name, obj)}


def _parts(search: Search) -> set[int]:
    code = type, ModuleType, FunctionType
    return {key for key, found in search.found.items() if not isinstance(found.value, code)}
