"""The promise: the same command after any kill gives the same bits."""

import copy
import os
import signal
import sys
import tracemalloc
from pathlib import Path

import jobs
import pytest
import torch
from harness import (
    assert_same,
    assert_same_run,
    cli,
    config,
    execute,
    fit,
    isolated,
    job,
    on,
    python,
    rows,
    saved_steps,
)
from torch import nn

import tpuloop

pytestmark = pytest.mark.core


def test_a_killed_run_ends_bit_identical_whatever_its_workers_and_intervals(device):
    name = job(device=device, model__norm=True, train__steps=16, train__accumulate=2)
    cli("train", name, "run_dir=straight", "eval.every_steps=4").ok()

    # An epoch has 5 steps: these resume mid-epoch, at an epoch's end, then twice in one epoch.
    launches = [(4, 3, 2), (6, 5, 0), (8, 7, 1), (10, 3, 2)]
    resumed = 0
    for kill, save, workers in launches:
        settings = f"checkpoint.every_steps={save}", f"data.workers={workers}", "eval.every_steps=3"
        result = cli("train", name, *settings, env={"FAULT": f"kill step {kill}"})
        assert result.code == -signal.SIGKILL, result.err
        assert not resumed or f"Resumed at step {resumed} " in result.out
        assert "warning" not in result.err
        resumed = kill - 1
    assert "Resumed at step 9 " in cli("train", name).ok().out

    assert_same_run("straight", "run")
    assert [row["step"] for row in rows(having="eval/loss")] == [3, 6, 9, 16]
    assert rows(having="eval/loss")[-1] == rows("straight", "eval/loss")[-1]


def test_a_resume_in_a_billion_samples_reads_none_of_the_old_ones(device):
    def resume(device):
        data = {"_target_": "jobs.Points", "length": 10**9, "trace": "fetched"}
        fit("train.steps=6", device=device, data__train=data, run_dir="straight")
        straight = Path("fetched").read_text().split()
        fit("train.steps=3", device=device, data__train=data)
        Path("fetched").unlink()
        tracemalloc.start()
        fit("train.steps=6", device=device, data__train=data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return straight, Path("fetched").read_text().split(), peak

    straight, resumed, peak = on(device, resume)
    assert resumed == straight[24:] and len(resumed) == 24
    assert max(map(int, resumed)) > 10**8
    assert peak < 20 * 2**20


class WithExtras(jobs.Job):
    def setup(self):
        self.ema = self.state.track("ema", copy.deepcopy(self.state.model).requires_grad_(False))
        self.lazy = self.state.track("lazy", jobs.Box())
        self.generator = torch.Generator().manual_seed(1)
        self.private = self.state.track("private", jobs.Box(self.generator.get_state()))

    @torch.no_grad()
    def after_step(self):
        for average, weight in zip(
            self.ema.parameters(), self.state.model.parameters(), strict=True
        ):
            average.lerp_(weight, 0.1)
        bias = self.state.model.head.bias
        self.lazy.value = bias + (0 if self.lazy.value is None else self.lazy.value)
        self.generator.set_state(self.private.value)
        self.log(
            draw=torch.rand((), generator=self.generator), noise=torch.rand((), device=self.device)
        )
        self.private.value = self.generator.get_state()
        super().after_step()


def test_tracked_state_resumes_where_it_lived(device):
    name = job(device=device, engine="test_resume.WithExtras", checkpoint__every_steps=5)
    cli("train", name, "run_dir=straight").ok()
    assert cli("train", name, env={"FAULT": "kill step 7"}).code == -signal.SIGKILL
    cli("train", name).ok()
    assert_same_run("straight", "run")
    assert len({row["train/noise"] for row in rows(having="train/noise")}) == 12


def test_tied_weights_stay_tied_and_are_stored_once(device):
    def train(device):
        fit("train.steps=2", device=device, **jobs.TOKENS)
        model = fit("train.steps=4", device=device, **jobs.TOKENS).model
        return model.head.weight is model.embed.weight

    assert on(device, train)
    early, late = (tpuloop.load("run", step)["model"] for step in (2, 4))
    assert late["head.weight"] is late["embed.weight"]
    assert not torch.equal(early["head.weight"], late["head.weight"])


def test_a_finished_run_trains_nothing_and_returns_its_state():
    first = fit()
    history = rows()
    second = fit(data__train={"_target_": "jobs.Points", "bad": 0})
    assert (second.step, second.samples, second.epoch) == (12, 96, 2)
    assert second.metrics == first.metrics
    assert_same(second.model.state_dict(), first.model.state_dict())
    assert rows() == history and saved_steps() == [12]


def test_a_run_that_asked_to_finish_stays_finished_until_it_is_lengthened(monkeypatch):
    monkeypatch.setenv("FAULT", "finish step 4")
    assert fit().step == 4
    assert fit().step == 4
    assert rows(having="eval/loss")[-1]["step"] == 4
    assert fit("train.steps=13").step == 13


def test_a_stop_saves_and_leaves_no_trace_in_the_metrics(monkeypatch):
    fit("run_dir=straight", "log.every_steps=5")
    monkeypatch.setenv("FAULT", "stop step 7")
    assert fit("log.every_steps=5").step == 7
    fit("log.every_steps=5")
    assert rows() == rows("straight")


def test_steps_yields_each_step_and_honours_requests_from_the_loop_body():
    engine = tpuloop.Engine(config(eval__every_steps=2))
    seen = []
    for state in engine.steps():
        seen.append((state.step, bool(state.metrics)))
        torch.rand(3)
        if state.step == 3:
            engine.request_stop()
    assert seen == [(1, False), (2, True), (3, True)] and saved_steps() == [3]

    abandoned = engine.steps()
    assert next(abandoned).step == 4
    engine.fit()
    fit("run_dir=straight")
    assert_same_run("straight", "run")


def test_a_moved_run_folder_resumes_and_keeps_the_users_files(monkeypatch):
    fit("run_dir=straight")
    monkeypatch.setenv("FAULT", "stop step 5")
    fit()
    Path("run/notes.txt").write_text("mine")
    Path("run").rename("moved [1] *")
    fit("run_dir=moved [1] *")
    assert_same_run("straight", "moved [1] *")
    assert Path("moved [1] */notes.txt").read_text() == "mine"


def test_optimizer_state_follows_its_parameter_by_name():
    class Reversed(jobs.Job):
        def build_optimizer(self, model):
            return torch.optim.AdamW(list(model.parameters())[::-1], lr=0.02)

    fit("run_dir=straight", scheduler=None, train__clip_norm=None)
    fit("train.steps=5", scheduler=None, train__clip_norm=None)
    Reversed(config(scheduler=None, train__clip_norm=None)).fit()
    assert_same(tpuloop.load("run")["model"], tpuloop.load("straight")["model"])


def test_optimizer_state_keeps_a_dtype_of_its_own():
    class Wide(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                total = self.state[p].setdefault("total", torch.zeros_like(p, dtype=torch.float64))
                p -= 0.01 * total.add_(p.grad.double() / 3).float()

    changes = {"optimizer": {"_target_": Wide}, "scheduler": None}
    fit("run_dir=straight", **changes)
    fit("train.steps=5", **changes)
    fit(**changes)
    assert_same_run("straight", "run")


def test_a_checkpoint_written_on_xla_opens_and_resumes_without_torch_xla():
    """`make test-torchtpu` runs this on a torch that has no torch_xla at all."""
    writer = os.environ.get("TPULOOP_XLA_PYTHON", sys.executable)
    if execute(writer, "-c", "import importlib.metadata as m; m.version('torch_xla')").wait().code:
        assert not os.environ.get("TPULOOP_REQUIRE_XLA")
        pytest.skip("no torch_xla to write the checkpoint")
    name = job(engine="test_resume.WithExtras", model__dropout=0.0)
    stop = {"FAULT": "stop step 5"}
    execute(writer, "-m", "tpuloop.train", name, "device=xla", env=stop).wait().ok()

    script = (
        "import sys; sys.modules.update(torch_xla=None, jobs=None); import tpuloop;"
        "c = tpuloop.load('run'); print(sorted(c), c['step'], c['lazy']['value'].device)"
    )
    opened = python("-c", script).ok().out
    assert "['ema', 'lazy', 'model', 'optimizer', 'private', 'scheduler', 'step'] 5 cpu" in opened

    assert "the layout was XLA" in cli("train", name).ok().out
    cli("train", name, "run_dir=straight").ok()
    for part in ("model", "ema", "lazy"):
        assert_same(tpuloop.load("run")[part], tpuloop.load("straight")[part], rtol=0, atol=1e-5)


def test_loaded_state_is_ready_for_plain_torch():
    state = fit()
    saved = tpuloop.load("run")
    model = jobs.Net()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = tpuloop.WarmupDecay(optimizer, warmup_steps=3)
    for name, obj in {"model": model, "optimizer": optimizer, "scheduler": scheduler}.items():
        obj.load_state_dict(saved[name])
    assert_same(model.state_dict(), state.model.state_dict())
    assert_same(optimizer.state_dict()["state"], state.optimizer.state_dict()["state"])
    assert scheduler.last_epoch == saved["step"] == 12


@pytest.mark.xla
@pytest.mark.parametrize("workers", [0, 2])
def test_xla_compiles_a_few_graphs_runs_one_per_micro_batch_and_reads_only_to_log(workers):
    def count():
        import torch_xla.core.xla_model as xm
        import torch_xla.debug.metrics as met

        def counts():
            xm.wait_device_ops()
            names = "CompileTime", "ExecuteTime", "TransferFromDeviceTime"
            return [(met.metric_data(name) or [0])[0] for name in names]

        met.clear_all()
        changes = {"train__accumulate": 2, "train__steps": 41, "log__every_steps": 10}
        engine = tpuloop.Engine(
            config(device="xla", data__workers=workers, data__eval=None, **changes)
        )
        found = {}
        for state in engine.steps():
            found[state.step] = counts()
            if state.step == 20:
                engine.request_stop()
        return found, [name for name in met.counter_names() if name.startswith("aten::")]

    for first in (1, 21):
        counts, fallbacks = isolated(count)
        assert fallbacks == [] and min(counts) == first
        assert counts[first + 4][0] == counts[first + 19][0] <= 6
        for step in range(first + 1, first + 20):
            assert counts[step][1] - counts[step - 1][1] == 2
            assert counts[step][2] - counts[step - 1][2] == (step % 10 == 0)


@pytest.mark.xla
def test_parameters_that_share_memory_without_being_one_are_refused_on_xla():
    def attempt():
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        model[1].weight.data = model[0].weight.data
        with pytest.raises(tpuloop.ConfigError, match="would come apart"):
            fit(device="xla", model={"_target_": lambda: model})

    isolated(attempt)
