"""Samples and tokens a second, the count of FLOPs, and Weights & Biases."""

import json
import os
import re
import time
from pathlib import Path

import jobs
import pytest
import torch
from harness import (
    HF,
    ON_XLA,
    Child,
    assert_same_run,
    cli,
    config,
    fit,
    isolated,
    job,
    on,
    rows,
    wandb_records,
)
from torch import nn

import tpuloop
from tpuloop.backends.flops import count_flops
from tpuloop.report import speed


def speeds(run="run"):
    return [json.loads(line) for line in Path(run, "speed.jsonl").read_text().splitlines()]


@pytest.mark.core
def test_speed_has_a_file_of_its_own_that_reads_as_one_run():
    name = job(checkpoint__every_steps=4, **jobs.TOKENS)
    assert cli("train", name, env={"FAULT": "kill step 7"}).code < 0
    with open("run/speed.jsonl", "a") as file:
        file.write('{"step": 7, "spe')
    cli("train", name).ok()
    assert [row["step"] for row in speeds()] == list(range(1, 13))
    for row in speeds():
        assert row["speed/tokens_per_s"] == pytest.approx(5 * row["speed/samples_per_s"])
        assert "speed/mfu" not in row
    assert "speed" not in Path("run/metrics.jsonl").read_text()


def test_a_slow_run_shows_a_fraction_and_evals_do_not_count(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(speed, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    class Slow(jobs.Job):
        def after_step(self):
            clock[0] += 8 / 0.3

        def summarize(self, values):
            clock[0] += 1000
            return super().summarize(values)

    Slow(config(log__every_steps=4, eval__every_steps=3)).fit()
    assert re.findall(r"(\S+) samples/s", capsys.readouterr().out) == ["0.3"] * 3


@pytest.mark.core
@pytest.mark.parametrize("device", ["cpu", ON_XLA])
def test_mfu_is_the_models_flops_over_the_peak_and_counting_changes_no_bit(device):
    def train(device):
        changes = {"device": device, "model__norm": True, "train__accumulate": 2}
        fit("run_dir=plain", "train.compile=auto", **changes)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(speed, "peak_flops", lambda _: 1e9)
            fit("train.compile=auto", **changes)

    on(device, train)
    assert_same_run("plain", "run")
    each_sample = 2 * 6 * 9 * 2 + 2 * 9 * 3 * 3  # the inputs need no gradient
    for row in speeds():
        assert row["speed/mfu"] == pytest.approx(row["speed/samples_per_s"] * each_sample / 1e9)


def test_a_sharded_model_is_counted_whole():
    script = "from tpuloop.report import speed; speed.peak_flops = lambda _: 1e9\nimport jobs\n"
    Path("known.py").write_text(f"{script}class Job(jobs.Job): pass")
    cli("train", job(engine="known.Job", parallel={"processes": 2, "shard": True})).ok()
    row = speeds()[-1]
    assert row["speed/mfu"] == pytest.approx(row["speed/samples_per_s"] * 378 / 2e9)


def test_a_model_that_cannot_be_counted_trains_and_says_so(monkeypatch, capsys):
    class Choosy(jobs.Net):
        def forward(self, x):
            return super().forward(x[x[:, 0] >= 0])

    monkeypatch.setattr(speed, "peak_flops", lambda _: 1e9)
    fit(model={"_target_": Choosy})
    assert capsys.readouterr().out.count("MFU is left out") == 1 and len(speeds()) == 12


@pytest.mark.core
def test_recomputed_blocks_count_once():
    class Model(nn.Linear):
        def forward(self, x):
            return self.how(super().forward, x)

    model, x = Model(4, 5), torch.ones(3, 4, requires_grad=True)
    reentrant = lambda f, x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=True)  # noqa: E731
    for model.how in (lambda f, x: f(x), tpuloop.recompute, reentrant):
        assert count_flops(model, (x, "a label")) == 6 * 3 * 4 * 5


def test_a_llamas_flops_are_those_of_the_usual_formula():
    def count():
        import hf_jobs

        from tpuloop.hf import training as hf

        sizes = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2}
        model = hf_jobs.model("llama", **sizes, tie_word_embeddings=False)
        ids = torch.ones(2, 600, dtype=torch.long)
        batch = {"input_ids": ids, "labels": ids, "attention_mask": ids}
        plain = count_flops(model, batch)
        hf.recompute_layers(model, "xla")
        matrices = [
            p for name, p in model.named_parameters() if p.dim() == 2 and "embed" not in name
        ]
        experts = [
            count_flops(hf_jobs.model("mixtral", num_local_experts=n), batch) for n in (2, 8)
        ]
        return plain, count_flops(model, batch), sum(p.numel() for p in matrices), experts

    plain, recomputed, weights, experts = isolated(count, env=HF)
    formula = 1200 * (6 * weights + 12 * 2 * 8 * 8 * 600)  # layers, heads, head size, length
    assert plain == recomputed == pytest.approx(formula, rel=1e-4)
    assert experts[0] < experts[1] < 1.02 * experts[0]  # only the router grows


@pytest.mark.parametrize(
    ("chip", "peak"),
    [
        ("TorchTPU (TPU v5e)", 197e12),
        ("TPU v6e", 918e12),
        ("CUDA (NVIDIA H100 PCIe)", 756e12),
        ("CUDA (NVIDIA A100-SXM4-80GB)", 312e12),
        ("CUDA (NVIDIA L40S)", None),
        ("XLA (CPU)", None),
    ],
)
def test_chips_are_known_by_name(chip, peak):
    assert speed.peak_flops(chip) == peak


class Noisy(jobs.Job):
    """Its rows are long, so that W&B has written some, and not all, when the kill comes."""

    def summarize(self, values):
        return {**super().summarize(values), "sample": "text " * 4000}

    def after_step(self):
        if os.environ.get("DIE_AT") == str(self.state.step):
            Path("waiting").touch()
            time.sleep(200)


def test_wandb_goes_on_in_one_run_whose_newest_folder_has_every_point_once():
    pytest.importorskip("wandb")

    def points(file):
        for record in (each for each in wandb_records(file) if each.HasField("history")):
            row = {
                "/".join(i.nested_key) or i.key: json.loads(i.value_json)
                for i in record.history.item
            }
            yield {"_step": record.history.step.num} | row

    def sent():
        return [row for file in sorted(Path("run").rglob("*.wandb"))[-1:] for row in points(file)]

    changes = {"eval__every_steps": 2, "checkpoint__every_steps": 4, "log__to": ["wandb"]}
    work = Noisy(config(**changes)).fit
    child = Child(work, {"DIE_AT": 8})
    child.wait_for(lambda: Path("waiting").exists() and len(sent()) >= 3)
    child.kill()  # with W&B's own process, as when a machine goes
    assert 3 <= len(sent()) < 7
    assert "warning" not in Child(work).wait().ok().err

    assert len({file.name for file in Path("run").rglob("*.wandb")}) == 1
    assert [row["_step"] for row in sent()] == list(range(1, 13))
    for row in rows():
        expected = {name: value for name, value in row.items() if name != "step"}
        assert expected.items() <= sent()[row["step"] - 1].items()
    assert all("speed/samples_per_s" in row for row in sent())
