"""The processes of a run, and what they tell each other. It all stays on the host, over gloo."""

import atexit
import contextlib
import datetime
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tpuloop.distributed import cluster, rendezvous
from tpuloop.errors import ConfigError, Error
from tpuloop.process import STREAM_ERRORS

T = TypeVar("T")

FAILURE = "failure"  # where the Board holds the first error: its exit status and its text
# The watchdog times the waits: unlike gloo, it can say why, and knows if a rank is still building.
PATIENCE = datetime.timedelta(days=7)

_attempt: int | None = None  # which of the meetings on its store made the default group


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class Group:
    """The ranks of a run. Every rank must call each method, in the same order."""

    def __init__(self, process_group: "dist.ProcessGroup | None" = None) -> None:
        self.process_group = process_group
        self.rank = process_group.rank() if process_group else 0
        self.size = process_group.size() if process_group else 1

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        if self.process_group is None:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.process_group)
        return values

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        return self.all_gather(value if self.rank == 0 else None)[0]

    def all_max(self, values: list[int]) -> list[int]:
        """Each value's maximum over the ranks: one small message, cheap enough for each step."""
        if self.process_group is None:
            return values
        tensor = torch.tensor(values, dtype=torch.int32, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.process_group)
        return tensor.tolist()

    def all_or_none(self, work: Callable[[], T]) -> T:
        """This rank's result of `work`. If it raises an `Error` on any rank, all ranks raise it."""
        own = None
        try:
            result = work()
        except Error as error:
            own = error
        for rank, raised in enumerate(self.all_gather(own)):
            if raised is not None:
                raise own if own is not None and rank == self.rank else raised
        return result

    def check_equal(self, what: str, value: object) -> None:
        first, *others = self.all_gather(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ConfigError(f"{what} differs: {first} on rank 0, but {other} on rank {rank}")


class Board:
    """A key-value store that all ranks can read, even when their collectives are stuck."""

    def __init__(self, store: Any, attempt: int | str = 1) -> None:
        self._store = dist.PrefixStore(f"tpuloop/board/{attempt}", store)

    @classmethod
    def of_default_group(cls) -> "Board":
        """On a connection of its own: the group's is locked while it waits for a late rank."""
        store: Any = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # if the user made the group
        return cls(store.clone(), _attempt or f"restart-{restarts}")

    def post(self, key: str, value: Any) -> bool:
        """Whether this was the first notice under `key`. Only the first is kept."""
        first = self._store.add(f"{key}/count", 1) == 1
        if first:
            self._store.set(key, json.dumps(value))
        return first

    def add(self, key: str, amount: int) -> int:
        """Add to a count that all ranks share, and return it."""
        return int(self._store.add(key, amount))

    def read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None


def meet_ranks(timeout_s: float, cuda: bool = False) -> None:
    """Make the default group, if this is one of several ranks that a launcher has started."""
    place = cluster.place(os.environ)
    if place.size == 1 or dist.is_initialized():
        return
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise ConfigError(
                f"RANK and WORLD_SIZE say that this is one of {place.size} ranks, but {name} is "
                "not set. Set it to where rank 0 is to listen, or unset RANK to run alone."
            )
    if place.size > place.local_size:
        rendezvous.make_gloo_reachable(os.environ["MASTER_ADDR"])
    timeout = datetime.timedelta(seconds=timeout_s) + PATIENCE
    backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
    _meet(rendezvous.store_of_launcher(timeout), place.rank, place.size, backend, timeout)


def meet_pod(rank: int, size: int, find_rank_0: Callable[[], str]) -> Group:
    """The hosts of an SPMD job, which the TPU's runtime has numbered in an order of its own.

    They meet where the environment says, or else at the address that `find_rank_0` gives.
    """
    if not dist.is_initialized():
        hosts = cluster.scheduled_hosts(os.environ) or cluster.pod_hosts(os.environ)
        if hosts is None:
            hosts = cluster.Hosts(size, rank, find_rank_0(), cluster.port(os.environ), rank == 0)
            if hosts.address == "localhost":  # torch_xla knows only of this slice's hosts
                raise ConfigError(
                    f"this TPU has {size} hosts in several slices, and nothing says where they "
                    "can meet. On each, set RANK to its own number from 0, WORLD_SIZE to "
                    f"{size}, and MASTER_ADDR to the address of number 0."
                )
        rendezvous.make_gloo_reachable(hosts.address)
        _meet(rendezvous.open_store(hosts, PATIENCE), rank, size, "gloo", PATIENCE)
    if (dist.get_rank(), dist.get_world_size()) != (rank, size):
        raise ConfigError(
            f"torch.distributed has this process as rank {dist.get_rank()} of "
            f"{dist.get_world_size()}, but the TPU has it as host {rank} of {size}. Leave "
            "init_process_group to tpuloop."
        )
    return Group(dist.group.WORLD)


def join(timeout_s: float, purpose: str = "loop") -> Group:
    """The ranks that have met. A group serves one thread, so each `purpose` gets its own."""
    if world_size() == 1:
        return Group()
    timeout = datetime.timedelta(seconds=timeout_s) + PATIENCE
    return Group(_host_group(dist.group.WORLD, purpose, timeout))


def _meet(store: Any, rank: int, size: int, backend: str, timeout: datetime.timedelta) -> None:
    global _attempt
    _attempt = rendezvous.agree_on_attempt(store, rank, size)
    own = dist.PrefixStore(f"tpuloop/group/{_attempt}", store)
    with _hushed():
        dist.init_process_group(backend, store=own, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_leave)


@functools.cache
def _host_group(_world: object, _purpose: str, timeout: datetime.timedelta) -> Any:
    with _hushed():
        return dist.new_group(backend="gloo", timeout=timeout)


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """gloo prints a line to standard output on every rank, for every group."""
    with contextlib.suppress(*STREAM_ERRORS):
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
