"""Whatever a job does between steps, replay gives the traced path's result or says why not."""

import contextlib
import copy
import functools
import io
import os
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, assert_same_run, config, isolated, rows, saved_steps
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import AveragedModel

import tpuloop

pytestmark = pytest.mark.xla


class Traces(list):
    def __reduce__(self):
        return "TRACES"  # or a function that goes to another process would take a copy


STEPS = 20
TRACES = Traces()  # the steps at which `loss` ran. Replay lets a step add to a global list
SETTINGS, SCALE = {"scale": 1.0, "visits": 0}, 1.0
UNSEEN = os.environ  # replay cannot compare what is in here


def job(run_dir, **changes):
    values = {
        "run_dir": run_dir,
        "device": "xla",
        "engine": None,
        "model__dropout": 0.0,
        "data__eval": None,
        "data__shuffle": False,
        "data__train": {"_target_": "jobs.Points", "noise": 0.0},
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1},
        "scheduler": None,
        "train": {"steps": STEPS, "compile": True},
        "params": {"weight": 1.0, "visits": 0},
    }
    return config(**{**values, **changes})


class Knobs:
    def __init__(self):
        self.weight, self.visits = 1.0, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Slotted:
    __slots__ = ("weight",)


def helper(engine):
    return getattr(engine, "handed" + "_on".lower())


class Tunable(tpuloop.Engine):
    """Its loss reads a value from every kind of place. `hook` runs after each step."""

    shared = by_class = 1.0
    hook = staticmethod(lambda engine: None)

    def setup(self):
        self.weight, self.mode, self.visits, self._hidden = 1.0, "mean", 0, 1.0
        self.nested = {"terms": [types.SimpleNamespace(weight=1.0)], "visits": 0}
        self.knobs = self.state.track("knobs", Knobs())
        self.slotted = Slotted()
        self.slotted.weight = 1.0
        self.array, self.on_host = np.ones(2), torch.tensor(1.0)
        self.small, self.large = (torch.ones(n).to(self.device) for n in (2, 70_000))
        self.state.model.temperature = self.handed_on = enclosed = 1.0

        def enclose(value):
            nonlocal enclosed
            enclosed = value

        self.enclosed, self.enclose = lambda: enclosed, enclose

    @property
    def derived(self):
        return self._hidden

    def loss(self, batch):
        TRACES.append(int(UNSEEN["step"]) + 1)
        scale = self.weight * self.shared * type(self).by_class * self.derived
        scale *= SETTINGS["scale"] * SCALE * float(UNSEEN["scale"]) * self.enclosed() * helper(self)
        scale *= self.config.params["weight"] * self.nested["terms"][0].weight
        scale *= self.knobs.weight * self.slotted.weight * float(self.array.mean())
        logits = self.state.model(batch[0]) / self.state.model.temperature
        loss = F.cross_entropy(logits, batch[1], reduction=self.mode) * (scale * 0.9)
        self.log(weight=self.weight)
        return loss * self.on_host * self.small.mean() * self.large.mean()

    def after_step(self):
        UNSEEN["step"] = str(self.state.step)
        type(self).hook(self)


def train(hook, run_dir, base=Tunable, **changes):
    """Returns the run's warnings about replay."""
    TRACES.clear()
    UNSEEN.update(scale="1", step="0")
    SETTINGS["scale"] = globals()["SCALE"] = 1.0
    kind = type("Job", (base,), {"hook": staticmethod(hook)})
    with contextlib.redirect_stderr(io.StringIO()) as err:
        kind(job(run_dir, **changes)).fit()
    return "\n".join(line for line in err.getvalue().splitlines() if "train.compile" in line)


def assert_as_traced(hook, name, base=Tunable, **changes):
    """Against plain PyTorch kernels and optimizers on the CPU, where every step runs its Python."""
    said = train(hook, name, base, **changes)
    traces = list(TRACES)
    train(hook, f"{name}-plain", base, **{**changes, "device": "cpu", "train__compile": False})
    TRACES[:] = traces
    assert_same(tpuloop.load(name), tpuloop.load(f"{name}-plain"), name, rtol=1e-4, atol=1e-4)
    for row, plain in zip(rows(name), rows(f"{name}-plain"), strict=True):
        assert row == pytest.approx(plain, abs=1e-4), name
    return said


def at(**changes):
    """A hook that makes changes at some steps, as in at(step_8=change)."""
    return lambda engine: changes.get(f"step_{engine.state.step}", lambda _: None)(engine)


def put(path, value):
    def change(engine):
        *parents, last = path.split(".")
        setattr(functools.reduce(getattr, parents, engine), last, value)

    return change


def _halve(parameter):
    parameter.grad.mul_(0.5)


def _replace_loss(engine):
    inner = engine.loss
    engine.loss = lambda batch: inner(batch) / 2


def _train_the_bias_apart(engine):
    optimizer = engine.state.optimizer
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.5})


def _swap_in_a_parameter(engine):
    head = engine.state.model.head
    head.bias = nn.Parameter(torch.full((3,), 0.3).to(engine.device))
    engine.state.optimizer.param_groups[0]["params"][-1] = head.bias


def _change_global(_engine):
    global SCALE
    SCALE = 0.9


def _change_settings(_engine):
    SETTINGS["scale"] = 1.1


CHANGES = {
    "number": put("weight", 0.5),
    "text": put("mode", "sum"),
    "global": _change_global,
    "in-a-global": _change_settings,
    "closure": lambda e: e.enclose(0.9),
    "handed-on": put("handed_on", 1.1),
    "class": lambda e: setattr(type(e), "shared", 0.5),
    "read-from-class": lambda e: setattr(type(e), "by_class", 0.5),
    "property": put("_hidden", 0.5),
    "params": lambda e: e.config.params.update(weight=0.5),
    "nested": lambda e: setattr(e.nested["terms"][0], "weight", 0.5),
    "tracked": put("knobs.weight", 0.5),
    "slot": put("slotted.weight", 0.5),
    "submodule": put("state.model.temperature", 2.0),
    "array": lambda e: e.array.fill(0.5),
    "host-tensor": lambda e: e.on_host.data.fill_(0.5),
    "module": lambda e: e.state.model.blocks[0].__setitem__(1, nn.ReLU()),
    "parameter": _swap_in_a_parameter,
    "module-hook": lambda e: e.state.model.head.register_forward_hook(lambda m, i, out: out * 2),
    "tensor-hook": lambda e: e.state.model.head.weight.register_hook(lambda grad: grad * 3),
    "late-tensor-hook": lambda e: e.state.model.head.bias.register_post_accumulate_grad_hook(
        _halve
    ),
    "loss": _replace_loss,
    "gradients": put("before_optimizer_step", lambda o: o.param_groups[0]["params"][0].grad.neg_()),
    "group": _train_the_bias_apart,
    "dropout": lambda e: setattr(e.state.model.blocks[1], "p", 1.0),
}


def test_a_change_between_steps_is_noticed_before_the_next_step():
    """Each change gets a graph that is being replayed, and is then replayed itself."""
    changes = list(CHANGES.values())
    names = list(CHANGES)

    def run():
        steps = 9 * len(changes) + 9
        hook = at(**{f"step_{9 * n}": change for n, change in enumerate(changes, 1)})
        assert assert_as_traced(hook, "all", train__steps=steps) == ""
        for number, name in enumerate(names, 1):
            assert (9 * number + 1 in TRACES) == (name != "parameter"), name  # a graph's input
            assert 9 * number + 5 not in TRACES, name

    isolated(run)


def _count_and_move_tensors(engine):
    engine.visits += 1
    SETTINGS["visits"] += 1
    engine.nested = copy.deepcopy(engine.nested) | {"terms": list(engine.nested["terms"])}
    engine.weight = float("1.0")  # another object, and the same number
    engine.large.mul_(0.99)
    engine.small = engine.small * 0.98


def _anneal(engine):
    engine.weight = max(0.5, 1 - engine.state.step / 20)


class Scheduler:
    """Not torch's, so it may change anything."""

    def __init__(self, engine):
        self.knobs = engine.knobs = Knobs()
        self.steps = 0

    def step(self):
        self.steps += 1
        self.knobs.weight = 0.5 if 8 <= self.steps < 10 else 1.0

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Scheduled(Tunable):
    after_step = tpuloop.Engine.after_step

    def build_scheduler(self, optimizer):
        return Scheduler(self)

    def setup(self):
        super().setup()
        self.knobs = self.state.scheduler.knobs


class CountsForItself(Tunable):
    def loss(self, batch):
        self.visits += 1
        return super().loss(batch) * (0.5 if self.visits > 9 else 1.0)


class CountsForItsHook(Tunable):
    def loss(self, batch):
        self.visits += 1
        return super().loss(batch)

    def after_step(self):
        self.weight = 0.5 if self.visits > 9 else 1.0


class LooksAtGroups(Tunable):
    def before_optimizer_step(self, optimizer):
        self.log(size=optimizer.param_groups[0]["params"][0].grad.sum())


class LogsTheRate(Tunable):
    after_step = tpuloop.Engine.after_step

    def before_optimizer_step(self, optimizer):
        self.log(rate=optimizer.param_groups[0]["lr"])


class ReducesWeights(Tunable):
    def loss(self, batch):
        weight = self.state.model.head.weight
        return super().loss(batch) + 0.01 * (weight.norm() + weight.sum() + weight.mean())


@torch.no_grad()
def _set_weights(engine):
    weight = engine.state.model.head.weight
    weight.copy_(weight.cpu() / 2)


def test_a_step_that_reduces_its_weights_replays_wherever_they_came_from():
    def run():
        assert assert_as_traced(at(step_19=_set_weights), "penalty", ReducesWeights) == ""
        assert TRACES[:3] == [1, 2, 3] and 10 not in TRACES

    isolated(run)


def test_only_what_the_step_reads_costs_a_trace_and_constant_change_is_said_once():
    def run():
        assert assert_as_traced(_count_and_move_tensors, "unread") == ""
        assert TRACES == [1, 2, 3, 4, STEPS]

        said = assert_as_traced(_anneal, "annealed", train__steps=26)
        assert said.count("will be traced") == 1 and "self.weight" in said
        assert 24 not in TRACES  # it has settled

        for base in (CountsForItself, CountsForItsHook):
            assert "self.visits" in assert_as_traced(at(), base.__name__, base)
        assert assert_as_traced(at(), "scheduled", Scheduled) == ""

        decay = {"_target_": "tpuloop.WarmupDecay"}
        assert assert_as_traced(at(), "groups", LooksAtGroups, scheduler=decay) == ""
        assert TRACES == [1, 2, 3, 4, STEPS]
        assert assert_as_traced(at(), "sums", LooksAtGroups, train__accumulate=2) == ""
        assert "train/size" in rows("sums")[-1]
        drop = {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 10}
        assert assert_as_traced(at(), "rate", LogsTheRate, scheduler=drop) == ""

    isolated(run)


@torch.no_grad()
def _clamp(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.clamp_(-0.2, 0.2)


def _wrap_step(engine):
    optimizer, inner = engine.state.optimizer, engine.state.optimizer.step
    optimizer.step = functools.wraps(inner)(lambda: (inner(), _clamp(optimizer)))


def _hook_all_optimizers(engine):
    engine.handle = register_optimizer_step_post_hook(_clamp)


def test_what_is_added_to_an_optimizers_step_is_run():
    hooks = {
        "wrapped or replaced": at(step_8=_wrap_step),
        "has hooks": at(step_8=lambda e: e.state.optimizer.register_step_post_hook(_clamp)),
        "on all optimizers": at(step_8=_hook_all_optimizers, step_11=lambda e: e.handle.remove()),
    }

    def run():
        for number, (why, hook) in enumerate(hooks.items()):
            said = assert_as_traced(hook, f"run-{number}", train__steps=12)
            assert said.count("will be traced") == 1 and why in said

    isolated(run)


def _change_unseen(_engine):
    UNSEEN["scale"] = "0.5"


def test_no_checkpoint_holds_steps_that_a_trace_has_not_confirmed():
    stop, save = tpuloop.Engine.request_stop, tpuloop.Engine.request_save
    endings = {
        "stop": (at(step_6=save, step_9=_change_unseen, step_12=stop), "8 to 12"),
        "seen": (at(step_6=save, step_9=_change_unseen, step_12=put("weight", 0.5)), "8 to 12"),
        "end": (at(step_6=save, step_9=_change_unseen), "8 to 19"),
    }

    def run():
        for name, (hook, steps) in endings.items():
            with pytest.raises(tpuloop.Error, match=f"Steps {steps} are in doubt.*compile=false"):
                train(hook, name)
            assert saved_steps(name) == [6]

        # A change after the last step before a save is no fault of the steps so far.
        assert_as_traced(at(step_10=_change_unseen), "at-a-save", checkpoint__every_steps=10)

    isolated(run)


class Averaged(Tunable):
    def setup(self):
        super().setup()
        self.average = self.state.track("average", AveragedModel(self.state.model))


def _eventful(stops, engine):
    """Replay is traced afresh after step 7, and gives way to tracing from step 13."""
    step = engine.state.step
    engine.knobs.weight = 1.0 if step < 7 else 0.5 if step < 13 else 1 / step
    if step >= 4:
        engine.average.update_parameters(engine.state.model)
    if step in stops:
        engine.request_stop()


def test_a_resume_is_exact_wherever_replay_was_traced_afresh_or_given_up():
    def run():
        for accumulate in (1, 2):
            changes = {"model__norm": True, "model__dropout": 0.2, "train__accumulate": accumulate}
            changes |= {"optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.02}}
            straight, stopped = f"straight-{accumulate}", f"stopped-{accumulate}"
            train(functools.partial(_eventful, ()), straight, Averaged, **changes)
            for _ in range(3):
                train(functools.partial(_eventful, (7, 17)), stopped, Averaged, **changes)
            assert_same_run(straight, stopped)

    isolated(run)


def test_a_large_tensor_that_replay_cannot_watch_may_change_in_place():
    class Banked(Tunable):
        def setup(self):
            super().setup()
            SETTINGS[1] = torch.ones(70_000).to(self.device)

        def loss(self, batch):
            return super().loss(batch) * SETTINGS[1].mean()

    def run():
        assert_as_traced(at(step_8=lambda _: SETTINGS[1].mul_(0.5)), "run", Banked)

    isolated(run)


def test_a_float64_field_is_named_only_if_xla_fails_on_it():
    def collate(samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        return inputs.double(), labels

    class Casts(tpuloop.Engine):
        def loss(self, batch):
            return super().loss((batch[0].float(), batch[1]))

    def run(compiled):
        values = job(f"run-{compiled}", data__collate=collate, train__compile=compiled)
        assert Casts(values, f"run_dir=cast-{compiled}", "train.steps=2").fit().step == 2
        with pytest.raises(tpuloop.Error, match=r"batch\[0\] is float64.*float32"):
            tpuloop.Engine(values).fit()

    for compiled in (False, True):  # XLA cannot go on in a process after a failed compile
        isolated(run, compiled)


def test_a_save_in_mid_replay_leaves_no_mark_under_spmd():
    def hook(saves, engine):
        import torch_xla.distributed.spmd as xs

        if saves and engine.state.step in (5, 6, 15):
            engine.request_save()
        if engine.state.step == 8:
            xs.mark_sharding(engine.large, xs.get_1d_mesh("chips"), ("chips",))

    def run():
        changes = {"model__norm": True, "model__dropout": 0.2, "parallel__shard": True}
        changes |= {"optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.02}}
        for saves in (False, True):
            assert train(functools.partial(hook, saves), f"saves-{saves}", **changes) == ""
        assert TRACES.count(7) == 1 and 15 not in TRACES

    isolated(run, env={"CPU_NUM_DEVICES": 2})
    assert_same_run("saves-False", "saves-True")


class Computed:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"doubled": self.tensor * 2}

    def load_state_dict(self, state):
        self.tensor = state["doubled"] / 2


class Distils(Tunable):
    """Its tensors share memory in each way that XLA has."""

    def setup(self):
        super().setup()
        self.teacher = copy.deepcopy(self.state.model).requires_grad_(False)
        self.computed = self.state.track("computed", Computed(torch.ones(3).to(self.device)))
        self.first, self.second = (torch.tensor(0.9).to(self.device) for _ in range(2))
        self.anchor = torch.zeros(3).to(self.device)

    def loss(self, batch):
        apart = F.mse_loss(self.teacher(batch[0]), self.state.model(batch[0])) + self.anchor.sum()
        return super().loss(batch) * self.computed.tensor.mean() * self.first + apart * self.second


def test_tensors_that_share_memory_or_are_computed_give_the_traced_result():
    hook = at(
        step_6=lambda e: e.teacher.load_state_dict(e.state.model.state_dict()),
        step_7=lambda e: (e.second.fill_(0.5), e.computed.tensor.mul_(0.5)),
        step_9=lambda e: setattr(e, "teacher", copy.deepcopy(e.state.model).requires_grad_(False)),
        step_15=lambda e: setattr(e, "anchor", e.state.model.head.bias.detach()),
    )

    def run():
        assert assert_as_traced(hook, "run", Distils, train__steps=22) == ""
        assert 8 not in TRACES

    isolated(run)
