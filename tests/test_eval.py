import math

import jobs
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, config, fit, on, rows, saved_steps
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import default_collate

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
        assert len(batch[0]) == 4  # the last batch too
        probability = self.state.model(batch[0]).softmax(1)
        return {**super().metrics(batch), "p": probability, "y": batch[1], "tag": ["x"] * 4}

    def summarize(self, values):
        assert values["tag"] == ["x"] * 11
        auc = roc_auc_score(values["y"] == 0, values["p"][:, 0])
        return {**super().summarize(values), "auc": auc}


def test_each_example_counts_once_in_batches_of_one_shape(device):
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
