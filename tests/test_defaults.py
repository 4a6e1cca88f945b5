"""Default settings give what a plain PyTorch loop gives."""

import math
import types
from pathlib import Path

import jobs
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, checkpoints, cli, config, fit, isolated, job, rows
from test_gradients import on_two_ranks
from test_layouts import SEVERAL, train
from torch import nn

import tpuloop
from tpuloop.checkpoint import history, manifest

core = pytest.mark.core


class Backbone(jobs.Job):
    def build_model(self):
        backbone = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout())
        backbone.requires_grad_(self.config.params.get("by_optimizer", False))
        return nn.Sequential(backbone.eval(), nn.Dropout().eval(), nn.Linear(6, 3).eval())

    def build_optimizer(self, model):
        return super().build_optimizer(model[2] if "by_optimizer" in self.config.params else model)

    def after_step(self):
        if self.state.step == self.config.params.get("thaw"):
            self.state.model.requires_grad_(True)
            if self.config.params.get("fixed_norm"):
                self.state.model[0][1].eval()
        super().after_step()


def batches_seen(run="run"):
    return tpuloop.load(run)["model"]["0.1.num_batches_tracked"]


@core
@pytest.mark.parametrize("params", [{}, {"by_optimizer": True}])
def test_a_frozen_part_keeps_its_eval_mode_and_all_else_trains(params, capsys):
    model = Backbone(config(engine=None, params=params, eval__every_steps=2)).fit().model
    assert batches_seen() == 0 and [each.training for each in model] == [False, True, True]
    assert "Kept in eval mode, since frozen and built so: 0\n" in capsys.readouterr().out


@core
def test_a_part_that_starts_to_train_goes_into_train_mode_also_across_resumes(monkeypatch):
    values = config(engine=None, params={"thaw": 5})
    Backbone(values, "run_dir=straight").fit()
    for stop in (3, 5, 8, None):
        monkeypatch.setenv("FAULT", f"stop step {stop}")
        Backbone(values).fit()
    assert batches_seen() == 7 and rows() == rows("straight")
    assert_same(tpuloop.load("straight")["model"], tpuloop.load("run")["model"])


@core
def test_the_hook_that_thaws_a_part_may_keep_some_of_it_in_eval_mode():
    model = Backbone(config(engine=None, params={"thaw": 5, "fixed_norm": True})).fit().model
    assert batches_seen() == 0 and [each.training for each in model[0]] == [True, False, True]


@core
def test_a_run_that_began_under_the_earlier_rules_keeps_its_modes():
    Backbone(config(engine=None), "train.steps=2").fit()
    file = checkpoints()[-1] / "manifest.json"
    file.write_bytes(
        manifest.parse(file.read_bytes(), "").model_copy(update={"rules": 1}).to_bytes()
    )
    for steps in (5, 9):
        Backbone(config(engine=None), f"train.steps={steps}").fit()
    assert batches_seen() == 7


def test_the_frozen_base_inside_a_peft_model_trains_in_train_mode():
    from harness import HF

    def modes():
        import peft
        import transformers

        class Prompted(tpuloop.Engine):
            def build_model(self):
                sizes = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=1)
                prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
                return peft.get_peft_model(transformers.GPT2LMHeadModel(sizes).eval(), prompt)

            def loss(self, batch):
                return self.state.model(batch["ids"]).logits.mean()

        values = config(engine=None, data__train={"_target_": "jobs.Tokens"}, data__eval=None)
        return {each.training for each in Prompted(values, "train.steps=1").fit().model.modules()}

    assert isolated(modes, env=HF) == {True}


def contrast(rows):
    return F.cross_entropy(
        rows @ rows.T, torch.arange(len(rows), device=rows.device), reduction="none"
    )


class Contrastive(jobs.Job):
    def loss(self, batch):
        return contrast(self.all_gather(self.state.model(batch[0]))).mean()

    def metrics(self, batch):
        own = self.state.model(batch[0])
        labels = self.all_gather(batch[1])
        loss = contrast(self.all_gather(own)).mean()
        return {"loss": loss.expand(len(own)), "label": labels.float().mean().expand(len(own))}


LAYOUTS = [
    e for e in SEVERAL if e.values[0] in ("cpu-3", "fsdp-2", "xla-2", "spmd-4", "tpu-2-compiled")
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_contrastive_loss_through_all_gather_is_that_of_one_plain_batch(layout):
    changes = {"model__dropout": 0.0, "data__shuffle": False, "data__batch_size": 12}
    changes |= {"data__eval__length": 17, "data__train__noise": 0.0, "scheduler": None}
    changes |= {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.5}, "train": {"steps": 3}}
    model = jobs.Net(dropout=0.0)
    torch.save(model.state_dict(), "first.pt")
    train(layout, job(engine="test_defaults.Contrastive", init_from="first.pt", **changes)).ok()

    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for x, _ in torch.utils.data.DataLoader(jobs.Points(36, noise=0), 12):
        optimizer.zero_grad()
        contrast(model(x)).mean().backward()
        optimizer.step()
    assert_same(dict(tpuloop.load("run")["model"]), dict(model.state_dict()), rtol=0, atol=1e-5)
    scored = torch.utils.data.DataLoader(jobs.Points(17, noise=0), 12)
    loss = torch.cat([contrast(model(x)) for x, _ in scored]).mean().item()
    assert (rows()[-1]["eval/loss"], rows()[-1]["eval/label"]) == pytest.approx(
        (loss, 16 / 17), abs=1e-5
    )


class FailsOnOneRank(Contrastive):
    def metrics(self, batch):
        if self.rank == 1:
            raise ValueError("a bad metric")
        return super().metrics(batch)


@core
def test_a_rank_that_fails_before_all_gather_costs_no_step():
    codes, said = on_two_ranks(lambda: FailsOnOneRank(config(engine=None)).fit())
    assert codes == [1, 1] and "a bad metric" in said and tpuloop.load("run")["step"] == 12


class Successor(nn.Module):
    """It always guesses the next number."""

    def __init__(self, shift, smoothing):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(5 * torch.eye(16).roll(1, 1), freeze=False)
        self.shift, self.smoothing = shift, smoothing

    def forward(self, ids, labels):
        logits = self.table(ids)
        scored = logits[:, : ids.shape[1] - self.shift].transpose(1, 2)
        loss = F.cross_entropy(scored, labels[:, self.shift :], label_smoothing=self.smoothing)
        return types.SimpleNamespace(logits=logits, loss=loss)


@core
@pytest.mark.parametrize(
    ("shift", "smoothing", "accuracy"), [(1, 0, 1), (0, 0, 1), (0, 0.2, 1), (1, 0.2, None)]
)
def test_the_default_accuracy_follows_the_models_own_loss_or_is_left_out(
    shift, smoothing, accuracy
):
    ids = [torch.arange(n, n + 6) % 16 for n in range(11)]
    data = {"_target_": lambda: [{"ids": each, "labels": (each + 1 - shift) % 16} for each in ids]}
    model = {"_target_": Successor, "shift": shift, "smoothing": smoothing}
    metrics = fit("train.steps=1", model=model, data__train=data, data__eval=data).metrics
    assert metrics.get("eval/accuracy") == accuracy and metrics["eval/loss"] > 0


def drop_one(samples):
    return torch.utils.data.default_collate(samples[1:])


@core
def test_a_collate_that_drops_samples_is_named_in_the_eval():
    with pytest.raises(tpuloop.Error, match="the collate function made 7 rows of 8 samples"):
        fit("data.collate=test_defaults.drop_one")


@pytest.mark.xla
def test_reading_rows_in_metrics_under_spmd_compiles_nothing_new():
    def work():
        import torch_xla.debug.metrics as counters

        engine, compiles = tpuloop.Engine(config(device="xla"), "train.steps=1"), []

        def read(batch):
            best = engine.state.model(batch[0]).argmax(1)
            ways = (
                best.tolist(),
                best.cpu().tolist(),
                best.to("cpu").tolist(),
                [int(n) for n in best],
            )
            compiles.append(counters.metric_data("CompileTime")[0])
            return {"best": best, "read": list(zip(*ways, strict=True))}

        engine.fit()
        return engine.predict(jobs.Points(48), read), compiles

    values, compiles = isolated(work, env={"CPU_NUM_DEVICES": 4})
    assert values["read"] == [(each,) * 4 for each in values["best"].tolist()]
    assert len(compiles) == 6 and compiles[1] == compiles[-1]


class Bare(jobs.Job):
    """Its layers give views, which the next one changes in place."""

    def build_model(self):
        wide = [part for _ in range(3) for part in (nn.Linear(256, 256), nn.ReLU(inplace=True))]
        return nn.Sequential(nn.Linear(6, 256), *wide, nn.Linear(256, 3))

    def loss(self, batch):
        model, whole = self.state.model, []

        def count(*_):
            whole.append(sum(p.numel() for p in model.parameters() if not jobs.is_sharded(p)))

        with model[3].register_forward_hook(count, prepend=True):
            loss = F.cross_entropy(model(batch[0][:, None])[:, 0], batch[1])
        self.log(whole=whole[0])
        return loss


@core
def test_large_bare_layers_are_gathered_one_at_a_time():
    sgd = {"_target_": "torch.optim.SGD", "lr": 0.1}
    name = job(engine="test_defaults.Bare", data__eval=None, train__steps=3, optimizer=sgd)
    train("cpu", name, "run_dir=plain").ok()
    assert "warn" not in train("fsdp-2", name).ok().err.lower()
    assert {row["train/whole"] for row in rows()} == {7 * 256 + 257 * 256 + 257 * 3}
    assert_same(tpuloop.load("run")["model"], tpuloop.load("plain")["model"], rtol=0, atol=1e-6)


@core
def test_lengths_below_1_are_shares_of_the_run():
    settings = "train.steps=100", "data.eval=null", "scheduler.decay=linear"
    fit(*settings, "scheduler.warmup_steps=0.07", "scheduler.decay_steps=0.2")
    expected = [min((n + 1) / 7, 1, (100 - n) / 20) * 0.02 for n in range(100)]
    assert [row["train/lr"] for row in rows()] == pytest.approx(expected)


@core
def test_a_template_in_params_stays_text_also_where_it_is_shared():
    text = "Answer ${question}."
    engine = tpuloop.Engine(config(params={"prompts": [text]}, data__train__trace=text))
    assert engine.config.params["prompts"] == [text] and engine.config.data.train["trace"] == text


class Confusion(jobs.Job):
    def summarize(self, values):
        table = {"table": torch.tensor([[1, 2], [3, 4]]), "recall": [0.1, math.nan]}
        return super().summarize(values) | table


def test_a_small_tensor_is_logged_as_a_list_and_comes_back():
    name = job(engine="test_defaults.Confusion", log__to=["tensorboard"])
    assert "table [[1, 2], [3, 4]]" in cli("train", name).ok().out
    assert (rows()[-1]["eval/table"], rows()[-1]["eval/recall"]) == ([[1, 2], [3, 4]], [0.1, None])
    assert tpuloop.Engine(name).fit().metrics["eval/table"] == [[1, 2], [3, 4]]
    cli("plot", "run").ok()
    assert (
        "is a list, not a number"
        in cli("train", name, "run_dir=b", "eval={best: eval/table, mode: max}").err
    )


@core
def test_predict_can_use_the_best_checkpoint():
    engine = tpuloop.Engine(config(eval={"every_steps": 2, "best": "eval/loss", "mode": "max"}))
    state = engine.fit()
    data, best = jobs.Points(11, noise=0), jobs.Net().eval()
    best.load_state_dict(tpuloop.load("run", "best")["model"])
    got = engine.predict(data, lambda batch: state.model(batch[0]), step="best")["output"]
    assert (engine.state.step, state.step) == (2, 12)
    assert_same(got, best(torch.stack([data[n][0] for n in range(11)])).detach(), rtol=0, atol=1e-6)


@core
def test_an_engine_that_is_training_loads_no_checkpoint():
    engine, seen = tpuloop.Engine(config(checkpoint__every_steps=2)), []
    for state in engine.steps():
        seen.append(state.step)
        with pytest.raises(tpuloop.Error, match="this engine is training"):
            engine.predict(jobs.Points(3), step="latest")
    assert seen == list(range(1, 13))


@pytest.mark.parametrize("harm", ["delete", "change"])
@pytest.mark.parametrize("which", [[0], [2], [4], [1, 3]], ids=str)
def test_a_harmed_segment_of_the_history_is_found_and_loses_only_its_rows(
    harm, which, monkeypatch, capsys
):
    from tpuloop.cli import main

    monkeypatch.setattr(history, "SEGMENT_BYTES", 1)
    settings = "checkpoint.every_steps=2", "data.eval=null"
    fit(*settings, "train.steps=10")
    assert main(["inspect", "run"]) == 0
    segments = sorted(Path("run/_tpuloop/history").iterdir(), key=lambda f: f.read_bytes()[9])
    for file in (segments[number] for number in which):
        changed = file.read_bytes().replace(b"train/loss", b"train/boss")
        file.unlink() if harm == "delete" else file.write_bytes(changed)
    assert main(["inspect", "run"]) == 1 and "history of the metrics" in capsys.readouterr().out
    Path("run/metrics.jsonl").unlink()
    fit(*settings)
    assert [row["step"] for row in rows()] == [n for n in range(1, 13) if (n - 1) // 2 not in which]
    assert main(["inspect", "run"]) == 0
