"""All that hooks do to State's objects survives a resume, or the run says that it cannot."""

import functools
import os

import jobs
import pytest
import torch
from harness import (
    assert_same,
    assert_same_run,
    config,
    isolated,
    job,
    on,
    on_ranks,
    rows,
    saved_steps,
)
from test_plain_loop import PLAIN, points_loss
from torch import nn, optim

import tpuloop

pytestmark = pytest.mark.core


class Tempered(jobs.Net):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.temperature, self.flips, self.mix = 1.0, False, {"gain": 1.0}
        self.register_buffer("shift", torch.zeros(3), persistent=False)

    def forward(self, x):
        logits = super().forward(-x if self.flips else x)
        return self.mix["gain"] * logits / self.temperature + self.shift


def new_head(state, classes=3):
    state.model.head = nn.Linear(9, classes).to(state.model.shift.device)
    state.optimizer.param_groups[0]["params"] = list(state.model.head.parameters())


def add_blocks(state):
    state.optimizer.add_param_group({"params": state.model.blocks.parameters(), "lr": 0.05})


def add_scheduled_blocks(state):
    add_blocks(state)
    state.scheduler.base_lrs.append(0.05)


def drop_bias(state):
    state.optimizer.param_groups[0]["params"].pop()


EDITS = {
    "unfreeze": lambda state: state.model.head.bias.requires_grad_(True),
    "freeze": lambda state: state.model.head.weight.requires_grad_(False),
    "mode": lambda state: state.model.blocks.eval(),
    "dropout": lambda state: setattr(state.model.blocks[1], "p", 0.6),
    "float": lambda state: setattr(state.model, "temperature", 0.5),
    "flag": lambda state: setattr(state.model, "flips", True),
    "dict": lambda state: state.model.mix.update(gain=2.0),
    "unsaved buffer": lambda state: state.model.shift[0].add_(1),
    "activation": lambda state: state.model.blocks[0].__setitem__(1, nn.ReLU()),
    "group": add_blocks,
    "scheduled group": add_scheduled_blocks,
    "smaller group": drop_bias,
    "new head": new_head,
    "rate": lambda state: state.optimizer.param_groups[0].update(lr=0.3),
    "base rate": lambda state: setattr(state.scheduler, "base_lrs", [0.1]),
    "schedule": lambda state: setattr(state.scheduler, "final_factor", 0.5),
}


class Edited(jobs.Job):
    """Trains the head's weight alone, until params.edit happens at step 5."""

    def build_model(self):
        model = Tempered(dropout=self.config.model.get("dropout", 0.2))
        model.head.bias.requires_grad_(self.config.params["edit"] != "unfreeze")
        return model

    def build_optimizer(self, model):
        return optim.AdamW(model.head.parameters(), lr=0.02)

    def after_step(self):
        if self.state.step == 5 and self.config.params["edit"]:
            (EDITS | UNSAVABLE)[self.config.params["edit"]](self.state)
        super().after_step()


def in_launches(engine, values, stops=(5, 7)):
    for stop in stops:
        os.environ["FAULT"] = f"stop step {stop}"
        assert engine(values).fit().step == stop
    return engine(values).fit()


def check_edit(device, edit):
    values = config(device=device, engine=None, params={"edit": edit}, train__steps=9)
    straight = Edited(values, f"run_dir=straight {edit}").fit()
    resumed = in_launches(Edited, {**values, "run_dir": edit})
    assert_same_run(f"straight {edit}", edit)
    assert rows(edit) == rows(f"straight {edit}")
    return straight, resumed


@pytest.mark.parametrize("edit", EDITS)
def test_what_a_hook_changes_survives_two_resumes(edit, capsys):
    check_edit("cpu", edit)
    out, err = capsys.readouterr()
    assert "warning" not in err and "cannot hold" not in out
    Edited(config(engine=None, run_dir="unedited", params={"edit": None}, train__steps=9)).fit()
    assert rows("unedited")[-1] != rows(edit)[-1]


@pytest.mark.xla
def test_edits_survive_on_xla():
    edits = "unfreeze", "unsaved buffer", "group"
    assert isolated(lambda: [check_edit("xla", edit)[1].step for edit in edits]) == [9] * 3


def test_edits_survive_on_sharded_ranks():
    name = job(engine="test_edits.Edited", params={"edit": "group"}, parallel__shard=True)
    on_ranks(2, "train", name, "run_dir=straight").ok()
    on_ranks(2, "train", name, env={"FAULT": "stop step 6"}).ok()
    on_ranks(2, "train", name).ok()
    assert_same_run("straight", "run")


class ShiftedByRank(Edited):
    def after_step(self):
        self.state.model.shift[0].add_(self.rank)
        super().after_step()


def test_each_rank_gets_its_own_edits_back():
    name = job(engine="test_edits.ShiftedByRank", params={"edit": "unsaved buffer"})
    on_ranks(2, "train", name, "run_dir=straight").ok()
    on_ranks(2, "train", name, env={"FAULT": "stop step 6"}).ok()
    on_ranks(2, "train", name).ok()
    assert_same_run("straight", "run")


def test_a_new_head_trains_as_in_a_plain_loop():
    class Seeded(Edited):
        def after_step(self):
            torch.manual_seed(1)
            super().after_step()

    values = config(**PLAIN, engine=None, scheduler=None, params={"edit": "new head"})
    values["data"]["train"]["length"], values["train"] = 37, {"steps": 9}
    engine = Seeded({**values, "run_dir": "never-trained"})
    engine.predict([0], lambda batch: batch)
    plain = engine.state
    for step in range(9):
        plain.model.zero_grad()
        points_loss(plain.model, step).backward()
        plain.optimizer.step()
        if step + 1 == 5:
            torch.manual_seed(1)
            new_head(plain)
    assert_same(Seeded(values).fit().model.state_dict(), plain.model.state_dict())


def test_a_value_that_is_now_built_differently_wins_over_the_hooks():
    values = config(engine=None, params={"edit": "dropout"})
    Edited(values, "train.steps=6").fit()
    assert Edited(values, "train.steps=7").fit().model.blocks[1].p == 0.6
    assert Edited(values, "model.dropout=0.1").fit().model.blocks[1].p == 0.1


def add_hook(state):
    state.model.head.register_forward_hook(lambda _module, _inputs, out: 2 * out)


def replace_scheduler(state):
    state.scheduler = tpuloop.WarmupDecay(state.optimizer, total_steps=20)


UNSAVABLE = {
    "wider head": functools.partial(new_head, classes=4),
    "new optimizer": lambda state: setattr(state, "optimizer", optim.SGD(state.model.parameters())),
    "untrained head": lambda state: setattr(state.model, "head", nn.Linear(9, 3)),
    "hook": add_hook,
    "new scheduler": replace_scheduler,
}


@pytest.mark.parametrize(
    ("edit", "message"),
    [("wider head", r"now trains model\.head\.weight"), ("new optimizer", "was replaced")],
)
def test_training_what_no_resume_could_load_is_refused_when_it_begins(edit, message):
    engine = Edited(config(engine=None, params={"edit": edit}, checkpoint__every_steps=2))
    with pytest.raises(tpuloop.Error, match=message):
        engine.fit()
    assert engine.state.step == 5 and saved_steps() == [2, 4]


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        ("untrained head", "optimizer holds parameters that are no longer in the model"),
        ("hook", "a hook has changed model.head._forward_hooks"),
        ("new scheduler", "state.scheduler was replaced"),
    ],
)
def test_what_trains_well_but_cannot_be_restored_is_named(edit, problem, capsys):
    in_launches(Edited, config(engine=None, params={"edit": edit}), stops=[6])
    assert capsys.readouterr().err.count(problem) == 1


def test_a_layer_that_was_left_out_of_the_optimizer_stays_out():
    class Both(Edited):
        def after_step(self):
            if self.state.step == 2:
                add_blocks(self.state)
            super().after_step()

    values = config(engine=None, params={"edit": "untrained head"})
    straight = Both(values, "run_dir=straight").fit()
    assert_same(in_launches(Both, values).model.state_dict(), straight.model.state_dict())


class Cached(jobs.Net):
    """Its length would be wrong without its table."""

    length, table = 0, None

    def forward(self, x):
        if self.length < len(x):
            self.length, self.table = len(x), torch.ones(len(x), 1)
        return super().forward(x * self.table[: len(x)])


def test_a_cache_is_restored_whole(capsys):
    values = config(model={"_target_": Cached})
    tpuloop.Engine(values, "run_dir=straight").fit()
    in_launches(tpuloop.Engine, values, stops=[5])
    assert_same_run("straight", "run")
    assert "warning" not in capsys.readouterr().err


def test_torchmetrics_sums_and_lists_are_restored_tracked_or_not(capsys):
    torchmetrics = pytest.importorskip("torchmetrics")

    class Measured(jobs.Job):
        def setup(self):
            self.mean = self.state.track("mean", torchmetrics.MeanMetric())
            self.all = torchmetrics.CatMetric()

        def after_step(self):
            self.mean.update(float(self.state.step))
            self.all.update(float(self.state.step))
            super().after_step()

    in_launches(Measured, config(engine=None, train__steps=8))
    engine = Measured(config(engine=None))
    engine.fit()
    assert engine.mean.compute().item() == 6.5
    assert engine.all.compute().tolist() == list(range(1, 13))
    assert "warning" not in capsys.readouterr().err


class Teacher(jobs.Job):
    def build_model(self):
        model = super().build_model()
        model.blocks.requires_grad_(False)
        return model

    def after_step(self):
        self.state.model.blocks[0][0].bias.data.mul_(1 - 2**-23)
        super().after_step()


def test_a_frozen_weight_that_changes_through_data_is_saved(device):
    def train(device):
        values = config(device=device, engine=None, checkpoint__frozen=False, train__steps=8)
        Teacher(values, "run_dir=straight").fit()
        in_launches(Teacher, values, stops=[1, 5])
        if device == "xla":
            import torch_xla.debug.metrics as met

            assert [name for name in met.counter_names() if name.startswith("aten::")] == []

    on(device, train)
    assert_same_run("straight", "run")
    assert list(tpuloop.load("run")["model"]) == ["blocks.0.0.bias", "head.weight", "head.bias"]


def test_frozen_weights_that_only_change_places_are_saved(device):
    class Permutes(Teacher):
        def after_step(self):
            weight = self.state.model.blocks[0][0].weight
            weight.data.copy_(weight.data.flip(0))

    def train(device):
        Permutes(config(device=device, engine=None, checkpoint__frozen=False, train__steps=1)).fit()

    on(device, train)
    assert list(tpuloop.load("run")["model"]) == ["blocks.0.0.weight", "head.weight", "head.bias"]


class Marked(jobs.Job):
    """Shards two weights on a mesh of its own, and otherwise than parallel.shard would."""

    def setup(self):
        import torch_xla.distributed.spmd as xs

        mesh, model = xs.Mesh([3, 2, 1, 0], (2, 2), ("a", "b")), self.state.model
        xs.mark_sharding(model.blocks[0][0].weight, mesh, (None, "b"))
        xs.mark_sharding(model.head.weight, mesh, ("a", "b"))


@pytest.mark.xla
def test_the_users_own_sharding_survives():
    def train():
        import torch_xla

        values = config(device="xla", engine=None, data__eval=None, train__steps=6)
        states = Marked(values, "run_dir=straight").fit(), in_launches(Marked, values, stops=[3])
        spec = torch_xla._XLAC._get_xla_sharding_spec
        return [[spec(weight) for weight in state.model.parameters()] for state in states]

    straight, resumed = isolated(train, env={"CPU_NUM_DEVICES": 4})
    assert straight == resumed and "devices=[2,2]" in resumed[2]
    assert_same_run("straight", "run")
