"""The processes of a run: how they meet, and what they tell each other, on the host over gloo."""

import atexit
import contextlib
import datetime
import functools
import ipaddress
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tpuloop.distributed import cluster
from tpuloop.distributed.cluster import Hosts
from tpuloop.errors import ConfigError, Error, OutOfStep, describe, error_with_status, on_all_ranks
from tpuloop.process import flush

T = TypeVar("T")

FAILURE = "failure"  # where the SharedStore holds the first error: its exit status and its text
# The watchdog times the waits: unlike gloo, it can say why, and knows if a rank is still building.
NO_TIMEOUT = datetime.timedelta(days=7)

_attempt: int | None = None  # which of the meetings on its store made the default group
_POLL_S = 0.02
_ROUTES = Path("/proc/net/route")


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

    def raise_together(self, what: str, own: Exception | None) -> None:
        """If any rank has an error, all raise one that is marked `on_all_ranks`."""
        if not self.all_max([own is not None])[0]:
            return
        # As text, since not every error pickles. A rank may be out of step because another failed.
        report = None if own is None else (isinstance(own, OutOfStep), self.rank, *describe(own))
        out_of_step, rank, status, text = min(filter(None, self.all_gather(report)))
        if own is None or isinstance(own, OutOfStep) != out_of_step:
            own = error_with_status(status, f"{what} failed on rank {rank}: {text}")
        raise on_all_ranks(own)

    def first_reason(self, own: str | None) -> str | None:
        """The reason of the first rank that has one, on all ranks."""
        if not self.all_max([own is not None])[0]:
            return None
        reasons = self.all_gather(own)
        rank, reason = next((n, each) for n, each in enumerate(reasons) if each is not None)
        return reason if None not in reasons else f"on rank {rank} {reason}"

    def check_equal(self, what: str, value: object) -> None:
        first, *others = self.all_gather(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ConfigError(f"{what} differs: {first} on rank 0, but {other} on rank {rank}")


class SharedStore:
    """A key-value store that all ranks can read, even when their collectives are stuck."""

    def __init__(self, store: Any, attempt: int | str = 1) -> None:
        self._store = dist.PrefixStore(f"tpuloop/shared/{attempt}", store)

    @classmethod
    def of_default_group(cls) -> "SharedStore":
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


def meet_ranks(cuda: bool = False) -> None:
    """Make the default group, if this is one of several ranks that a launcher has started."""
    place = cluster.rank_info(os.environ)
    if place.size == 1 or dist.is_initialized():
        return
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise ConfigError(
                f"RANK and WORLD_SIZE say that this is one of {place.size} ranks, but {name} is "
                "not set. Set it to where rank 0 is to listen, or unset RANK to run alone."
            )
    if place.size > place.local_size:
        make_gloo_reachable(os.environ["MASTER_ADDR"])
    store, _, _ = next(dist.rendezvous("env://", timeout=NO_TIMEOUT))
    _meet(store, place.rank, place.size, "cpu:gloo,cuda:nccl" if cuda else "gloo")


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
        make_gloo_reachable(hosts.address)
        _meet(open_store(hosts, NO_TIMEOUT), rank, size, "gloo")
    if (dist.get_rank(), dist.get_world_size()) != (rank, size):
        raise ConfigError(
            f"torch.distributed has this process as rank {dist.get_rank()} of "
            f"{dist.get_world_size()}, but the TPU has it as host {rank} of {size}. Leave "
            "init_process_group to tpuloop."
        )
    return Group(dist.group.WORLD)


def host_group(purpose: str = "loop") -> Group:
    """The ranks that have met. A group serves one thread, so each `purpose` gets its own."""
    return Group(_new_group(dist.group.WORLD, purpose) if world_size() > 1 else None)


def _meet(store: Any, rank: int, size: int, backend: str) -> None:
    global _attempt
    _attempt = agree_on_attempt(store, rank, size)
    own = dist.PrefixStore(f"tpuloop/group/{_attempt}", store)
    with _without_stdout():
        dist.init_process_group(backend, store=own, rank=rank, world_size=size, timeout=NO_TIMEOUT)
    atexit.register(_leave)


@functools.cache
def _new_group(_world: object, _purpose: str) -> Any:
    with _without_stdout():
        return dist.new_group(backend="gloo", timeout=NO_TIMEOUT)


@contextlib.contextmanager
def _without_stdout() -> Iterator[None]:
    """gloo prints a line to standard output on every rank, for every group."""
    flush()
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
    _new_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def open_store(hosts: Hosts, timeout: datetime.timedelta) -> dist.Store:
    """Returns once the store answers, which on the host that serves it is at once."""
    return dist.TCPStore(
        hosts.address, hosts.port, is_master=hosts.serves, wait_for_workers=False, timeout=timeout
    )


def agree_on_attempt(store: dist.Store, rank: int, size: int) -> int:
    """A number that no earlier processes on this store have had. The first is 1.

    torchrun keeps its store when it restarts the ranks, with the dead ones' addresses in it. Its
    count of restarts will not do, since each host keeps its own. So each rank draws a ticket,
    which only the rank 0 that is alive now can answer. The watchdog times the wait.
    """
    store = dist.PrefixStore("tpuloop", store)
    if rank != 0:
        answer = f"answer/{store.add('tickets', 1)}"
        while not store.check([answer]):
            time.sleep(_POLL_S)
        attempt = int(store.get(answer))
        store.add(f"arrived/{attempt}", 1)
        return attempt

    attempt, answered = store.add("attempts", 1), 0
    while store.add(f"arrived/{attempt}", 0) < size - 1:
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"answer/{ticket}", str(attempt))
        answered = drawn
        time.sleep(_POLL_S)
    return attempt


def make_gloo_reachable(meeting_address: str) -> None:
    """gloo listens at the host name's address, which Debian and Ubuntu set to 127.0.1.1."""
    if "GLOO_SOCKET_IFNAME" in os.environ or not _ROUTES.exists():
        return
    own, meeting = _resolve(socket.gethostname()), _resolve(meeting_address)
    if name := gloo_interface(own, meeting_address, meeting, _ROUTES.read_text()):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def gloo_interface(own: str | None, meeting_name: str, meeting: str | None, routes: str) -> str:
    """The network interface that gloo must be told to use, or "" if its own choice is sound.

    `own` and `meeting` are the IPv4 addresses of this host's name and of `meeting_name`, if they
    have any. `routes` is the text of /proc/net/route.
    """
    on_one_machine = meeting_name == "localhost" or meeting_name.startswith("127.")
    if on_one_machine or meeting is None or not (own is None or own.startswith("127.")):
        return ""
    # The table holds each address as a number in this machine's byte order.
    target = int.from_bytes(ipaddress.IPv4Address(meeting).packed, sys.byteorder)
    matches = []
    for line in routes.splitlines()[1:]:
        name, destination, _, _, _, _, metric, mask, *_ = line.split()
        if target & int(mask, 16) == int(destination, 16):
            matches.append((-int(mask, 16).bit_count(), int(metric), name))
    return min(matches)[2] if matches else ""


def _resolve(name: str) -> str | None:
    with contextlib.suppress(OSError):
        return socket.gethostbyname(name)
    return None
