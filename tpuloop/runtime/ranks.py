"""The processes of a run, and what they tell each other. It all stays on the host, over gloo."""

import atexit
import contextlib
import datetime
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

_SLACK_S = 60  # the watchdog, which can say why, must time out before gloo does


def launched() -> bool:
    """Whether this is one of several ranks that torchrun or `parallel.processes` started."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.group = group
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1

    @staticmethod
    def join(timeout_s: float, cuda: bool = False, purpose: str = "loop") -> "Ranks":
        """The ranks of this run. A group serves one thread, so each `purpose` has its own."""
        timeout = datetime.timedelta(seconds=timeout_s + _SLACK_S)
        if launched() and not dist.is_initialized():
            with _hushed():
                dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=timeout)
            atexit.register(_leave)
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return Ranks()
        return Ranks(_host_group(dist.group.WORLD, purpose, timeout))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        if self.group is None:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def first(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        return self.gather(value if self.rank == 0 else None)[0]

    def highest(self, values: list[int]) -> list[int]:
        """Each value's maximum over the ranks: one small message, cheap enough for each step."""
        if self.group is None:
            return values
        tensor = torch.tensor(values, dtype=torch.int32, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()


@functools.cache
def _host_group(_world: object, _purpose: str, timeout: datetime.timedelta) -> Any:
    with _hushed():
        return dist.new_group(backend="gloo", timeout=timeout)


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """gloo prints a line to standard output on every rank, for every group."""
    sys.stdout.flush()
    output = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)


def _leave() -> None:
    """Groups that are left to the interpreter's shutdown can abort it."""
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
