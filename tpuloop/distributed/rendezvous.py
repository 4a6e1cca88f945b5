"""The first meeting of a run's processes, which makes torch's default process group."""

import contextlib
import datetime
import ipaddress
import os
import socket
import sys
import time
from pathlib import Path

import torch.distributed as dist

from tpuloop.distributed.cluster import Hosts

_POLL_S = 0.02
_ROUTES = Path("/proc/net/route")


def open_store(hosts: Hosts, timeout: datetime.timedelta) -> dist.Store:
    """Returns once the store answers, which on the host that serves it is at once."""
    return dist.TCPStore(
        hosts.address, hosts.port, is_master=hosts.serves, wait_for_workers=False, timeout=timeout
    )


def store_of_launcher(timeout: datetime.timedelta) -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    return store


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
