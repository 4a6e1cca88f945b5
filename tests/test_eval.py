import math

import jobs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, config, fit, isolated, job, on, on_ranks, rows, saved_steps
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, default_collate

import tpuloop
from tpuloop.errors import Error

pytestmark = pytest.mark.core


def trained(model):
    model.load_state_dict(tpuloop.load("run")["model"])
    return model.eval()


def whole(dataset):
    return default_collate([dataset[index] for index in range(len(dataset))])


class Scores(tpuloop.Engine):
    def metrics(self, batch):
        probability = self.state.model(batch[0]).softmax(1)
        return {
            **super().metrics(batch),
            "p": probability,
            "y": batch[1],
            "tag": ["x"] * len(batch[0]),
        }

    def summarize(self, values):
        assert values["tag"] == ["x"] * 11
        auc = roc_auc_score(values["y"] == 0, values["p"][:, 0])
        return {**super().summarize(values), "auc": auc}


def test_each_example_counts_once(device):
    def run(device):
        engine = Scores(config(device=device, engine=None, eval__batch_size=4, train__steps=3))
        return engine.fit().metrics, engine.predict(jobs.Points(7, noise=0.0))["p"]

    metrics, predicted = on(device, run)
    inputs, labels = whole(jobs.Points(11, noise=0.0))
    logits = trained(jobs.Net())(inputs).detach()
    assert metrics["eval/examples"] == 11
    assert metrics["eval/loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-6)
    assert metrics["eval/accuracy"] == (logits.argmax(1) == labels).sum().item() / 11
    assert metrics["eval/auc"] == roc_auc_score(labels == 0, logits.softmax(1)[:, 0])
    assert_same(predicted, logits.softmax(1)[:7], rtol=0, atol=1e-6)


class Perplexity(tpuloop.Engine):
    def summarize(self, values):
        return {"perplexity": math.exp(super().summarize(values)["loss"])}


def test_a_models_own_mean_loss_is_weighted_by_tokens_and_unmoved_by_padding(device):
    def run(device):
        values = config(device=device, engine=None, train__steps=2, **jobs.TOKENS)
        sizes = [f"eval.batch_size={size}" for size in (1, 8)]
        return [
            Perplexity(values, size, f"run_dir=run{n or ''}").fit().metrics
            for n, size in enumerate(sizes)
        ]

    results = on(device, run)
    expected = trained(jobs.TiedModel())(**whole(jobs.Tokens(11)))["loss"].exp().item()
    assert [each["eval/perplexity"] for each in results] == pytest.approx([expected] * 2, rel=1e-5)


class Regression(nn.Linear):
    def forward(self, x, labels):
        return {"loss": F.mse_loss(super().forward(x).squeeze(1), labels)}


def lines(length):
    return [
        {"x": torch.tensor([i / 4, 1.0]), "labels": torch.tensor(i * 1.0)} for i in range(length)
    ]


def test_padding_is_taken_out_of_a_loss_that_has_no_labels_to_mask():
    data = {"_target_": lines, "length": 11}
    state = fit(model={"_target_": Regression, "_args_": [2, 1]}, data__train=data, data__eval=data)
    expected = trained(Regression(2, 1))(**whole(lines(11)))["loss"].item()
    assert state.metrics["eval/loss"] == pytest.approx(expected, rel=1e-5)


class OwnLoss(nn.Module):
    """Losses that padding rows would move, whatever their labels."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.layers = kind, nn.Sequential(nn.Sequential(nn.Linear(6, 3)))

    def forward(self, x, labels, names):
        assert len(names) == len(x)
        out = self.layers(x)
        if self.kind == "binary":
            return {"loss": F.binary_cross_entropy_with_logits(out[:, 0], (labels != 0).float())}
        if self.kind == "sum":
            return {"loss": (out[:, 0] - labels).square().sum()}
        if self.kind == "fixed":
            return {"loss": F.cross_entropy(out.view(4, 3), labels)}
        return {"loss": F.cross_entropy(out @ out.T, torch.arange(len(x), device=x.device))}


def named_points(length):
    points = jobs.Points(length, noise=0.0)
    return [{"x": points[n][0], "labels": points[n][1], "names": str(n)} for n in range(length)]


def own_loss_job(kind, examples):
    return {
        "run_dir": kind,
        "engine": None,
        "model": {"_target_": "test_eval.OwnLoss", "kind": kind},
        "data__train": {"_target_": "test_eval.named_points", "length": 8},
        "data__eval": {"_target_": "test_eval.named_points", "length": examples},
        "data__batch_size": 4,
        "train__steps": 1,
    }


def assert_plain_loss(kind, examples, batch_size):
    model = OwnLoss(kind)
    model.load_state_dict(tpuloop.load(kind)["model"])
    batches = DataLoader(named_points(examples), batch_size)
    total = sum(model(**batch)["loss"].item() * len(batch["x"]) for batch in batches)
    assert rows(kind, "eval/loss")[0]["eval/loss"] == pytest.approx(total / examples, rel=1e-5)


@pytest.mark.parametrize("kind", ["binary", "sum", "contrastive"])
def test_a_models_own_loss_sees_no_padding(kind, capsys):
    fit(**own_loss_job(kind, 10))
    assert_plain_loss(kind, 10, batch_size=4)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.xla
def test_a_models_own_loss_sees_no_padding_under_spmd():
    changes = own_loss_job("contrastive", 7)
    isolated(lambda: fit("device=xla", **changes).step, env={"CPU_NUM_DEVICES": 2})
    assert_plain_loss("contrastive", 7, batch_size=4)


@pytest.mark.parametrize("examples", [10, 13])
def test_sharded_ranks_with_few_real_rows_or_none_score_only_those(examples):
    name = job(**own_loss_job("contrastive", examples), eval__batch_size=6)
    on_ranks(2, "train", name, "parallel.shard=true").ok()
    assert_plain_loss("contrastive", examples, batch_size=3)


def evaluated(metrics, run_dir="run"):
    """`metrics` gets the numbers of a batch's examples: 0 to 10, four at a time."""

    class Given(tpuloop.Engine):
        def metrics(self, batch):
            return metrics((batch[0][:, 0] * 1024).round())

    values = config(engine=None, run_dir=run_dir, train__steps=1, eval__batch_size=4)
    return {name[5:]: value for name, value in Given(values).fit().metrics.items()}


def test_numbers_in_any_form_reach_the_means(capsys):
    def metrics(n):
        return {
            "list": n.tolist(),
            "tensors": list(n),
            "numpy": [np.float32(each) for each in n],
            "widths": n[:, None].expand(len(n), int(n[0]) + 1),
            "ragged": [[each] * (int(each) + 1) for each in n.tolist()],
            "some": [each if each % 2 else None for each in n.tolist()],
            "text": np.array(["a"] * len(n)),
        }

    expected = dict.fromkeys(["list", "tensors", "numpy", "widths", "ragged", "some"], 5.0)
    assert evaluated(metrics) == {**expected, "examples": 11}
    assert "warning" not in capsys.readouterr().err


def test_a_weight_may_be_a_column_a_list_or_one_for_each_token():
    def by_token(n):
        places = torch.arange(int(n.max()) + 1.0).expand(len(n), -1)
        return {"row": n, "token": places, "weight": places < n[:, None]}

    by_row = sum(n * n for n in range(11)) / 55
    assert evaluated(lambda n: {"row": n, "weight": n[:, None]}, "a")["row"] == pytest.approx(
        by_row
    )
    assert evaluated(lambda n: {"row": n, "weight": n.tolist()}, "b")["row"] == pytest.approx(
        by_row
    )
    tokens = [place for n in range(11) for place in range(n)]
    expected = {"row": by_row, "token": sum(tokens) / len(tokens), "examples": 11}
    assert evaluated(by_token, "c") == pytest.approx(expected)


def test_metrics_that_would_be_misread_are_named(capsys):
    with pytest.raises(Error, match="'by_class' needs a value or a row for each of the batch's 3"):
        evaluated(lambda n: {"by_class": (n.long() % 4).bincount(minlength=4)}, "a")
    found = evaluated(lambda n: {"examples": n})
    assert (
        found["examples"] == 11 and "replaces your metric of that name" in capsys.readouterr().err
    )


def test_summarize_runs_in_eval_mode():
    class Mode(jobs.Job):
        def summarize(self, values):
            return {"training": self.state.model.training}

    state = Mode(config(train__steps=1)).fit()
    assert state.metrics["eval/training"] == 0 and state.model.training


class Breaks(jobs.Job):
    """The last rank breaks the eval, in the way that params.how names."""

    def breaks(self, how):
        return self.config.params["how"] == how and self.rank == self.world_size - 1

    def build_dataset(self, split):
        is_bad = split == "eval" and self.breaks("data")
        return jobs.Points(11, bad=10) if is_bad else super().build_dataset(split)

    def metrics(self, batch):
        if self.breaks("metrics"):
            raise ZeroDivisionError("the hook broke")
        return super().metrics(batch)

    def summarize(self, values):
        return (
            None
            if self.breaks("none")
            else {"all": torch.ones(10_001) if self.breaks("row") else 0}
        )


BREAKS = {
    "metrics": (ZeroDivisionError, "the hook broke"),
    "data": (Error, "this sample is unreadable"),
    "none": (Error, "summarize.. should return"),
    "row": (Error, "10,000 numbers for each name, but 'all' is"),
}


@pytest.mark.parametrize("how", BREAKS)
def test_an_error_in_an_eval_saves_first(how):
    kind, words = BREAKS[how]
    with pytest.raises(kind, match=words):
        Breaks(config(engine=None, train__steps=2, params={"how": how})).fit()
    assert saved_steps() == [2]


@pytest.mark.parametrize(("how", "shard"), [("metrics", True), ("data", False)])
def test_an_error_in_one_ranks_eval_saves_on_all(how, shard):
    name = job(engine="test_eval.Breaks", train__steps=2, params={"how": how})
    result = on_ranks(2, "train", name, f"parallel.shard={shard}")
    assert result.code == 1 and saved_steps() == [2]
    assert BREAKS[how][1] in result.err and "one rank gathers" not in result.err


def test_predict_raises_the_error_itself():
    fit(train__steps=1)
    with pytest.raises(ZeroDivisionError):
        tpuloop.Engine(config()).predict(jobs.Points(3), lambda batch: 1 / 0)


def test_an_eval_gives_each_submodule_its_own_mode_back():
    class FrozenNorm(jobs.Job):
        def setup(self):
            self.state.model.blocks[0][1].eval()

    model = FrozenNorm(config(model__norm=True, eval__every_steps=2)).fit().model
    assert model.training and model.blocks[1].training and not model.blocks[0][1].training
    assert model.blocks[0][1].num_batches_tracked == 0


def test_a_custom_loss_is_not_silently_swapped_in_the_eval(capsys):
    class Doubled(tpuloop.Engine):
        def loss(self, batch):
            return 2 * super().loss(batch)

    metrics = Doubled(config(engine=None)).fit().metrics
    assert "eval/loss" not in metrics and "eval/default_loss" in metrics
    assert "its own loss() but the default metrics()" in capsys.readouterr().err


def test_a_metric_that_is_already_a_mean_is_refused():
    class Mean(jobs.Job):
        def metrics(self, batch):
            return {"loss": self.loss(batch)}

    with pytest.raises(Error, match="'loss' needs a value or a row for each"):
        Mean(config()).fit()


def test_predict_before_fit_uses_the_last_checkpoint():
    fit()
    engine = tpuloop.Engine(config())
    values = engine.predict(jobs.Points(3, noise=0.0), lambda batch: engine.state.model(batch[0]))
    expected = trained(jobs.Net())(whole(jobs.Points(3, noise=0.0))[0])
    assert_same(values["output"], expected.detach(), rtol=0, atol=1e-6)


class Scripted(jobs.Job):
    def summarize(self, values):
        return {"loss": self.config.params["losses"].get(self.state.step, 9.0)}


def scripted(*overrides, **losses):
    params = {"losses": {int(step[1:]): loss for step, loss in losses.items()}}
    values = config(eval={"every_steps": 2, "best": "eval/loss"}, params=params)
    return Scripted(values, *overrides).fit()


def test_the_best_checkpoint_outlives_the_others():
    scripted("checkpoint.keep_last=1", "checkpoint.every_steps=1", s2=math.nan, s4=2, s6=1, s8=1)
    assert saved_steps() == [6, 12] and tpuloop.load("run", "best")["step"] == 6
    assert rows(having="eval/loss")[0]["eval/loss"] is None


def test_patience_and_its_verdict_survive_restarts(monkeypatch):
    monkeypatch.setenv("FAULT", "stop step 7")
    assert scripted("eval.patience=2", s2=3, s4=1).step == 7
    assert scripted("eval.patience=2", s2=3, s4=1).step == 8
    assert scripted("eval.patience=2", "train.steps=99", s2=3, s4=1).step == 8
    assert scripted("eval.patience=3", s2=3, s4=1).step == 10


def test_a_closing_eval_can_be_best_without_moving_patience():
    scripted("eval.patience=2", "train.steps=5", s2=3, s5=1, s6=2)
    assert scripted("eval.patience=2", s2=3, s5=1, s6=2).step == 10
    assert tpuloop.load("run", "best")["step"] == 5


def test_an_unknown_best_metric_is_named():
    with pytest.raises(tpuloop.ConfigError, match="Did you mean eval/accuracy"):
        fit(eval={"best": "eval/acuracy", "mode": "max"})
