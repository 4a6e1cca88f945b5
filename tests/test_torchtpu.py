"""What is particular to the TorchTPU back end, on the real TorchTPU. tests/rig has the chips.

Every test that takes the `device` fixture runs on it too, and so do those in test_layouts.py.
"""

import importlib
import importlib.metadata
import os
import re
import signal
import sys
import threading
from pathlib import Path

import jobs
import pytest
import torch
from harness import (
    Child,
    all_gone,
    assert_same,
    assert_same_run,
    cli,
    config,
    execute,
    fit,
    free_port,
    isolated,
    job,
    losses,
    python,
    rows,
    saved_steps,
    start,
    tpu_host,
)

import tpuloop

pytestmark = pytest.mark.torchtpu

COMPILED = {"device": "auto", "train__compile": "auto"}
SCALE = {"value": 1.0}


def on_tpu(work, chips=1, **env):
    return Child(work, tpu_host(chips, **env)).wait().ok()


class Counting(jobs.Job):
    """Notes, after each step, how many programs have been compiled and how many launched."""

    def after_step(self):
        COUNTS.append((torch.tpu._get_cache_misses(), torch.tpu._get_cache_requests()))


COUNTS = []


def test_compile_equals_eager_launches_little_and_compiles_nothing_after_warm_up():
    sgd = {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    cycle = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.1, "total_steps": 12}

    def run():
        for changes in ({}, {"optimizer": sgd, "scheduler": cycle, "train__accumulate": 2}):
            changes |= {"model__dropout": 0.0, "train__clip_norm": 0.3, "data__eval": None}
            changes |= {"engine": "test_torchtpu.Counting", "device": "tpu"}
            name, launches = str(len(changes)), []
            for compiled in (False, True):
                fit(f"run_dir={name}-{compiled}", train__compile=compiled, **changes)
                counts = sys.modules["test_torchtpu"].COUNTS[-12:]
                assert counts[2][0] == counts[-1][0], counts
                launches.append(counts[-1][1] - counts[-2][1])
            # Adding up the gradients of micro-batches is not compiled.
            assert launches[1] < (launches[0] if "scheduler" in changes else 4), launches
            fit(f"run_dir={name}-cpu", **changes | {"device": "cpu"})
            for run_dir in (f"{name}-False", f"{name}-True"):
                for part in ("model", "optimizer"):
                    pair = tpuloop.load(run_dir)[part], tpuloop.load(f"{name}-cpu")[part]
                    assert_same(*pair, rtol=0, atol=2e-5)

    result = on_tpu(run)
    assert "warning:" not in result.err and "train.compile:" not in result.out
    assert "Training on TorchTPU (TPU), where fp32 products are really bf16" in result.out


class Normed(jobs.Net):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.LayerNorm(9))


def test_layer_norm_takes_a_bf16_input_beside_fp32_weights():
    def run():
        changes = {"model": {"_target_": "test_torchtpu.Normed"}, "train__steps": 3}
        changes |= {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}, "scheduler": None}
        fit("run_dir=cpu", **changes)
        for compiled in (False, True):
            bf16 = "device=tpu", "train.precision=bf16", f"train.compile={compiled}"
            fit(f"run_dir=tpu-{compiled}", *bf16, **changes)
            pair = tpuloop.load(f"tpu-{compiled}")["model"], tpuloop.load("cpu")["model"]
            assert_same(*pair, rtol=0, atol=3e-3)

    on_tpu(run)


class Logs(jobs.Job):
    def loss(self, batch):
        loss = super().loss(batch)
        self.log(doubled=2 * loss)
        return loss * self.config.params["scale"]


class Anneals(jobs.Job):
    def loss(self, batch):
        return super().loss(batch) * 0.9**self.state.step


class OwnUpdate(jobs.Job):
    def update(self, batches):
        super().update(batches)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"engine": "test_torchtpu.Logs", "train__precision": "bf16"}, None),
        ({"engine": "test_torchtpu.Anneals"}, "the Python number self.state.step, which may"),
        ({"engine": "test_torchtpu.OwnUpdate"}, "because the engine has its own update()"),
        ({"optimizer": {"_target_": "torch.optim.RMSprop"}}, "not compiled, because it uses RMS"),
    ],
    ids=["logs", "anneals", "own-update", "rmsprop"],
)
def test_a_compiled_run_resumes_bit_identical_and_says_what_it_leaves_out(changes, said):
    name = job(**COMPILED, **changes, model__norm=True, params={"scale": 2}, data__eval=None)
    straight = cli("train", name, "run_dir=straight", env=tpu_host()).ok()
    assert straight.out.count("train.compile:") == bool(said) and (said or "") in straight.out
    assert "warning:" not in straight.err
    killed = cli("train", name, "checkpoint.every_steps=5", env=tpu_host(FAULT="kill step 7"))
    assert killed.code == -signal.SIGKILL
    assert "bit for bit" in cli("train", name, env=tpu_host()).ok().out
    assert_same_run("straight", "run")


class Recomputes(jobs.Net):
    def __init__(self, recomputes):
        super().__init__()
        self.recomputes = recomputes

    def forward(self, x):
        return self.head(tpuloop.recompute(self.blocks, x) if self.recomputes else self.blocks(x))


def test_recompute_in_a_sharded_and_compiled_model_is_right_and_quiet():
    """Each gather breaks the graph, so the recomputed part runs eagerly inside compiled code."""
    model = {"_target_": "test_torchtpu.Recomputes", "recomputes": True}
    name = job(**COMPILED, model=model, parallel__processes="auto", parallel__shard=True)
    short = name, "data.eval=null", "train.steps=6"
    result = cli("train", *short, env=tpu_host(2, TORCH_LOGS="recompiles")).ok()
    assert "Recompiling function recompute" not in result.err
    assert "warning:" not in result.err and "non-leaf" not in result.err
    cli(
        "train",
        *short,
        "model.recomputes=false",
        "train.compile=false",
        "run_dir=plain",
        env=tpu_host(2),
    ).ok()
    assert_same(tpuloop.load("run")["model"], tpuloop.load("plain")["model"], rtol=0, atol=1e-5)


class Reads(jobs.Job):
    def after_step(self):
        self.state.model.head.bias.tolist()


def test_slow_steps_are_explained_once():
    class Drifts(jobs.Job):
        def after_step(self):
            self.state.model.blocks[1].p += 0.01

    def shrinking(samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        count = 8 if samples[0][0][0] * 1024 < 56 else 3  # by the first sample's index
        return inputs[:count], labels[:count]

    def run():
        plain = {"engine": None, "data__eval": None, "device": "tpu"}
        Reads(config(run_dir="reads", **plain)).fit()
        fit("data.shuffle=false", "data.train.length=99", data__collate=shrinking, **plain)
        Drifts(config(run_dir="drifts", train__compile=True, train__steps=10, **plain)).fit()

    said = [line for line in on_tpu(run).err.splitlines() if line.startswith("warning:")]
    assert len(said) == 3, said
    assert "reads a value back from the device at " in said[0] and "test_torchtpu.py" in said[0]
    assert "TorchTPU compiled again at step 8: batch[0] changed its shape" in said[1]
    assert "not because of the batch's shape" in said[2] and ".p == 0." in said[2]


class Scaled(jobs.Points):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        Path(f"made-by-{os.getppid()}").touch()
        return inputs * SCALE["value"], label


def test_workers_are_no_forks_of_the_tpus_process_and_never_change_a_result():
    def run():
        module = importlib.import_module("test_torchtpu")

        def both(name, make, **changes):
            for workers in (0, 1):
                data = {"train": {"_target_": make}, "batch_size": 8, "workers": workers}
                fit(f"run_dir={name}-{workers}", "train.steps=3", device="tpu", data=data)
            assert losses(f"{name}-0") == losses(f"{name}-1")

        def locked():
            data = jobs.Points()
            data.lock = threading.Lock()
            return data

        both("plain", module.Scaled)
        parents = {int(path.name.split("-")[-1]) for path in Path().glob("made-by-*")}
        assert len(parents) == 2 and os.getpid() not in parents
        both("locked", locked)
        module.SCALE["value"] = 3.0
        both("global", module.Scaled)

    said = [line for line in on_tpu(run).err.splitlines() if line.startswith("warning:")]
    assert len(said) == 2 and "it does not pickle" in said[0], said
    assert "SCALE has another value in a fresh process" in said[1]


def test_a_script_with_no_main_guard_runs_once_and_its_workers_die_with_it():
    Path("script.py").write_text(
        "import torch\nimport harness, jobs\nprint('script runs', flush=True)\n"
        "class Mine(jobs.Points): pass\n"
        "harness.fit(device='auto', data__workers=2, data__train={'_target_': Mine})"
    )
    child = execute(sys.executable, "script.py", env=tpu_host(FAULT="pause step 2"))
    child.wait_for(Path("paused").exists)
    others = child.descendants()
    os.kill(child.pid, signal.SIGKILL)
    assert child.wait().out.count("script runs") == 1 and len(others) >= 3
    all_gone(others)


def test_one_chip_of_several_gets_a_warning_and_then_ranks_cannot_start():
    def run():
        fit("train.steps=1", device="auto", data__eval=None)
        with pytest.raises(tpuloop.ConfigError, match="this process has already opened it"):
            fit("parallel.processes=auto", device="auto")

    assert "the run uses 1 of this host's 2 TPU chips" in on_tpu(run, chips=2).err


def test_all_chips_stop_together_for_a_signal_a_failure_and_a_stall():
    name = job(device="auto", parallel__processes="auto", data__eval=None)
    stopped = cli("train", name, env=tpu_host(2, FAULT="term step 3 1"))
    assert stopped.code == 143 and saved_steps() == [3], stopped.err
    assert "TorchTPU (TPU), 2 processes" in stopped.out
    failed = cli("train", name, env=tpu_host(2, FAULT="raise step 5 1"))
    assert failed.code == 1 and failed.err.count("Error: the hook broke") == 1
    stalled = cli("train", name, "parallel.timeout_s=15", env=tpu_host(2, FAULT="pause step 5 1"))
    assert stalled.code == 175 and "_pause" in stalled.err and saved_steps() == [3]


def test_a_pod_of_two_hosts_trains_as_one_run():
    name = job(device="auto", parallel__processes="auto", train__steps=3, model__dropout=0.0)
    pod = {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1", "TPU_TOPOLOGY": "2x2"}
    pod["MASTER_PORT"] = free_port()
    hosts = [start("train", name, env=tpu_host(2, **pod, TPU_WORKER_ID=n)) for n in range(2)]
    first, _ = [host.wait().ok() for host in hosts]
    assert "TorchTPU (TPU), 4 processes" in first.out
    fit("run_dir=cpu", train__steps=3, model__dropout=0.0)
    assert losses() == pytest.approx(losses("cpu"), abs=1e-5)


def test_a_run_moves_between_torch_xla_and_torchtpu():
    xla = os.environ["TPULOOP_XLA_PYTHON"], "-m", "tpuloop.train"
    name = job(**COMPILED, model__dropout=0.0, data__eval=None)
    execute(*xla, name, "device=xla", env={"FAULT": "stop step 4"}).wait().ok()
    assert "Resumed at step 4" in cli("train", name, env=tpu_host(FAULT="stop step 8")).ok().out
    assert "the layout was TorchTPU" in execute(*xla, name, "device=xla").wait().ok().out
    fit("run_dir=cpu", model__dropout=0.0, data__eval=None)
    assert_same(tpuloop.load("run")["model"], tpuloop.load("cpu")["model"], rtol=0, atol=2e-5)


def test_a_tpu_without_libtpu_is_refused():
    script = "import os, harness; del os.environ['TPU_LIBRARY_PATH']; harness.fit(device='auto')"
    assert "TorchTPU finds no libtpu" in python("-c", f"import torch; {script}", env=tpu_host()).err


@pytest.mark.parametrize(
    "setting", ["train.compile=false", "train.compile=true", "train.precision=bf16"]
)
def test_batch_norm_keeps_the_statistics_that_it_keeps_on_the_cpu(setting):
    name = job(model__norm=True, model__dropout=0.0, train__steps=2, optimizer__lr=1e-4)
    cli("train", name, "run_dir=cpu").ok()
    cli("train", name, "device=tpu", setting, env=tpu_host()).ok()
    assert_same(tpuloop.load("run")["model"], tpuloop.load("cpu")["model"], rtol=0, atol=2e-3)
    assert rows()[-1] == pytest.approx(rows("cpu")[-1], rel=0.02)


def test_a_newer_torchtpu_trains_and_loses_only_what_it_lacks():
    def train():
        version = importlib.metadata.version
        importlib.metadata.version = lambda name: "0.3.0" if "tpu" in name else version(name)
        for name in ("get_device_name", "get_device_properties", "_get_cache_stats"):
            setattr(torch.tpu, name, None)
        fit("device=tpu", "train.steps=2")

    lines = re.findall("warning: .*", Child(train, tpu_host()).wait().ok().err)
    assert len(lines) == 2 and all("TorchTPU 0.3.0 lacks torch.tpu." in line for line in lines)


def test_a_seed_that_has_opened_the_tpu_is_named():
    def train():
        torch.manual_seed(0)
        with pytest.raises(tpuloop.ConfigError, match=r"torch\.manual_seed\(\)"):
            fit("device=tpu", "parallel.processes=auto")

    isolated(train, env=tpu_host(2))
