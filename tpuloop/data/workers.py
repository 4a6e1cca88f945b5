"""How many workers make the batches, and when their copy of the data is stale."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import resource
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from tpuloop import values
from tpuloop.data.batches import DataError
from tpuloop.data.seeding import search_data
from tpuloop.errors import Error
from tpuloop.search import Found, Guard, Search, roots
from tpuloop.state import HOOKS, Cursor, State
from tpuloop.values import FlatTree

_FOLDER = "/dev/shm"
_SIGNS = re.compile(r"out of shared memory|file </torch_.*No space left")
_WINDOW = 16  # steps
_CHEAP_S = 0.002  # to make a batch. Handing one over from a worker costs about as much
_TOO_MUCH_WAITING = 0.25  # of the time
_MOST = 16
_BATCHES_HELD = 4  # in shared memory, for each worker
MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")  # a container's
_SLOWEST_LOOK_S, _SLOW_LOOKS = 0.1, 3  # beyond the time to make a batch, and so many in a row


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

    def observe(self, batches: Sequence[FlatTree], waited_s: float) -> bool:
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


def _room(batch: FlatTree) -> int:
    """The workers that this rank has cores and memory for, if each copied all of the process."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # there is none, or it is "max"
        memory = min(memory, int(MEMORY_LIMIT.read_text()))
    copies = memory // (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    shared = shutil.disk_usage(_FOLDER).free if os.path.isdir(_FOLDER) else 0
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
