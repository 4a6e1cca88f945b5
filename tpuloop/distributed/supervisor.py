"""`parallel.processes: N`: start ranks on this host, and end with their result.

torch's launcher would do, but it loses exit codes and leaves ranks behind when it is killed.
"""

import contextlib
import datetime
import functools
import itertools
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from threading import Thread
from typing import IO, Any

import cloudpickle
import torch
import torch.backends.opt_einsum
import torch.distributed as dist

from tpuloop.distributed.cluster import SUPERVISOR, Hosts
from tpuloop.distributed.control import Signals, stopped_by
from tpuloop.distributed.group import FAILURE, SharedStore, open_store
from tpuloop.errors import ConfigError, Error, Transient, describe, error_with_status
from tpuloop.process import STOP_SIGNALS, guarded_output, in_notebook, write_line

# A rank ties itself to its supervisor before the slow imports.
_ENTRY = """import os, signal
from tpuloop.process import die_with_parent, quick_imports
die_with_parent(int(os.environ["TPULOOP_SUPERVISOR"]))
signal.signal(signal.SIGINT, signal.SIG_DFL)  # an early Ctrl-C needs no traceback from each rank
with quick_imports():
    from tpuloop.distributed.supervisor import run_rank
run_rank(int(sys.argv[1]))"""
_POLL_S = 0.05
_LINGER_S = 30.0
_RESULT = "result"
_AFTER_SAVING = [128 + number for number in STOP_SIGNALS]
Setting = tuple[Callable[[], Any], Callable[..., object]]  # how to get it, and how to set it

# torch's global settings that decide results, so that a rank computes as its caller would. Their
# public names differ between releases, and some have none.
# Each has a `torch._C._get_...` and a `torch._C._set_...`, if this release has it at all.
_FLAGS = (
    "float32_matmul_precision",
    "cublas_allow_tf32",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_accumulation",
    "blas_preferred_backend",
    "linalg_preferred_backend",
    "cudnn_enabled",
    "cudnn_allow_tf32",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "cudnn_depthwise_kernel",
    "miopen_immediate",
    "mkldnn_enabled",
    "mkldnn_deterministic",
    "onednn_allow_tf32",
    "nnpack_enabled",
    "deterministic_fill_uninitialized_memory",
    "math_sdp_allow_fp16_bf16_reduction",
    "sdp_priority_order",
    "rocm_fa_preferred_backend",
)
_ATTENTION_KERNELS = "flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable"


@guarded_output()
def supervise(
    work: Callable[[], object],
    count: int,
    timeout_s: float,
    variables: Mapping[str, str],
    hosts: Hosts | None = None,
) -> Any:
    """Run `work` in `count` fresh processes. Raises what the first of them to fail raised.

    `work` must return the same plain value in each, and this returns it.
    With `hosts`, each host does the same, and all their processes are one run.
    """
    server, hosts = _open_store(hosts, timeout_s)
    store, first = SharedStore(server), hosts.rank * count
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int) -> None:  # the ranks may have handlers of their own
        for rank in ranks:
            rank.send_signal(number)

    with _packed(work) as job, Signals(forward=forward) as signals, _with_other_hosts(store, hosts):
        try:
            for number in range(count):
                ranks.append(_start(job, _environment(variables, hosts, number, count)))
            pipes = [rank.stdout for rank in ranks if rank.stdout]
            relays = [Thread(target=_relay, args=[pipe], daemon=True) for pipe in pipes]
            for relay in relays:
                relay.start()
            result = _wait(ranks, first, store, signals, timeout_s)
        finally:
            for rank in ranks:
                rank.kill()
            for rank in ranks:
                rank.wait()
        for relay in relays:
            relay.join(1)
    if signals.received:  # too late for the ranks to hear of it
        raise stopped_by(signals.received)
    return result


@guarded_output()
def run_rank(job: int) -> None:
    """Where a supervised rank starts. `job` is the descriptor of a file with its work."""
    try:
        with mmap.mmap(job, 0, access=mmap.ACCESS_READ) as data:  # the ranks share its offset
            settings, work = pickle.loads(data)
        adopt_settings(settings)
        result = work()
    except Exception as error:  # too early for the watchdog
        status, text = describe(error)
        _post(FAILURE, (status, text))
        sys.exit(status)
    _post(_RESULT, result)


def _post(key: str, value: Any) -> None:
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    SharedStore(store).post(key, value)


def _open_store(hosts: Hosts | None, timeout_s: float) -> tuple[dist.Store, Hosts]:
    if hosts is not None:
        try:
            timeout = datetime.timedelta(seconds=max(timeout_s, 30))
            return open_store(hosts, timeout), hosts
        except dist.DistError as error:
            raise Transient(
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
def _with_other_hosts(store: SharedStore, hosts: Hosts) -> Iterator[None]:
    """Tell them why this one fails, and keep the store up until they have heard how it ended."""
    try:
        yield
    except Error as error:
        with contextlib.suppress(dist.DistError):
            store.post(FAILURE, describe(error))
        raise
    finally:
        with contextlib.suppress(dist.DistError):
            store.add("hosts that have ended", 1)
            deadline = time.monotonic() + _LINGER_S * hosts.serves
            while store.add("hosts that have ended", 0) < hosts.size:
                if time.monotonic() > deadline:
                    break
                time.sleep(_POLL_S)


def _wait(
    ranks: list[subprocess.Popen[bytes]],
    first: int,
    store: SharedStore,
    signals: Signals,
    timeout_s: float,
) -> Any:
    forwarded, deadline, result = False, float("inf"), None
    while True:
        codes = [rank.poll() for rank in ranks]
        try:
            failure, result = store.read(FAILURE), store.read(_RESULT)
        except dist.DistError as error:
            if set(codes) == {0}:
                return result
            raise Transient(f"the host at which the ranks met is gone: {error}") from None
        if failure:
            raise error_with_status(*failure)
        for number, code in enumerate(codes, first):
            if code not in (None, 0, *_AFTER_SAVING):
                raise _death(number, code or 0, signals)
        if None not in codes:
            if status := max(code or 0 for code in codes):
                raise stopped_by(status - 128)
            return result
        if signals.received and not forwarded:
            forwarded = True
            for rank in ranks:
                rank.send_signal(signals.received)
        if any(code is not None for code in codes):
            deadline = min(deadline, time.monotonic() + max(timeout_s, 30))
        if time.monotonic() > deadline:
            raise Transient(f"rank {first + codes.index(None)} did not exit when the others did")
        time.sleep(_POLL_S)


def _death(rank: int, code: int, signals: Signals) -> BaseException:
    if -code in STOP_SIGNALS:  # it came before training began
        return stopped_by(signals.received or -code)
    if code > 0:
        return (Error if code < 128 else Transient)(f"rank {rank} exited with status {code}")
    hint = " (the kernel does that when memory runs out)" if -code == signal.SIGKILL else ""
    return Transient(f"rank {rank} was killed by {signal.Signals(-code).name}{hint}")


def _packed(work: Callable[[], object]) -> IO[bytes]:
    """cloudpickle sends a class from a notebook or a script whole, so ranks need not import it."""
    settings = read_settings()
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
    return {**defaults, **os.environ, **variables, **as_torchrun, SUPERVISOR: str(os.getpid())}


def _start(job: IO[bytes], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    code = f"import sys; sys.path[:] = {sys.path!r}; {_ENTRY}"
    relayed = in_notebook()  # whose cells do not show a child's output
    return subprocess.Popen(
        [sys.executable, "-c", code, str(job.fileno())],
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


def read_settings() -> dict[str, Any]:
    values = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the older TF32 flags are deprecated
        for name, (get, _) in _settings():
            with contextlib.suppress(RuntimeError):  # an older flag that a newer has overruled
                values[name] = get()
    return values


def adopt_settings(values: dict[str, Any]) -> None:
    """Set only what differs: torch refuses to mix its two ways of asking for TF32."""
    for name, (_, set_to) in _settings():
        if name in values and read_settings().get(name) != (value := values[name]):
            set_to(*value) if isinstance(value, tuple) else set_to(value)


def _settings() -> Iterator[tuple[str, Setting]]:
    """In the order in which to set them: a general one may overwrite the particular ones."""
    native: Any = torch._C
    calls = [(f"_get_{flag}", f"_set_{flag}") for flag in _FLAGS]
    calls += [(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in _ATTENTION_KERNELS]
    for getter, setter in calls:
        if hasattr(native, getter):
            yield getter, (getattr(native, getter), getattr(native, setter))

    particular = itertools.product(["cuda", "mkldnn"], ["all", "matmul", "conv", "rnn"])
    keys = [("generic", "all"), *particular]
    for key in keys if hasattr(native, "_get_fp32_precision_getter") else []:  # since torch 2.9
        get = functools.partial(native._get_fp32_precision_getter, *key)
        yield ".".join(key), (get, functools.partial(native._set_fp32_precision_setter, *key))

    for name in ("enabled", "strategy"):
        get = functools.partial(getattr, torch.backends.opt_einsum, name)
        yield f"einsum.{name}", (get, functools.partial(setattr, torch.backends.opt_einsum, name))

    if native._get_privateuse1_backend_name() == "tpu":  # TorchTPU has put its own in their place
        pair = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
        yield "TorchTPU's precision", pair

    mha = torch.backends.mha
    yield "attention fast path", (mha.get_fastpath_enabled, mha.set_fastpath_enabled)
    yield "dtype", (torch.get_default_dtype, torch.set_default_dtype)
    yield "determinism", (_determinism, _set_determinism)
    yield "denormals", (_flushes_denormals, torch.set_flush_denormal)


def _determinism() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _set_determinism(enabled: bool, warn_only: bool) -> None:
    torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _flushes_denormals() -> bool:
    """torch has no call that tells, but the processor's mode shows in any arithmetic."""
    return sys.float_info.min / 2 == 0
