"""train.compile: step replay on XLA, and torch.compile elsewhere. These count, and never time."""

import copy
import importlib
import itertools
import os
import random
import shutil
import signal
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import (
    AS_USERS_COMPILE,
    assert_same,
    assert_same_run,
    cli,
    config,
    isolated,
    job,
    losses,
    rows,
)
from test_plain_loop import TwoPlayers

import tpuloop
from tpuloop.errors import Error


def xla(**changes):
    return config(**{"device": "xla", "engine": None, "train__compile": True, **changes})


def steps_that_ran_python(engine):
    """Trains an engine that adds to jobs.TRACES, and returns the steps at which it did."""
    steps, count = [], len(jobs.TRACES)
    for state in engine.steps():
        if len(jobs.TRACES) > count:
            steps.append(state.step)
        count = len(jobs.TRACES)
    return steps


class Counted(jobs.Job):
    """Two parameter groups, an EMA, and views of the weights that were taken before training."""

    def build_optimizer(self, model):
        groups = [
            [p for p in model.parameters() if (p.dim() > 1) == wide] for wide in (True, False)
        ]
        groups = [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1], "lr": 0.01}]
        return tpuloop.instantiate(self.config.optimizer, groups)

    def setup(self):
        self.ema = self.state.track("ema", copy.deepcopy(self.state.model).requires_grad_(False))
        self.copied = self.state.track("copied", copy.deepcopy(self.ema))
        self.ema.load_state_dict(self.state.model.state_dict())
        self.early_view = self.state.model.state_dict()

    def loss(self, batch):
        jobs.TRACES.append(1)
        self.log(seen=len(batch))
        return super().loss(batch)

    @torch.no_grad()
    def after_step(self):
        for mean, weight in zip(self.ema.parameters(), self.state.model.parameters(), strict=True):
            mean.lerp_(weight, 0.1)
        if self.state.step == 7:
            self.copied.load_state_dict(self.state.model.state_dict())
        super().after_step()


def optimizer(name, **arguments):
    return {"_target_": f"torch.optim.{name}", "lr": 0.02, **arguments}


ONE_CYCLE = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.05, "total_steps": 12}
CASES = {  # changes, devices
    "adamw-batchnorm": ({"model__norm": True, "scheduler": ONE_CYCLE}, 1),
    "adam-tied-accumulated": (
        {**jobs.TOKENS, "optimizer": optimizer("Adam", amsgrad=True), "train__accumulate": 4},
        1,
    ),
    "sgd-bf16-workers": (
        {
            "optimizer": optimizer("SGD", momentum=0.9, nesterov=True),
            "train__precision": "bf16",
            "data__workers": 1,
        },
        1,
    ),
    "spmd": ({"model__norm": True, "optimizer": optimizer("SGD", momentum=0.9, dampening=0.1)}, 4),
    "spmd-sharded-accumulated": ({"parallel__shard": True, "train__accumulate": 2}, 4),
}


@pytest.mark.xla
@pytest.mark.parametrize("case", CASES)
def test_replay_equals_tracing_and_resumes_exactly(case):
    changes, devices = CASES[case]
    values = xla(**changes, eval__every_steps=5)

    def train():
        Counted(values, "run_dir=traced", "train.compile=false").fit()
        engine = Counted(values, "run_dir=straight")
        traced, model = steps_that_ran_python(engine), engine.state.model
        for view in (model.state_dict(), engine.early_view):
            assert_same({k: v.cpu() for k, v in view.items()}, tpuloop.load("straight")["model"])
        if "shard" in case:
            moments = engine.state.optimizer.state[model.head.weight]
            tensors = model.head.weight, moments["exp_avg"]
            assert all(map(jobs.is_sharded, tensors))
        return traced

    env = {"CPU_NUM_DEVICES": devices, **(AS_USERS_COMPILE if case == "adamw-batchnorm" else {})}
    # Three steps warm up, and the last is a check. With dampening, SGD's first step is another.
    assert isolated(train, env=env) == ([1, 2, 3, 4, 12] if case == "spmd" else [1, 2, 3, 12])
    error = 2e-3 if "bf16" in case else 2e-5
    assert_same(tpuloop.load("straight"), tpuloop.load("traced"), rtol=error, atol=error)
    for row, traced in zip(rows("straight"), rows("traced"), strict=True):
        assert row == pytest.approx(traced, abs=error)

    name = job(**{**values, "engine": "test_compile.Counted"}, checkpoint__every_steps=6)
    assert cli("train", name, env={**env, "FAULT": "kill step 9"}).code == -signal.SIGKILL
    assert "warning" not in cli("train", name, env=env).ok().err
    assert_same_run("straight", "run")


@pytest.mark.xla
def test_a_hook_costs_a_sync_only_if_it_uses_the_device_or_asks_for_one():
    def syncs(compiled):
        from torch_xla.debug.metrics import counter_value

        engine = tpuloop.Engine(xla(train__compile=compiled, train__steps=30, data__eval=None))
        bodies = [lambda: None, lambda: engine.state.model.head.weight.data.mul_(0.5), engine.sync]
        counts = []
        for state in engine.steps():
            counts.append(counter_value("MarkStep"))
            bodies[(state.step - 1) // 10]()
        return [counts[last] - counts[last - 1] for last in (8, 18, 28)]

    assert isolated(syncs, False) == [1, 2, 2]
    shutil.rmtree("run")
    assert isolated(syncs, True) == [0, 1, 1]


def widen(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return inputs[:, None].expand(-1, random.choice([1, 2, 3]), -1), labels


@pytest.mark.xla
def test_each_batch_shape_gets_one_graph_and_state_is_not_held_twice():
    class Shapes(tpuloop.Engine):
        def loss(self, batch):
            jobs.TRACES.append(1)
            return super().loss((batch[0].mean(1), batch[1]))

    def train():
        import torch_xla
        import torch_xla.debug.metrics as met

        changes = {"data__collate": widen, "data__eval": None, "train__steps": 30}
        engine = Shapes(xla(**changes, log__every_steps=100))
        buffers = set()
        for state in engine.steps():
            if state.step > 2:
                torch_xla.core.xla_model.wait_device_ops()
                buffers.add(torch_xla._XLAC._unsafe_buffer_pointer(state.model.head.weight))
            if state.step == 29:
                counts = [(met.metric_data(n) or [0])[0] for n in ("CompileTime", "ExecuteTime")]
        return len(jobs.TRACES), counts, len(buffers)

    traces, (compiles, executions), buffers = isolated(train)
    # Each shape warms up thrice, and at the end a trace confirms each.
    assert traces == 3 * 3 + 3 and compiles == 3 and executions == 29
    assert buffers == 1


def tagged(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return inputs, labels, random.random()


def _bump(engine):
    engine.box.value += 1
    return 1


def _keep(engine):
    engine.kept = engine.state.model.head.weight * 2
    return 1


def _count(engine):
    engine.calls += 1
    return 1 + engine.calls / 10


IMPURE = {
    "it reads a value back": lambda engine: engine.state.model.head.bias.sum().item(),
    "it draws random numbers on the host": lambda _: 1 + (np.random.rand() > 2),
    "it reads state.step": lambda engine: 1 + (engine.state.step > 8),
    "its Python numbers or its operations change": _count,
    "it changes Python values in box": _bump,
    "it keeps or changes a tensor of the shape [3, 9]": _keep,
    "self.scales, an iterator": lambda engine: next(engine.scales),
    "it cuts the graph": lambda engine: engine.sync() or 1,
}


class Impure(jobs.Job):
    calls = 0

    def setup(self):
        self.box = self.state.track("box", jobs.Box(0))
        self.scales = itertools.chain([1] * 6, [0.1] * 3, itertools.repeat(1))

    def loss(self, batch):
        return super().loss(batch[:2]) * IMPURE.get(self.config.params["why"], lambda _: 1)(self)


@pytest.mark.xla
def test_a_step_that_cannot_be_replayed_is_traced_with_one_line_saying_why():
    others = {
        "it uses RMSprop": {"optimizer": optimizer("RMSprop")},
        "it has met more than 32 kinds of batch": {"data__collate": tagged, "train__steps": 36},
    }

    def train():
        import contextlib
        import io

        for number, why in enumerate([*IMPURE, *others]):
            values = xla(params={"why": why}, data__eval=None, **others.get(why, {}))
            Impure(values, f"run_dir=traced-{number}", "train.compile=false").fit()
            with contextlib.redirect_stderr(io.StringIO()) as err:
                Impure(values, f"run_dir=asked-{number}").fit()
            assert err.getvalue().count("train.compile:") == 1 and why in err.getvalue(), (
                why,
                err.getvalue(),
            )
            saved = [tpuloop.load(f"{run}-{number}") for run in ("traced", "asked")]
            assert_same(*saved, rtol=1e-4, atol=1e-4)

    isolated(train)


@pytest.mark.xla
@pytest.mark.parametrize(("steps", "doubt"), [(99, "4 to 34"), (20, "4 to 19")])
def test_a_graph_that_has_gone_stale_stops_the_run_and_names_the_steps(steps, doubt, monkeypatch):
    monkeypatch.setenv("SCALE", "2")  # where replay cannot see it

    class Drifts(jobs.Job):
        def loss(self, batch):
            return super().loss(batch) * int(os.environ["SCALE"])

        def after_step(self):
            os.environ["SCALE"] = "2" if self.state.step < 10 else "3"

    def train():
        with pytest.raises(Error, match=f"Steps {doubt} are in doubt"):
            Drifts(xla(train__steps=steps)).fit()

    isolated(train)


class Gradual(TwoPlayers):
    """Unfreezes a layer, leaves training mode, and swaps a tracked tensor, all between steps."""

    def build_model(self):
        model = super().build_model()
        model.blocks.requires_grad_(False)
        return model

    def setup(self):
        super().setup()
        self.target = self.state.track("target", jobs.Box(torch.zeros(1).to(self.device)))

    def update(self, batches):
        jobs.TRACES.append(1)
        self.log(target=self.target.value.sum())
        super().update(batches)

    def after_step(self):
        self.target.value = self.target.value + 1
        if self.state.step == 8:
            self.state.model.requires_grad_(True)
        if self.state.step == 16:
            self.state.model.eval()


@pytest.mark.xla
def test_a_custom_update_replays_and_follows_what_hooks_change():
    def train():
        Gradual(xla(train__steps=24), "run_dir=traced", "train.compile=false").fit()
        return steps_that_ran_python(Gradual(xla(train__steps=24)))

    # It warms up at the start and after each change, and checks the last step.
    assert isolated(train) == [1, 2, 3, 4, 9, 10, 11, 12, 17, 18, 19, 24]
    assert_same(tpuloop.load("run"), tpuloop.load("traced"), rtol=2e-5, atol=2e-5)
    assert [row["train/target"] for row in rows(having="train/target")] == list(range(24))


def test_on_the_cpu_it_means_torch_compile_with_a_cache_that_lasts():
    class Compiled(jobs.Job):
        def build_model(self):
            model = jobs.Net(dropout=0.0)
            model.head.register_forward_hook(
                lambda _m, _i, out: out + torch.compiler.is_compiling()
            )
            return model

        def loss(self, batch):
            logits = self.state.model(batch[0])
            return {"loss": F.cross_entropy(logits, batch[1]), "logit": logits.mean()}

    def train():
        values = config(engine=None, data__eval=None, train__compile_cache="cache")
        Compiled(values, "run_dir=eager").fit()
        Compiled(values, "run_dir=straight", "train.compile=true").fit()
        os.environ["FAULT"] = "stop step 5"
        for _ in range(2):
            assert type(Compiled(values, "train.compile=true").fit().model) is jobs.Net

    isolated(train)
    assert_same_run("straight", "run")
    assert losses() == pytest.approx(losses("eager"), abs=1e-4)
    assert rows()[0]["train/logit"] == pytest.approx(rows("eager")[0]["train/logit"] + 1, abs=1e-5)

    def relaunch():
        values = config(engine=None, data__eval=None, train__compile_cache="cache")
        Compiled(values, "run_dir=again", "train.compile=true").fit()
        return dict(importlib.import_module("torch._dynamo.utils").counters["inductor"])

    counts = isolated(relaunch)
    assert counts["fxgraph_cache_hit"] and "fxgraph_cache_miss" not in counts
    assert_same_run("straight", "again")


@pytest.mark.xla
def test_a_hook_that_only_adds_a_step_closure_has_it_run_under_replay():
    Path("closing.py").write_text(
        "import jobs, torch_xla.core.xla_model as xm\nclass Job(jobs.Job):\n"
        "    def after_step(self): xm.add_step_closure(lambda: print('at', self.state.step))"
    )
    out = cli("train", job(engine="closing.Job", device="xla", train__compile=True)).ok().out
    assert all(f"at {step}\n" in out for step in range(1, 13))


class Copying(jobs.Job):
    def build_model(self):
        return torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(3)))

    def after_step(self):
        first, second, third = self.state.model
        if self.state.step == 6:
            second.load_state_dict(first.state_dict())
        if self.state.step == 8:
            third.weight.data = third.weight.data.t().contiguous()


def test_a_hook_may_copy_one_weight_to_another_or_transpose_it_under_replay():
    name = job(engine="test_compile.Copying", device="xla", data__eval=None)
    cli("train", name, "run_dir=cpu", "device=cpu").ok()
    cli("train", name, "train.compile=true").ok()
    assert_same(tpuloop.load("run")["model"], tpuloop.load("cpu")["model"], rtol=0, atol=1e-5)


class Weighted(tpuloop.Engine):
    def setup(self):
        self.weights = torch.tensor([1.0, 2.0, 3.0]).to(self.device)

    def loss(self, batch):
        return F.cross_entropy(self.state.model(batch[0]), batch[1], weight=self.weights)


@pytest.mark.xla
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "optimizer",
    [{"_target_": "torch.optim.AdamW"}, {"_target_": "torch.optim.SGD", "momentum": 0.9}],
)
def test_a_new_run_compiles_once_for_its_steps_and_once_for_its_evals(optimizer, compiles):
    def train():
        import torch_xla.debug.metrics as met

        changes = {"train__compile": compiles, "eval__every_steps": 3, "parallel__shard": True}
        Weighted(
            config(engine=None, device="xla", optimizer=optimizer, **changes), "train.steps=6"
        ).fit()
        return met.metric_data("CompileTime")[0]

    assert isolated(train, env={"CPU_NUM_DEVICES": 2}) == 2
