"""`parallel.processes: N`: start ranks on this host, and end with their result.

torch's launcher would do, but it loses exit codes and leaves ranks behind when it is killed.
"""

import contextlib
import datetime
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from threading import Thread
from typing import IO

import cloudpickle
import torch
import torch.distributed as dist

from tpuloop.distributed import output, rendezvous, torch_settings
from tpuloop.distributed.cluster import Hosts
from tpuloop.distributed.group import FAILURE, Board
from tpuloop.distributed.signals import Signals, stopped_by
from tpuloop.errors import ConfigError, Error, describe
from tpuloop.process import STOP_SIGNALS, in_notebook, write_line

_PARENT = "TPULOOP_SUPERVISOR"
_POLL_S = 0.05
_LINGER_S = 30.0
_AFTER_SAVING = [128 + number for number in STOP_SIGNALS]


def supervised() -> bool:
    return os.environ.get(_PARENT) == str(os.getppid())


@output.guarded()
def supervise(
    work: Callable[[], object],
    count: int,
    timeout_s: float,
    variables: Mapping[str, str],
    hosts: Hosts | None = None,
) -> None:
    """Run `work` in `count` fresh processes. Raises what the first of them to fail raised.

    With `hosts`, each host does the same, and all their processes are one run.
    """
    store, hosts = _open_store(hosts, timeout_s)
    board, first = Board(store), hosts.rank * count
    ranks: list[subprocess.Popen[bytes]] = []
    with _packed(work) as job, Signals() as signals, _with_other_hosts(board, hosts):
        try:
            for number in range(count):
                ranks.append(_start(job, _environment(variables, hosts, number, count)))
            pipes = [rank.stdout for rank in ranks if rank.stdout]
            relays = [Thread(target=_relay, args=[pipe], daemon=True) for pipe in pipes]
            for relay in relays:
                relay.start()
            _wait(ranks, first, board, signals, timeout_s)
        finally:
            for rank in ranks:
                rank.kill()
            for rank in ranks:
                rank.wait()
        for relay in relays:
            relay.join(1)
    if signals.received:  # too late for the ranks to hear of it
        raise stopped_by(signals.received)


def _open_store(hosts: Hosts | None, timeout_s: float) -> tuple[dist.Store, Hosts]:
    if hosts is not None:
        try:
            timeout = datetime.timedelta(seconds=max(timeout_s, 30))
            return rendezvous.open_store(hosts, timeout), hosts
        except dist.DistError as error:
            raise Error(
                f"the {hosts.size} hosts could not meet at {hosts.address}:{hosts.port}. Run the "
                f"same command on each, or set MASTER_PORT to a port that is free. {error}"
            ) from None
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        timeout=datetime.timedelta(seconds=30),
        master_listen_fd=listener.detach(),
    )
    return store, Hosts(1, 0, "127.0.0.1", port, serves=True)


@contextlib.contextmanager
def _with_other_hosts(board: Board, hosts: Hosts) -> Iterator[None]:
    """Tell them why this one fails, and keep the store up until they have heard how it ended."""
    try:
        yield
    except Error as error:
        with contextlib.suppress(dist.DistError):
            board.post(FAILURE, describe(error))
        raise
    finally:
        with contextlib.suppress(dist.DistError):
            board.add("hosts that have ended", 1)
            deadline = time.monotonic() + _LINGER_S * hosts.serves
            while board.add("hosts that have ended", 0) < hosts.size:
                if time.monotonic() > deadline:
                    break
                time.sleep(_POLL_S)


def _wait(
    ranks: list[subprocess.Popen[bytes]],
    first: int,
    board: Board,
    signals: Signals,
    timeout_s: float,
) -> None:
    forwarded, deadline = False, float("inf")
    while True:
        codes = [rank.poll() for rank in ranks]
        try:
            failure = board.read(FAILURE)
        except dist.DistError as error:
            if set(codes) == {0}:
                return
            raise Error(f"the host at which the ranks met is gone: {error}") from None
        if failure:
            status, text = failure
            raise ConfigError(text) if status == ConfigError.status else Error(text)
        for number, code in enumerate(codes, first):
            if code not in (None, 0, *_AFTER_SAVING):
                raise _death(number, code or 0, signals)
        if None not in codes:
            if status := max(code or 0 for code in codes):
                raise stopped_by(status - 128)
            return
        if signals.received and not forwarded:
            forwarded = True
            for rank in ranks:
                rank.send_signal(signals.received)
        if any(code is not None for code in codes):
            deadline = min(deadline, time.monotonic() + max(timeout_s, 30))
        if time.monotonic() > deadline:
            raise Error(f"rank {first + codes.index(None)} did not exit when the others did")
        time.sleep(_POLL_S)


def _death(rank: int, code: int, signals: Signals) -> BaseException:
    if -code in STOP_SIGNALS:  # it came before training began
        return stopped_by(signals.received or -code)
    if code > 0:
        return Error(f"rank {rank} exited with status {code}")
    hint = " (the kernel does that when memory runs out)" if -code == signal.SIGKILL else ""
    return Error(f"rank {rank} was killed by {signal.Signals(-code).name}{hint}")


def _packed(work: Callable[[], object]) -> IO[bytes]:
    """cloudpickle sends a class from a notebook or a script whole, so ranks need not import it."""
    settings = torch_settings.read()
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    try:
        cloudpickle.dump((settings, work), file)
    except Exception as error:
        file.close()
        raise ConfigError(
            f"parallel.processes sends the engine to other processes, but it cannot be pickled: "
            f"{error}. Make that object in a build_* hook or in setup()."
        ) from error
    file.flush()
    return file


def _environment(
    variables: Mapping[str, str], hosts: Hosts, local_rank: int, count: int
) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))}
    if sys.platform == "linux" and hosts.size == 1:
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    as_torchrun = {
        "RANK": str(hosts.rank * count + local_rank),
        "WORLD_SIZE": str(hosts.size * count),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": str(hosts.rank),
        "MASTER_ADDR": hosts.address,
        "MASTER_PORT": str(hosts.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    return {**defaults, **os.environ, **variables, **as_torchrun, _PARENT: str(os.getpid())}


def _start(job: IO[bytes], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    entry = "from tpuloop.distributed.rank import main; main()"
    code = f"import sys; sys.path[:] = {sys.path!r}; {entry}"
    relayed = in_notebook()  # whose cells do not show a child's output
    return subprocess.Popen(
        [sys.executable, "-c", code, str(job.fileno()), str(os.getpid())],
        env=environment,
        pass_fds=[job.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if relayed else None,
        stderr=subprocess.STDOUT if relayed else None,
    )


def _relay(pipe: IO[bytes]) -> None:
    with pipe:
        for line in pipe:
            write_line(line.decode(errors="replace").removesuffix("\n"), sys.stdout)
