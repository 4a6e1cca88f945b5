"""The engine against loops written out in plain PyTorch."""

import copy
import os

import jobs
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, assert_same_run, config, fit, losses, on, rows
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import default_collate

import tpuloop
from tpuloop.backends.base import PRECISIONS
from tpuloop.errors import Error

pytestmark = pytest.mark.core

PLAIN = {"data__shuffle": False, "data__train__noise": 0.0, "model__dropout": 0.0}


def first_weights(values):
    engine = tpuloop.Engine({**values, "run_dir": "never-trained", "device": "cpu"})
    engine.predict([0], lambda batch: batch)
    return copy.deepcopy(engine.state.model)


def batch_at(dataset, step, size=8):
    return default_collate(
        [dataset[i % len(dataset)] for i in range(step * size, (step + 1) * size)]
    )


def plain_loop(model, optimizer, scheduler, loss_of, steps=12, clip=1.0):
    history = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model, step)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        history.append((loss.item(), optimizer.param_groups[0]["lr"]))
        optimizer.step()
        scheduler.step()
    return history


def points_loss(model, step):
    inputs, labels = batch_at(jobs.Points(37, noise=0.0), step)
    return F.cross_entropy(model(inputs), labels)


def logged_rates():
    return [row["train/lr"] for row in rows(having="train/lr")]


def at_logged_rates(optimizer):
    """Follows the run's own rates to the bit. Another test holds them against torch's."""
    rates = [*logged_rates(), 0.0]
    for group in optimizer.param_groups:
        group["lr"] = 1.0
    return lr_scheduler.LambdaLR(optimizer, rates.__getitem__)


def torchs_warmup_and_cosine(peak, warmup, total):
    optimizer = optim.SGD([torch.zeros(1)], peak)
    parts = [
        lr_scheduler.LinearLR(optimizer, 1 / warmup, total_iters=warmup - 1),
        lr_scheduler.CosineAnnealingLR(optimizer, total - warmup),
    ]
    scheduler, rates = lr_scheduler.SequentialLR(optimizer, parts, [warmup]), []
    for _ in range(total):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def run_on(device, values):
    tpuloop.Engine({**values, "device": device}).fit()


def test_unshuffled_training_matches_a_plain_loop(device):
    values = config(**PLAIN, data__train__length=37)
    model = first_weights(values)
    optimizer = optim.AdamW(model.parameters(), lr=0.02)
    on(device, run_on, values)
    history = plain_loop(model, optimizer, at_logged_rates(optimizer), points_loss)

    error = 0 if device == "cpu" else 1e-5
    assert_same(tpuloop.load("run")["model"], model.state_dict(), rtol=0, atol=error)
    assert list(losses().values()) == pytest.approx([loss for loss, _ in history], rel=0, abs=error)
    assert logged_rates() == pytest.approx(torchs_warmup_and_cosine(0.02, 3, 12), rel=1e-12)


@pytest.mark.parametrize("accumulate", [2, 8])
def test_accumulation_with_unequal_token_counts_equals_one_large_batch(device, accumulate):
    sgd = {"_target_": "torch.optim.SGD", "lr": 0.3}
    values = config(**jobs.TOKENS, data__shuffle=False, train__accumulate=accumulate, optimizer=sgd)
    model = first_weights(values)
    optimizer = optim.SGD(model.parameters(), lr=0.3)
    on(device, run_on, values)
    assert logged_rates() == pytest.approx(torchs_warmup_and_cosine(0.3, 3, 12), rel=1e-12)
    history = plain_loop(
        model,
        optimizer,
        at_logged_rates(optimizer),
        lambda model, step: model(**batch_at(jobs.Tokens(), step))["loss"],
    )
    assert_same(tpuloop.load("run")["model"], model.state_dict(), rtol=0, atol=1e-5)
    assert list(losses().values()) == pytest.approx([loss for loss, _ in history], abs=1e-5)


def stopped_and_straight(values, engine=tpuloop.Engine):
    engine({**values, "run_dir": values["run_dir"] + "-straight"}).fit()
    os.environ["FAULT"] = "stop step 5"
    assert engine(values).fit().step == 5
    engine(values).fit()
    assert_same_run(values["run_dir"] + "-straight", values["run_dir"])


OPTIMIZERS = [
    name
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS")
]


class Lookup(nn.Embedding):
    def forward(self, inputs):
        return super().forward((inputs[:, 0] * 1024).long())


def test_every_torch_optimizer_trains_and_resumes_exactly(device):
    def check(device):
        for name in OPTIMIZERS:
            if name == "SparseAdam" and device != "cpu":  # TPUs have no sparse tensors
                continue
            model = {"_target_": "torch.nn.Linear", "_args_": [6, 3, False]}
            if name == "SparseAdam":
                model = {"_target_": Lookup, "_args_": [40, 3], "sparse": True}
            optimizer = {"_target_": f"torch.optim.{name}", "lr": 0.01}
            changes = {"model": model, "optimizer": optimizer, "train": {"steps": 7}}
            stopped_and_straight(config(device=device, run_dir=name, data__eval=None, **changes))
            early, late = (tpuloop.load(name, step)["model"]["weight"] for step in (5, 7))
            assert not torch.equal(early, late), name

    assert len(OPTIMIZERS) >= (14 if torch.__version__ >= "2.9" else 13)  # which brought Muon
    on(device, check)


def halve(step):
    return 0.5**step


def node(name, **arguments):
    return {"_target_": f"torch.optim.lr_scheduler.{name}", **arguments}


SCHEDULERS = [
    node("ConstantLR", total_iters=7),
    node("CosineAnnealingLR", T_max=12),
    node("CosineAnnealingWarmRestarts", T_0=3, T_mult=2),
    node("CyclicLR", base_lr=0.001, max_lr=0.05, step_size_up=4),
    node("ExponentialLR", gamma=0.8),
    node("LambdaLR", lr_lambda={"_target_": halve, "_partial_": True}),
    node("LinearLR", total_iters=8),
    node("MultiplicativeLR", lr_lambda=halve),
    node("MultiStepLR", milestones=[2, 5, 5, 9]),
    node("OneCycleLR", max_lr=0.1, total_steps=12),
    node("PolynomialLR", total_iters=10, power=2),
    node("StepLR", step_size=3),
    node("ChainedScheduler", schedulers=[node("ConstantLR"), node("ExponentialLR", gamma=0.9)]),
    node(
        "SequentialLR",
        schedulers=[node("LinearLR", total_iters=6), node("CosineAnnealingLR", T_max=6)],
        milestones=[6],
    ),
    {"_target_": "torch.optim.swa_utils.SWALR", "swa_lr": 0.001},
]


def plain_scheduler(values, optimizer):
    values = dict(values)
    kind = getattr(
        lr_scheduler, name := values.pop("_target_").split(".")[-1], optim.swa_utils.SWALR
    )
    if "lr_lambda" in values:
        values["lr_lambda"] = halve
    if "schedulers" in values:
        values["schedulers"] = [plain_scheduler(each, optimizer) for each in values["schedulers"]]
    return kind(**values) if name == "ChainedScheduler" else kind(optimizer, **values)


@pytest.mark.parametrize("scheduler", SCHEDULERS, ids=lambda each: each["_target_"].split(".")[-1])
def test_every_torch_scheduler_gives_its_own_rates_through_a_resume(scheduler):
    values = config(**PLAIN, data__train__length=37, scheduler=scheduler)
    model = first_weights(values)
    optimizer = optim.AdamW(model.parameters(), lr=0.02)
    history = plain_loop(model, optimizer, plain_scheduler(scheduler, optimizer), points_loss)
    stopped_and_straight(values)
    assert [row["train/lr"] for row in rows(having="train/lr")] == [lr for _, lr in history]
    assert_same(tpuloop.load("run")["model"], model.state_dict())


def test_a_plateau_scheduler_moves_on_periodic_evals_only(device):
    class FlatGuard(jobs.Job):
        def summarize(self, values):
            return {"score": 1.0}

    def check(device):
        values = config(
            device=device,
            scheduler=node("ReduceLROnPlateau", patience=1, factor=0.5),
            eval={"every_steps": 2, "best": "eval/score", "mode": "max"},
        )
        FlatGuard(values, "train.steps=5").fit()  # its closing eval must not count
        FlatGuard(values).fit()

    on(device, check)
    assert logged_rates() == [0.02] * 6 + [0.01] * 4 + [0.005] * 2


def test_linear_decay_ends_at_its_final_factor():
    fit(
        "train.steps=6",
        "scheduler.warmup_steps=2",
        "scheduler.decay=linear",
        "scheduler.final_factor=0.2",
    )
    rates = [row["train/lr"] / 0.02 for row in rows(having="train/lr")]
    assert rates == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4])


class SeesDtype(jobs.Job):
    def loss(self, batch):
        logits = self.state.model(batch[0])
        return {"loss": F.cross_entropy(logits.float(), batch[1]), "bytes": logits.element_size()}


def test_bf16_computes_in_half_and_keeps_full_weights(device):
    values = config(device=device, train__precision="bf16", engine=None)
    on(device, lambda _: stopped_and_straight(values, SeesDtype))
    assert {row["train/bytes"] for row in rows(having="train/bytes")} == {2}
    assert tpuloop.load("run")["model"]["head.weight"].dtype is torch.float32
    assert losses()[12] < losses()[1]


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_fp16_has_a_scaler_that_is_checkpointed(where, monkeypatch):
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    # The CPU refuses fp16, but torch's scaler runs there too.
    monkeypatch.setitem(PRECISIONS, "cpu", ["fp16"])

    class Overflows(SeesDtype):
        def loss(self, batch):
            return super().loss(batch)["loss"] * 100

    stopped_and_straight(config(device=where, train__precision="fp16", engine=None), Overflows)
    assert 1 < tpuloop.load("run")["scaler"]["scale"] < 2**16
    assert losses()[12] < losses()[1]


class TwoPlayers(jobs.Job):
    def setup(self):
        self.critic = self.state.track("critic", self.place(nn.Linear(3, 1)))
        self.first_critic = copy.deepcopy(self.critic)
        self.critic_sgd = self.state.track("critic_sgd", optim.SGD(self.critic.parameters(), 0.1))

    def update(self, batches):
        for inputs, _ in batches:
            self.backward(self.critic(self.state.model(inputs)).mean())
        self.optimizer_step(self.state.optimizer)
        for inputs, _ in batches:
            self.backward(self.critic(self.state.model(inputs).detach()).square().mean())
        self.optimizer_step(self.critic_sgd)


def test_one_players_gradients_never_reach_the_others_step():
    sgd = {"_target_": "torch.optim.SGD", "lr": 0.1}
    train = {"steps": 4, "accumulate": 2}
    values = config(**PLAIN, optimizer=sgd, scheduler=None, train=train, engine=None)
    model, engine = first_weights(values), TwoPlayers(values)
    engine.fit()

    critic = engine.first_critic
    players = optim.SGD(model.parameters(), 0.1), optim.SGD(critic.parameters(), 0.1)
    for step in range(4):
        inputs, _ = batch_at(jobs.Points(noise=0.0), step)
        for optimizer, power in zip(players, (1, 2), strict=True):
            optimizer.zero_grad()
            critic(model(inputs)).pow(power).mean().backward()
            optimizer.step()
    assert_same(tpuloop.load("run")["critic"], critic.state_dict(), rtol=0, atol=1e-6)
    assert_same(tpuloop.load("run")["model"], model.state_dict(), rtol=0, atol=1e-6)


def test_an_untracked_optimizer_is_refused():
    class Forgetful(jobs.Job):
        def update(self, batches):
            self.optimizer_step(optim.SGD(self.state.model.parameters()))

    with pytest.raises(Error, match="would not be saved"):
        Forgetful(config()).fit()


def test_epochs_end_at_the_first_step_past_their_samples():
    changes = {"eval__every_epochs": 1, "checkpoint": {"every_epochs": 2, "keep_last": 9}}
    state = fit(data__train__length=18, train={"epochs": 5}, **changes)
    assert (state.step, state.samples, state.epoch) == (12, 96, 5)
    assert [row["step"] for row in rows(having="eval/loss")] == [3, 5, 7, 9, 12]
    assert tpuloop.load("run", 5)["step"] == 5 and tpuloop.load("run", 9)["step"] == 9
