"""How many workers make the batches. No result depends on it, so it may follow the clock."""

import collections
import contextlib
import os
import resource
import shutil
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from tpuloop.trees import Packed

_WINDOW = 16  # steps
_CHEAP_S = 0.002  # to make a batch. Handing one over from a worker costs about as much
_TOO_MUCH_WAITING = 0.25  # of the time
_MOST = 16
_BATCHES_HELD = 4  # in shared memory, for each worker
MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")  # a container's


class WorkerCount:
    """Without a `setting` it starts at `usual`, and not at 0: a dataset that has opened its files
    in the training process could not be forked afterwards.
    """

    def __init__(self, setting: int | None, usual: int) -> None:
        self.count = usual if setting is None else setting
        self._follows = setting is None
        self._making_s = collections.deque[float](maxlen=_WINDOW)  # of the latest batches
        self.start(_MOST, can_restart=False)

    def start(self, limit: int, can_restart: bool) -> None:
        """The data can use `limit` workers at most."""
        self._limit, self._can_restart = limit, can_restart
        self._steps, self._waited_s, self._since = 0, 0.0, time.perf_counter()

    def observe(self, batches: Sequence[Packed], waited_s: float) -> bool:
        """Of one step. Returns whether the count has changed."""
        self._making_s.append(batches[0].making_s)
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
        return statistics.median(self._making_s or [0])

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
