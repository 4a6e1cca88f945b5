"""What hooks leave on the engine comes back after a resume, with no call to `track`."""

import collections
import contextlib
import copy
import dataclasses
import enum
import io
import itertools
import json
import random
import time
import types
from pathlib import Path
from typing import NamedTuple

import jobs
import numpy as np
import pytest
import torch
from harness import (
    HF,
    assert_same,
    assert_same_run,
    checkpoints,
    cli,
    config,
    isolated,
    job,
    on_ranks,
    rows,
)
from test_edits import in_launches
from test_layouts import SEVERAL, train
from torch import nn

import tpuloop


class Phase(enum.Enum):
    WARM_UP = 1
    MAIN = 2


class Best(NamedTuple):
    step: int
    bias: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Frozen:
    count: int


class Slotted:
    __slots__ = ("count", "unset")

    def __init__(self):
        self.count = 0


class Meter:
    def __init__(self):
        self.total, self.rule = 0.0, abs


def bias(engine):
    return engine.state.model.head.bias.detach().clone()


def _switch(e):
    e.x.current = e.x.stages[e.state.step % 2]
    e.x.current.total += e.state.step


def _refresh_target(e):
    if e.state.step % 3 == 0:
        e.x.older, e.x.target = getattr(e.x, "target", None), copy.deepcopy(e.state.model.head)


def _least_recently_used(e):
    e.x[e.state.step * 7 % 5] = e.state.step
    e.x.move_to_end(e.state.step * 7 % 5)
    if len(e.x) > 3:
        e.x.popitem(last=False)


def _average_from_step_3(e):
    if e.state.step == 3:
        e.x = torch.optim.swa_utils.AveragedModel(e.state.model)
    if e.state.step >= 3:
        e.x.update_parameters(e.state.model)


def _own_optimizer(e):
    e.x.weight.grad = bias(e)[0]
    e.x.optimizer.step()


def _with_optimizer(_):
    weight = nn.Parameter(torch.tensor(0.5))
    return types.SimpleNamespace(weight=weight, optimizer=torch.optim.Adam([weight], lr=0.1))


class Counting(collections.deque):
    seen = 0

    def add(self, item):
        self.append(item)
        self.seen += 1


def _add_to_late_deque(e):
    e.x = e.x or Counting(maxlen=3)
    e.x.add(e.state.step)


def _edit_through_view(ones):
    def edit(e):
        e.x = e.x or ((whole := ones((4, 3))), whole[1:, 1])
        e.x[1][:] += 1

    return edit


def _count_on(e):
    e.x().count = getattr(e.x(), "count", 0) + 1


def _add_gradient(e):
    (e.x * e.state.step).backward()


def put(value):
    return lambda e: setattr(e, "x", value(e))


# By name: what setup() makes of `self.x`, what after_step does, and a number that follows from it.
HABITS = {
    "number": (lambda e: 1.0, put(lambda e: e.x * 0.9), lambda x: x),
    "text": (lambda e: "a", put(lambda e: e.x + "b"), len),
    "none": (lambda e: None, put(lambda e: (e.x or 0) + 1), lambda x: x or 0),
    "set": (lambda e: set(), lambda e: e.x.add(str(e.state.step)), len),
    "deque": (
        lambda e: collections.deque(maxlen=8),
        lambda e: e.x.append(bias(e)),
        lambda x: sum(each[0] for each in x),
    ),
    "counts": (
        lambda e: collections.defaultdict(lambda: 1),
        lambda e: e.x.__setitem__(e.state.step % 3, e.x[e.state.step % 3] * 2),
        lambda x: sum(x.values()),
    ),
    "order": (
        lambda e: collections.OrderedDict.fromkeys(range(3), 0),
        _least_recently_used,
        lambda x: sum(place * key for place, key in enumerate(x)),
    ),
    "long list": (lambda e: [], lambda e: e.x.extend(range(60)), lambda x: len(x) / 60),
    "long list of objects": (
        lambda e: [],
        lambda e: e.x.extend(Best(n, bias(e)) for n in range(60)),
        lambda x: sum(each.bias[0] for each in x[::50]),
    ),
    "array": (lambda e: np.zeros(3), lambda e: e.x.__iadd__(1), lambda x: x.sum()),
    "tensor": (lambda e: torch.zeros(3), lambda e: e.x.data.add_(bias(e)), lambda x: x.sum()),
    "growing tensor": (
        lambda e: torch.zeros(0),
        put(lambda e: torch.cat([e.x, bias(e)])),
        lambda x: x.sum(),
    ),
    "view": (
        lambda e: None,
        put(lambda e: e.state.model.head.bias.detach() if e.x is None else e.x),
        lambda x: 0 if x is None else x.sum(),
    ),
    "by parameter": (
        lambda e: {p: torch.zeros(()) for p in e.state.model.parameters()},
        lambda e: e.x.update({p: e.x[p] + p.detach().sum() for p in e.state.model.parameters()}),
        lambda x: sum(x.values()),
    ),
    "numpy generator": (lambda e: np.random.default_rng(0), id, lambda x: x.random()),
    "torch generator": (lambda e: torch.Generator(), id, lambda x: torch.rand((), generator=x)),
    "late generator": (
        lambda e: None,
        put(lambda e: e.x or (random.Random(1), np.random.default_rng(2))),
        lambda x: x[0].random() + x[1].random() if x else 0,
    ),
    "state_dict": (
        lambda e: jobs.Box(0),
        lambda e: setattr(e.x, "value", e.x.value + 1),
        lambda x: x.value,
    ),
    "own object": (
        lambda e: Meter(),
        lambda e: setattr(e.x, "total", e.x.total - 1),
        lambda x: x.rule(x.total),
    ),
    "slots": (
        lambda e: Slotted(),
        lambda e: setattr(e.x, "count", e.x.count + 1),
        lambda x: x.count,
    ),
    "replaced": (lambda e: Frozen(0), put(lambda e: Frozen(e.x.count + 1)), lambda x: x.count),
    "new objects": (
        lambda e: [],
        lambda e: e.x.append((Best(e.state.step, bias(e)), Frozen(2), Phase.MAIN, Slotted())),
        lambda x: sum(a.bias[1] * b.count * c.value + d.count for a, b, c, d in x),
    ),
    "method": (lambda e: e.early, put(lambda e: e.late), lambda x: x()),
    "alias": (
        lambda e: types.SimpleNamespace(current=(first := Meter()), stages=[first, Meter()]),
        _switch,
        lambda x: x.current.total + x.stages[0].total / 2,
    ),
    "copied module": (
        lambda e: types.SimpleNamespace(target=nn.Linear(9, 3)),
        _refresh_target,
        lambda x: sum(m.bias.sum() * n for n, m in enumerate(vars(x).values(), 1) if m),
    ),
    "late module": (
        lambda e: None,
        _average_from_step_3,
        lambda x: x.eval()(torch.ones(1, 6)).sum() if x else 0,
    ),
    "optimizer": (_with_optimizer, _own_optimizer, lambda x: x.weight),
    "tensor's view": (
        lambda e: None,
        _edit_through_view(torch.ones),
        lambda x: x[0].sum() if x else 0,
    ),
    "array's view": (lambda e: None, _edit_through_view(np.ones), lambda x: x[0].sum() if x else 0),
    "own deque": (lambda e: Counting([0]), _add_to_late_deque, lambda x: x.seen),
    "late deque": (lambda e: None, _add_to_late_deque, lambda x: x.seen + sum(x) if x else 0),
    "gradient": (lambda e: nn.Parameter(torch.ones(())), _add_gradient, lambda x: x.grad or 0),
    "on State": (lambda e: lambda: e.state, _count_on, lambda x: getattr(x(), "count", 0)),
    "on the optimizer": (
        lambda e: lambda: e.state.optimizer,
        _count_on,
        lambda x: getattr(x(), "count", 0),
    ),
    "on a weight": (
        lambda e: lambda: e.state.model.head.bias,
        _count_on,
        lambda x: getattr(x(), "count", 0),
    ),
    "params": (
        lambda e: e.config.params,
        lambda e: e.config.params.update(heat=e.config.params["heat"] + 1),
        lambda x: x["heat"],
    ),
}


class Habitual(jobs.Job):
    def setup(self):
        self.x = HABITS[self.config.params["habit"]][0](self)

    def loss(self, batch):
        with torch.no_grad():
            number = float(HABITS[self.config.params["habit"]][2](self.x))
        self.log(number=number)
        return super().loss(batch) * (1 + number / 100)

    def after_step(self):
        HABITS[self.config.params["habit"]][1](self)
        super().after_step()

    def early(self):
        return 1

    def late(self):
        return 2


@pytest.mark.core
@pytest.mark.parametrize("habit", HABITS)
def test_a_value_on_the_engine_survives_two_resumes(habit, capsys, monkeypatch):
    values = config(engine=None, params={"habit": habit, "heat": 0}, data__eval=None)
    Habitual(copy.deepcopy(values), "run_dir=straight").fit()
    for stop in (4, 7, None):
        monkeypatch.setenv("FAULT", f"stop step {stop}")
        Habitual(copy.deepcopy(values)).fit()
    assert_same_run("straight", "run")
    numbers = {row["train/number"] for row in rows()}
    out, err = capsys.readouterr()
    assert len(numbers) > 1 and err == "" and "cannot hold" not in out


class Referenced(jobs.Job):
    """A frozen copy, an average, and values that differ by rank. Nothing is tracked."""

    def setup(self):
        self.reference = self.place(self.build_model().requires_grad_(False).eval())
        self.reference.load_state_dict(self.state.model.state_dict())
        self.average = [torch.zeros_like(p) for p in self.state.model.parameters()]
        self.scale, self.own = torch.ones((), device=self.device), 0.0

    def loss(self, batch):
        apart = self.state.model(batch[0]) - self.reference(batch[0])
        return super().loss(batch) * self.scale + apart.square().mean()

    def metrics(self, batch):
        return {"loss": self.state.model(batch[0]).mean(1)}

    @torch.no_grad()
    def after_step(self):
        self.own += 1 + self.rank
        self.scale = self.scale * (0.9 + self.own / 1000)
        for mean, weight in zip(self.average, self.state.model.parameters(), strict=True):
            mean.lerp_(weight, 0.5)
            weight.lerp_(mean, 0.1)
        super().after_step()


def pretrained():
    torch.save(jobs.Net().state_dict(), "first.pt")
    return job(
        engine="test_attributes.Referenced",
        init_from="first.pt",
        data__batch_size=24,
        train__steps=8,
        data__eval=None,
    )


LAYOUTS = [
    each for each in SEVERAL if each.values[0] in ("fsdp-2", "spmd-8-sharded", "tpu-2-compiled")
]


@pytest.mark.parametrize("layout", ["cpu", pytest.param("xla", marks=pytest.mark.xla), *LAYOUTS])
def test_copies_of_the_weights_survive_on_every_layout_and_under_replay(layout):
    name = pretrained(), *["train.compile=true"] * (layout in ("xla", "spmd-8-sharded"))
    train(layout, *name, "run_dir=straight").ok()
    train(layout, *name, fault="stop step 6").ok()
    Path("first.pt").unlink()
    assert "warning" not in train(layout, *name).ok().err
    assert_same_run("straight", "run")


@pytest.mark.core
def test_what_all_ranks_have_is_stored_once_and_other_ranks_take_rank_0s(capsys):
    name = pretrained()
    on_ranks(2, "train", name, env={"FAULT": "stop step 3"}).ok()
    keys = json.loads((checkpoints()[0] / "manifest.json").read_text())["tensors"]
    assert sum("reference.head.bias" in key for key in keys) == 1
    assert sum("self.scale" in key for key in keys) == 2
    engine = tpuloop.Engine(name)
    engine.fit()
    assert engine.own == 8
    assert_same(engine.reference.state_dict(), torch.load("first.pt"))
    assert capsys.readouterr().out.count("all take rank 0's") == 1


class Annealed(jobs.Job):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.weights, self.steps_seen = {"kl": 1.0}, []

    def setup(self):
        self.scale, self.launched = self.config.params["scale"], 0
        self.classes = torch.tensor(self.config.params.get("classes", [1.0]))
        self.state.ignore("launched")

    def after_step(self):
        self.scale, self.launched = self.scale / 2, self.launched + 1
        self.weights["kl"] *= 2
        self.steps_seen.append(self.state.step)
        if self.state.step == 5:
            self.is_late = True
        super().after_step()


def annealed(*overrides):
    return Annealed(config(engine=None, params={"scale": 1.0}), *overrides)


@pytest.mark.core
def test_an_ignored_name_starts_afresh_and_a_number_that_is_built_anew_wins(capsys):
    annealed("train.steps=2").fit()
    (engine := annealed("train.steps=3")).fit()
    assert (engine.scale, engine.launched) == (1 / 8, 1)
    (engine := annealed("train.steps=4", "params.scale=6", "params.classes=[2.0]")).fit()
    assert (engine.scale, engine.weights, engine.classes.item()) == (3, {"kl": 16}, 1)
    out, err = capsys.readouterr()
    assert "self.scale is now built with another value, which replaces" in out
    assert "self.classes is now built with another value, but the checkpoint's is restored" in err
    with pytest.raises(tpuloop.ConfigError, match="belongs in setup"):
        engine.state.ignore("scale")


@pytest.mark.core
def test_an_engine_that_is_run_again_goes_on_as_a_new_one_would(monkeypatch):
    engine = annealed("checkpoint.every_steps=4")
    monkeypatch.setenv("FAULT", "raise step 6")
    with pytest.raises(ZeroDivisionError):
        engine.fit()
    engine.note = "the user's"
    steps = engine.steps()
    assert next(steps).step == 5 and engine.note == "the user's"
    engine.request_stop()
    list(steps)
    (engine := annealed()).fit()
    assert engine.weights == {"kl": 2**12} and engine.is_late
    assert engine.steps_seen == list(range(1, 13))


class Writes(jobs.Job):
    is_open = False

    def setup(self):
        self.numbers = itertools.count()

    def after_step(self):
        if not self.is_open:
            self.file, self.is_open = open("notes", "a"), True  # noqa: SIM115
        print(next(self.numbers), file=self.file)
        super().after_step()


@pytest.mark.core
def test_what_cannot_be_stored_is_named_once_and_an_error_lists_what_was_restored():
    name = job(engine="test_attributes.Writes", checkpoint__every_steps=1)
    out = on_ranks(1, "train", name, "train.steps=3").ok().out
    assert out.count("Checkpoints cannot hold self.numbers, self.file") == 1
    err = on_ranks(1, "train", name).err
    assert "has no attribute 'file'" in err
    assert err.count("which restored self.is_open") == 1 and "state.ignore" in err


class WarmsUp(jobs.Job):
    is_warm = False

    def loss(self, batch):
        if not self.is_warm:
            self.scale, self.is_warm = lambda loss: loss, True
        return getattr(self, "scale", repr)(super().loss(batch))


@pytest.mark.core
def test_an_error_of_tpuloops_own_lists_what_was_restored_too():
    name = job(engine="test_attributes.WarmsUp")
    cli("train", name, "train.steps=3").ok()
    err = cli("train", name).err
    assert "error: a loss should be a tensor" in err and "which restored self.is_warm" in err


@pytest.mark.core
def test_a_growing_cache_gets_one_line_and_data_is_never_saved(capsys):
    class Caches(jobs.Job):
        def build_dataset(self, split):
            if split == "train":
                self.table, self.token = torch.zeros(2**20), "hunter2"
                self.data = jobs.Points()
                self.data.reads = torch.zeros(2**20)
                return torch.utils.data.Subset(self.data, range(40))

        def setup(self):
            self.cache = {}

        def after_step(self):
            self.data.reads += 1
            self.cache[self.state.step] = torch.zeros(2**20)

    Caches(config(engine=None, train__steps=8, checkpoint__every_steps=2)).fit()
    lines = [line for line in capsys.readouterr().out.splitlines() if "has grown" in line]
    assert len(lines) == 1 and "self.cache has grown to 16.8MB" in lines[0] and "ignore" in lines[0]
    files = [path.read_bytes() for path in checkpoints()[-1].iterdir()]
    assert 8 < sum(map(len, files)) / 2**22 < 8.1 and not any(b"hunter2" in f for f in files)


class Watches(jobs.Job):
    """Keeps features, an attention map with its graph, and the time."""

    def setup(self):
        self.features, self.then, self.best = {}, time.monotonic(), None
        self.state.model.blocks.register_forward_hook(self.keep)

    def keep(self, module, _inputs, output):
        self.features["blocks"] = module.attention = output

    def after_step(self):
        self.log(seconds=time.monotonic() - self.then)
        self.then, self.best = time.monotonic(), float("nan")
        super().after_step()


@pytest.mark.core
def test_a_job_that_is_right_gets_no_warning(capsys):
    in_launches(Watches, config(engine=None, checkpoint__every_steps=2, eval__every_steps=3))
    assert capsys.readouterr().err == ""


def test_transformers_own_caches_and_hooks_get_no_warning_and_resume_exactly():
    def run():
        import transformers

        def model():
            sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
            heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
            settings = transformers.MixtralConfig(
                vocab_size=11, output_router_logits=True, **sizes, **heads
            )
            return transformers.MixtralForCausalLM(settings)

        class Copies(jobs.Job):
            def after_step(self):
                if self.state.step == 2:
                    self.state.model.config.router_aux_loss_coef = 0.5
                super().after_step()

        samples = [
            {"input_ids": (ids := torch.arange(n, n + 5) % 11), "labels": ids} for n in range(40)
        ]
        values = config(engine=None, model={"_target_": model}, data__eval=None, train__steps=8)
        values["data"]["train"] = {"_target_": lambda: samples}
        with contextlib.redirect_stderr(io.StringIO()) as err:
            Copies(values, "run_dir=straight").fit()
            assert in_launches(Copies, values).model.config.router_aux_loss_coef == 0.5
        return err.getvalue()

    assert "warning" not in isolated(run, env=HF)
    assert_same_run("straight", "run")
