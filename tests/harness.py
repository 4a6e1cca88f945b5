"""Real processes for tests. Most fork from a server that has imported torch, to save seconds."""

import contextlib
import functools
import importlib.util
import json
import multiprocessing.forkserver
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

TESTS = Path(__file__).parent
ROOT = TESTS.parent
TIMEOUT = 240
HAS_RIG = importlib.util.find_spec("tpu_rig") is not None

# No test may reach a cloud metadata server, or anything else outside this machine.
os.environ.update(
    PJRT_DEVICE="CPU",
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    OMP_NUM_THREADS="1",
    TF_CPP_MIN_LOG_LEVEL="3" if HAS_RIG else "2",  # its plugin logs harmless errors
    HF_HUB_OFFLINE="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_X_DISABLE_META="true",  # with the next, all that asks about the machine
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
    GCE_METADATA_HOST="127.0.0.1:9",
    PYTHONWARNINGS="ignore:<TorchTpu/Performance/TcMalloc/",
    TORCH_DEVICE_BACKEND_AUTOLOAD="0",  # TorchTPU is slow to import, so only its tests do
    PYTHONPATH=os.pathsep.join([str(ROOT), str(TESTS)]),
)

# Tests' graphs are tiny, and XLA's CPU compiler takes a sixth of the time without LLVM's tuning.
# With XLA_FLAGS="", all tests use its defaults, as those that get AS_USERS_COMPILE always do.
AS_USERS_COMPILE = {"XLA_FLAGS": ""}
_QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
_QUICK += "" if HAS_RIG else " --xla_cpu_use_fusion_emitters=false"  # which TorchTPU refuses
os.environ.setdefault("XLA_FLAGS", _QUICK)

# They share what Inductor has compiled too, which `train.compile_cache: auto` would keep by job.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/tpuloop-tests-inductor")

# All of a test run's processes share what TorchTPU has compiled, which saves most of their time.
TPU_CACHE = Path("/dev/shm/torch_tpu_cache")
TPU_CACHE /= os.environ.setdefault("TPULOOP_TESTS", f"tpuloop-tests-{os.getpid()}")

import cloudpickle  # noqa: E402
import psutil  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
import yaml  # noqa: E402

import tpuloop  # noqa: E402

ON_XLA = pytest.param("xla", marks=pytest.mark.xla)
ON_TORCHTPU = pytest.param("tpu", marks=pytest.mark.torchtpu)

_forks = multiprocessing.get_context("forkserver")
_PRELOAD = [
    "aiobotocore.session",
    "harness",
    "jobs",
    "pytest",
    "torch._inductor.fx_passes.post_grad",
    "torch.distributed.fsdp",
    "torch_tpu",
    "tpuloop.engine",
]
_forks.set_forkserver_preload([*_PRELOAD, "preloaded"])
_started = []

# A process with these variables forks from a server that has imported Transformers too.
HF = {"TESTS_USE_TRANSFORMERS": "1", "USE_TORCH_XLA": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
# With these, the ranks and the launches that a command starts are new interpreters, and not forks.
FRESH = {"TESTS_USE_FRESH_PYTHON": "1"}
preloads_xla = False  # conftest.py sets it for each test


@functools.cache
def _server(*more):
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload([*_PRELOAD, *more, "preloaded"])
    return server


@contextlib.contextmanager
def _from_server(uses_hf):
    """One that has imported all that the process will, though it has opened no device."""
    more = ["hf_jobs"] * uses_hf + ["tpuloop.backends.xla.runtime"] * preloads_xla
    if not more:
        yield
        return
    connect = _server(*more).connect_to_new_process
    with (
        mock.patch.dict(
            os.environ, {**(HF if uses_hf else {}), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        ),
        mock.patch("multiprocessing.forkserver.connect_to_new_process", connect),
    ):
        os.environ.pop("RIG_CHIPS", None)
        yield


class ForkingPopen(subprocess.Popen):
    """Runs `python -c` in a fork of this process, which saves the time to import torch."""

    def _execute_child(self, args, *rest):
        if args[:2] != [sys.executable, "-c"]:
            return super()._execute_child(args, *rest)
        env, pipes = dict(rest[5] or os.environ), rest[9:15]
        self.pid, self._child_created = os.fork(), True
        if self.pid:
            return self._close_pipe_fds(*pipes)
        status = 1
        try:
            for descriptor, standard in zip((pipes[0], pipes[3], pipes[5]), (0, 1, 2), strict=True):
                if descriptor != -1:
                    os.dup2(descriptor, standard)
            os.environ.clear()
            os.environ.update(env)
            sys.argv = ["-c", *args[3:]]
            exec(args[2], {"__name__": "__main__"})
            status = 0
        except SystemExit as stop:
            status = stop.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.out + self.err
        return self


class Child:
    """A process in a group of its own, with its output in files."""

    def __init__(self, work, env=None, cwd=None):
        self.folder = tempfile.TemporaryDirectory()
        env = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        for name in ("out", "err"):
            Path(self.folder.name, name).touch()
        arguments = cloudpickle.dumps(work), env, str(cwd or Path.cwd()), self.folder.name
        self.process = _forks.Process(target=_enter, args=arguments)
        with _from_server("TESTS_USE_TRANSFORMERS" in env):
            self.process.start()
        self.pid = self.process.pid
        _started.append(self)

    def text(self, name="out"):
        return Path(self.folder.name, name).read_text()

    def wait(self, timeout=TIMEOUT):
        self.process.join(timeout)
        assert self.process.exitcode is not None, f"timed out:\n{self.text()}{self.text('err')}"
        return Result(self.process.exitcode, self.text(), self.text("err"))

    def wait_for(self, condition):
        """Wait for a condition, or for some text in the output."""
        check = (lambda: condition in self.text()) if isinstance(condition, str) else condition
        until(lambda: check() or not self.process.is_alive())
        assert check(), f"ended early:\n{self.text()}{self.text('err')}"

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def kill(self):
        if self.process.is_alive():
            with contextlib.suppress(psutil.Error):
                for process in [*self.descendants(), psutil.Process(self.pid)]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
        self.process.join(TIMEOUT)


def _enter(work, env, cwd, folder):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), number)
    multiprocessing.set_start_method(None, force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # pytest may run under nohup
    if xla := sys.modules.get("torch_xla"):  # its import had set these
        xla._setup_default_env()
        xla._setup_xla_flags()
    try:
        if "RIG_CHIPS" in env:  # torch was imported before the fork
            importlib.import_module("tpu_rig").start()
        value = cloudpickle.loads(work)()
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    Path(folder, "value").write_bytes(cloudpickle.dumps(value))


def tpu_host(chips=1, **more):
    """The variables of a process that finds TorchTPU, with that many chips. See tests/rig."""
    return {
        "RIG_CHIPS": str(chips),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        "TORCH_TPU_TIER2_COMPILATION_CACHE": TPU_CACHE.name,
        **more,
    }


def kill_leftovers():
    while _started:
        child = _started.pop()
        child.kill()
        child.folder.cleanup()


def until(condition, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def all_gone(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    until(lambda: not any(map(alive, processes)), timeout=30)


def isolated(function, *args, env=None):
    """Call a function in a fresh process: XLA's runtime can start only once in each."""
    child = Child(functools.partial(function, *args), env)
    child.wait().ok()
    return cloudpickle.loads(Path(child.folder.name, "value").read_bytes())


def on(device, function, *args):
    """Call `function(device, *args)`: here for the CPU, and else in a fresh process."""
    return function(device, *args) if device == "cpu" else isolated(function, device, *args)


def run_command(arguments):
    if not {"RIG_CHIPS", *FRESH} & os.environ.keys():
        subprocess.Popen = ForkingPopen
    sys.exit(importlib.import_module("tpuloop.cli").main(arguments))


def start(*arguments, env=None, cwd=None):
    return Child(functools.partial(run_command, [str(each) for each in arguments]), env, cwd)


def cli(*arguments, env=None):
    return start(*arguments, env=env).wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_ranks(count, *arguments, env=None):
    """Run a command on ranks that have torchrun's variables, without a launcher's slow start."""
    if count == 1:
        return cli(*arguments, env=env)
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_PORT": free_port()}
    shared |= {"MASTER_ADDR": "127.0.0.1", **(env or {})}
    ranks = [start(*arguments, env={**shared, "RANK": n, "LOCAL_RANK": n}) for n in range(count)]
    codes, outs, errs = zip(*(rank.wait() for rank in ranks), strict=True)
    return Result(min(codes) if min(codes) < 0 else max(codes), "".join(outs), "".join(errs))


def execute(*command, env=None, cwd=None):
    """Start a real command line, with a fresh interpreter if it is Python."""
    command = [str(each) for each in command]
    return Child(functools.partial(os.execvp, command[0], command), env, cwd)


def python(*arguments, env=None, cwd=None):
    return execute(sys.executable, *arguments, env=env, cwd=cwd).wait()


def config(**changes):
    """A small job that uses every source of randomness: 40 samples, 5 steps an epoch."""
    values = {
        "run_dir": "run",
        "device": "cpu",
        "engine": "jobs.Job",
        "model": {"_target_": "jobs.Net"},
        "data": {
            "train": {"_target_": "jobs.Points", "length": 40},
            "eval": {"_target_": "jobs.Points", "length": 11, "noise": 0.0},
            "batch_size": 8,
            "workers": 0,
        },
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.02},
        "scheduler": {"_target_": "tpuloop.WarmupDecay", "warmup_steps": 3},
        "train": {"steps": 12, "clip_norm": 1.0},
        "log": {"every_steps": 1},
    }
    for key, value in changes.items():
        *parents, last = key.split("__")
        node = values
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return values


def job(name="job.yaml", **changes):
    Path(name).write_text(yaml.safe_dump(config(**changes)))
    return name


def fit(*overrides, **changes):
    return tpuloop.Engine(config(**changes), *overrides).fit()


def rows(run="run", having="step"):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if having in row]


def rows_with_speed(run="run"):
    """As trackers get them."""
    lines = Path(run, "speed.jsonl").read_text().splitlines()
    speeds = {row["step"]: row for row in map(json.loads, lines)}
    return [row | speeds[row["step"]] if "train/loss" in row else row for row in rows(run)]


def losses(run="run"):
    return {row["step"]: row["train/loss"] for row in rows(run, "train/loss")}


def checkpoints(run="run"):
    return sorted(path.parent for path in Path(run).glob("checkpoints/*/manifest.json"))


def saved_steps(run="run"):
    usable = [path for path in checkpoints(run) if not (path / "SET_ASIDE").exists()]
    return [int(path.name.split("-")[1]) for path in usable]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same(first, second, path="", **tolerance):
    """Equal types and equal bits, unless a tolerance is given."""
    if isinstance(first, torch.Tensor):
        close = tolerance or {"rtol": 0, "atol": 0}
        torch.testing.assert_close(
            first, second, equal_nan=True, msg=lambda m: f"{path}: {m}", **close
        )
    elif hasattr(first, "keys"):
        assert list(first) == list(second), path
        for key in first:
            assert_same(first[key], second[key], f"{path}/{key}", **tolerance)
    elif isinstance(first, list | tuple):
        assert type(first) is type(second) and len(first) == len(second), path
        for number, pair in enumerate(zip(first, second, strict=True)):
            assert_same(*pair, f"{path}/{number}", **tolerance)
    else:
        assert first == second, f"{path}: {first} != {second}"


def assert_same_run(first, second):
    assert_same(tpuloop.load(first), tpuloop.load(second))
    assert rows(first, "train/loss") == rows(second, "train/loss")


def wandb_records(file):
    """Those in an offline run's file, which is a LevelDB log. The client has no reader."""
    from wandb.proto.wandb_internal_pb2 import Record

    block, head = 2**15, 7
    data, place, parts = file.read_bytes(), head, b""
    while place + head <= len(data):
        size, kind = struct.unpack_from("<HB", data, place + 4)
        if (end := place + head + size) > len(data):
            return
        parts += data[place + head : end]
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""
        place = end + (-end % block if -end % block < head else 0)
