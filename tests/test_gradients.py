"""However a step is split, its gradients are those of one large batch."""

import functools

import pytest
import torch
import torch.nn.functional as F
from harness import Child, assert_same, free_port, losses, on, rows
from torch import nn

import tpuloop
from tpuloop.backends.base import PRECISIONS

pytestmark = pytest.mark.core

INPUTS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS[:, 0] > 0).long()
# In batches of 8: uneven halves, then an empty half, then nothing at all.
SOME_IGNORED = torch.where(
    torch.tensor([c == "x" for c in "xxxxx..x....xx.x........"]), LABELS, -100
)
CLOSE = {"rtol": 0, "atol": 1e-6}


class Layers(nn.ModuleList):
    def __init__(self, wrap=lambda layer: layer):
        torch.manual_seed(0)
        super().__init__(wrap(nn.Linear(4, 2)) for _ in range(3))

    def forward(self, inputs, layer=0):
        return self[layer](inputs)


class Job(tpuloop.Engine):
    labels = LABELS

    def build_dataset(self, split):
        return list(zip(INPUTS, self.labels, strict=True)) if split == "train" else None

    def build_model(self):
        return Layers()


class Ignores(Job):
    labels = SOME_IGNORED


class Weighted(Ignores):
    """Its loss on an empty micro-batch is 0 / 0, and so are its gradients."""

    tokens = 1

    def loss(self, batch):
        inputs, labels = batch
        each = F.cross_entropy(self.state.model(inputs).float(), labels.relu(), reduction="none")
        scored = labels != -100
        return {"loss": (each * scored).sum() / scored.sum(), "weight": scored.sum() * self.tokens}


def train(engine, *overrides):
    values = {
        "run_dir": "_".join([engine.__name__, *overrides]),
        "device": "cpu",
        "data": {"batch_size": 8, "shuffle": False, "workers": 0},
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.5},
        "train": {"steps": 3},
        "log": {"every_steps": 1},
    }
    job = engine(values, *overrides)
    job.fit()
    return job.config.run_dir


def weights(run):
    return dict(tpuloop.load(run)["model"])


def plain(labels=SOME_IGNORED, clip=float("inf"), rate=0.5, logits_of=None, penalty=0):
    """The weights, each step's loss, and each step's gradient norm."""
    model, history, norms = Layers(), [], []
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for inputs, targets in zip(INPUTS.split(8), labels.split(8), strict=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(logits_of(model, inputs) if logits_of else model(inputs), targets)
        loss.backward()
        (penalty * model[0].weight.square().sum()).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        history.append(loss.nan_to_num().item())
        optimizer.step()
    return dict(model.state_dict()), history, norms


def assert_plain(run, **changes):
    expected, history, _ = plain(**changes)
    assert_same(weights(run), expected, **CLOSE)
    assert list(losses(run).values()) == pytest.approx(history, abs=1e-6)


def norms(run):
    return [row["train/norm"] for row in rows(run, "train/norm")]


def on_two_ranks(work):
    shared = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
    shared["MASTER_PORT"] = free_port()
    ranks = [Child(work, {**shared, "RANK": n, "LOCAL_RANK": n}) for n in range(2)]
    results = [rank.wait() for rank in ranks]
    return [result.code for result in results], "".join(result.err for result in results)


class AddsToTheDefault(Ignores):
    def loss(self, batch):
        return super().loss(batch) + 0.0


class AllLossesFirst(Ignores):
    def update(self, batches):
        for loss in [self.loss(batch) for batch in batches]:
            self.backward(loss)
        self.optimizer_step(self.state.optimizer)


def test_ignored_labels_and_empty_micro_batches_give_one_large_batch(device, capsys):
    def run(device):
        if device == "xla":  # where no weight can be read
            split = "device=xla", "train.accumulate=2"
            return [train(Weighted, *split), train(Ignores, *split, "train.compile=true")]
        jobs = [(Ignores, 1), (Ignores, 2), (Weighted, 1), (Weighted, 2)]
        jobs += [(AddsToTheDefault, 4), (AllLossesFirst, 2)]
        return [train(job, f"train.accumulate={count}") for job, count in jobs]

    for run_dir in on(device, run):
        assert_plain(run_dir)
    assert "warning" not in capsys.readouterr().err


def test_accumulation_with_no_ignored_label_has_the_bits_of_a_plain_one():
    model = Layers()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        for inputs, labels in zip(INPUTS.split(8), LABELS.split(8), strict=True):
            (F.cross_entropy(model(inputs), labels) / 3).backward()
        optimizer.step()
    run = train(Job, "data.batch_size=24", "train.accumulate=3")
    assert_same(weights(run), dict(model.state_dict()))


class OwnUpdate(Weighted):
    def update(self, batches):
        for batch in batches:
            self.backward(self.loss(batch))
            self.after_backward()
        self.before_step()
        self.optimizer_step(self.state.optimizer)

    def after_backward(self):
        pass

    def before_step(self):
        pass

    def norm(self):
        grads = [p.grad for p in self.state.model.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm(grads)
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm


class Clips(OwnUpdate):
    def before_step(self):
        self.log(norm=nn.utils.clip_grad_norm_(self.state.model.parameters(), 0.1))


class Looks(OwnUpdate):
    def before_step(self):
        self.log(norm=self.norm())


class LooksEarly(OwnUpdate):
    def after_backward(self):
        self.norm()


class UsesTheHook(OwnUpdate):
    def before_optimizer_step(self, optimizer):
        self.log(norm=self.norm())


def test_a_clip_inside_update_sees_the_true_gradients(device):
    run = on(device, lambda device: train(Clips, f"device={device}", "train.accumulate=2"))
    assert_plain(run, clip=0.1)
    assert norms(run) == pytest.approx(plain(clip=0.1)[2], abs=1e-6)


def test_a_look_at_the_gradients_changes_no_bit(capsys):
    unseen = weights(train(Weighted, "train.accumulate=2"))
    for job in (OwnUpdate, Looks, LooksEarly):
        assert_same(weights(train(job, "train.accumulate=2")), unseen)
    assert "warning" not in capsys.readouterr().err


class InHalves(OwnUpdate):
    """Each micro-batch has two backward passes, so one follows gradients that were finished."""

    def update(self, batches):
        for inputs, labels in batches:
            for half in zip(inputs.chunk(2), labels.chunk(2), strict=True):
                self.backward(self.loss(half))
        self.log(norm=self.norm())
        self.optimizer_step(self.state.optimizer)


class InHalvesUnseen(Weighted):
    """The same passes in the default update, which finishes the gradients only once."""

    def loss(self, batch):
        halves = zip(batch[0].chunk(2), batch[1].chunk(2), strict=True)
        self.backward(super().loss(next(halves)))
        return super().loss(next(halves))


class StartsAgain(OwnUpdate):
    """As sharpness-aware minimization does."""

    def update(self, batches):
        for _ in range(2):
            self.state.optimizer.zero_grad(set_to_none=self.state.step != 1)
            for batch in batches:
                self.backward(self.loss(batch))
        self.optimizer_step(self.state.optimizer)


class Penalty(OwnUpdate):
    def before_step(self):
        # The mean over the ranks is the same for any number of them.
        times = 1 + self.rank - (self.world_size - 1) / 2
        (times * self.state.model[0].weight.square().sum() / 10).backward()


def test_later_backward_passes_add_to_the_finished_gradients(device, capsys):
    def run(device):
        jobs = InHalves, StartsAgain, Penalty
        return [train(job, f"device={device}", "train.accumulate=2") for job in jobs]

    halves, again, penalty = on(device, run)
    assert_plain(halves)
    assert norms(halves) == pytest.approx(plain()[2], abs=1e-6)
    assert_same(weights(again), plain()[0], **CLOSE)
    assert_same(weights(penalty), plain(penalty=0.1)[0], **CLOSE)
    assert "warning" not in capsys.readouterr().err


def test_finishing_twice_has_the_bits_of_finishing_once():
    assert_same(weights(train(InHalves)), weights(train(Weighted, "train.accumulate=2")))


class TwoOptimizers(Weighted):
    def setup(self):
        self.second = self.state.track(
            "second", torch.optim.SGD(self.state.model.parameters(), 0.25)
        )

    def update(self, batches):
        for batch in batches:
            self.backward(self.loss(batch))
        self.optimizer_step(self.state.optimizer)
        self.optimizer_step(self.second)


def test_two_optimizers_that_share_a_parameter_get_the_same_gradient():
    assert_plain(train(TwoOptimizers, "train.accumulate=2"), rate=0.75)


def test_fp16_with_many_tokens_skips_no_step_and_unscales_once(monkeypatch):
    # The CPU refuses fp16, but torch's scaler runs there too.
    monkeypatch.setitem(PRECISIONS, "cpu", ["fp16"])

    class ManyTokens(UsesTheHook):
        tokens = 1000

    runs = [
        train(job, "train.precision=fp16", "train.accumulate=2")
        for job in (ManyTokens, TwoOptimizers, InHalves)
    ]
    for run, rate in zip(runs, (0.5, 0.75, 0.5), strict=True):
        assert tpuloop.load(run)["scaler"]["scale"] == 2**16
        assert_same(weights(run), plain(rate=rate)[0], rtol=0, atol=2e-3)
    assert norms(runs[0]) == pytest.approx(plain()[2], abs=2e-3)
    assert norms(runs[2]) == pytest.approx(plain()[2], abs=2e-3)


class ByHand(Job):
    def update(self, batches):
        self.loss(batches[0]).backward()
        self.state.optimizer.step()


def test_calls_that_go_around_the_engine_warn_only_where_they_lose_something(capsys):
    class TooEarly(OwnUpdate):
        def after_backward(self):
            self.state.model[0].weight.square().sum().backward()

    class TwoCalls(Ignores):
        def update(self, batches):
            for batch in batches:
                self.backward(self.loss(batch))
                self.backward(self.state.model[0].weight.square().sum())
            self.optimizer_step(self.state.optimizer)

    assert_same(weights(train(ByHand)), plain(LABELS)[0])
    assert_same(weights(train(ByHand, "train.clip_norm=0.1")), plain(LABELS, clip=0.1)[0])
    assert "warning" not in capsys.readouterr().err
    for job, setting, words in [
        (ByHand, "train.skip=nonfinite", "calls optimizer.step() itself"),
        (TooEarly, "train.accumulate=2", "Give every loss to self.backward()"),
        (TwoCalls, "train.accumulate=2", "once for each micro-batch"),
    ]:
        train(job, setting)
        assert capsys.readouterr().err.count(words) == 1


class SkipsEmpty(UsesTheHook):
    """In the second step, one rank never calls backward."""

    def backward(self, loss):
        if loss["weight"]:
            super().backward(loss)


class LayerByRank(Job):
    def loss(self, batch):
        return F.cross_entropy(self.state.model(batch[0], self.rank), batch[1])


def layer_by_half(model, inputs):
    return torch.cat([model(half, layer) for layer, half in enumerate(inputs.chunk(2))])


def test_two_ranks_give_one_large_batch_sharded_or_not():
    shard = "parallel.shard=true"

    def work():
        for job in (Ignores, UsesTheHook, LayerByRank, InHalves, Clips):
            train(job)
            train(job, shard)
        train(SkipsEmpty, "train.steps=2")
        for job in (Looks, ByHand, StartsAgain, Penalty):
            train(job)
        train(InHalvesUnseen)

    codes, said = on_two_ranks(work)
    assert codes == [0, 0], said
    for ending in ("", f"_{shard}"):
        assert_plain(f"Ignores{ending}")
        assert_plain(f"UsesTheHook{ending}")
        assert norms(f"UsesTheHook{ending}") == pytest.approx(plain()[2], abs=1e-6)
        assert_plain(f"InHalves{ending}")
        assert norms(f"InHalves{ending}") == pytest.approx(plain()[2], abs=1e-6)
        assert_same(weights(f"Clips{ending}"), plain(clip=0.1)[0], **CLOSE)
        assert_plain(f"LayerByRank{ending}", labels=LABELS, logits_of=layer_by_half)
    assert_same(weights("SkipsEmpty_train.steps=2"), plain()[0], **CLOSE)
    assert_plain("Looks")
    assert norms("Looks") == pytest.approx(plain()[2], abs=1e-6)
    assert_same(weights("InHalves"), weights("InHalvesUnseen"))
    assert_same(weights("ByHand"), plain(LABELS)[0], **CLOSE)
    assert_same(weights("StartsAgain"), plain()[0], **CLOSE)
    assert_same(weights("Penalty"), plain(penalty=0.1)[0], **CLOSE)
    assert "warning" not in said


class BlockByRank(LayerByRank):
    def build_model(self):
        return Layers(nn.Sequential)


class StepsOnOneRank(OwnUpdate):
    def optimizer_step(self, optimizer):
        if self.rank == 0:
            super().optimizer_step(optimizer)


@pytest.mark.parametrize(
    ("job", "shard", "words"),
    [
        (BlockByRank, True, "gathers the weights of 1 while another gathers the weights of 0"),
        (SkipsEmpty, True, "call backward() equally often"),
        (StepsOnOneRank, False, "the same calls to optimizer_step()"),
    ],
)
def test_ranks_that_cannot_be_matched_are_refused(job, shard, words):
    codes, said = on_two_ranks(functools.partial(train, job, f"parallel.shard={shard}"))
    assert codes == [1, 1] and words in said, said


@pytest.mark.xla
def test_xla_replicas_that_use_different_layers_reduce_the_same_gradients():
    def work():
        import torch_xla.core.xla_model as xm

        from tpuloop.backends.xla import runtime

        def all_reduce(_kind, tensors, scale=1.0):
            """XLA's CPU device has no collectives between processes, so gloo stands in."""
            for tensor in tensors if isinstance(tensors, list) else [tensors]:
                total = tensor.cpu()
                torch.distributed.all_reduce(total)
                tensor.copy_(total * scale)
            return tensors

        xm.all_reduce, runtime.ReplicasOverHost = all_reduce, runtime.ReplicasInGraph
        train(LayerByRank, "device=xla")

    codes, said = on_two_ranks(work)
    assert codes == [0, 0], said
    assert_plain("LayerByRank_device=xla", labels=LABELS, logits_of=layer_by_half)


class Logs(Weighted):
    def loss(self, batch):
        result = super().loss(batch)
        self.log(inside=result["loss"])
        return result

    def after_step(self):
        self.log(later=1.0)
        self.log(later=2.0)


class LogsAfterwards(Logs):
    def update(self, batches):
        for batch in batches:
            self.backward(result := self.loss(batch))
            self.log(afterwards=result["loss"])
        self.optimizer_step(self.state.optimizer)


class LogsFirst(Logs):
    update = AllLossesFirst.update


def test_a_logged_value_is_the_mean_that_the_loss_is(device):
    def run(device):
        split = f"device={device}", "train.accumulate=2", "train.steps=2"
        return train(LogsAfterwards, *split), train(
            Logs, *split, f"train.compile={device != 'cpu'}"
        )

    afterwards, default = on(device, run)
    first = train(LogsFirst, "train.accumulate=2", "train.steps=2")
    for run_dir, name in [
        (afterwards, "afterwards"),
        (afterwards, "inside"),
        (default, "inside"),
        (first, "inside"),
    ]:
        logged = [row[f"train/{name}"] for row in rows(run_dir)]
        assert logged == pytest.approx(plain()[1][:2], abs=1e-6)
        assert {row["train/later"] for row in rows(run_dir)} == {2.0}


@pytest.mark.parametrize(("steps", "stops_at"), [(3, 3), (500, 50)])
def test_a_run_with_no_label_to_score_is_an_error(steps, stops_at):
    class Nothing(Job):
        labels = torch.full_like(LABELS, -100)

    with pytest.raises(tpuloop.Error, match=f"up to step {stops_at}, every label is -100"):
        train(Nothing, f"train.steps={steps}", "log.every_steps=7")


class Names(Job):
    def loss(self, batch):
        self.log(loss=123.0, lr=7.0, both=1.0)
        return {"loss": super().loss(batch) * self.config.params.get("times", 1), "both": 2.0}


def test_a_logged_name_replaces_no_other_silently_and_never_the_loss(capsys):
    run = train(Names)
    assert_plain(run, labels=LABELS)
    assert {(row["train/lr"], row["train/both"]) for row in rows(run)} == {(7.0, 1.0)}
    said = capsys.readouterr().err
    assert [said.count(f"named train/{name},") for name in ("loss", "lr", "both")] == [1, 1, 1]
    with pytest.raises(tpuloop.Error, match="diverged"):
        train(Names, "params.times=.nan")
