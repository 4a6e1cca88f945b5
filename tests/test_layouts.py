"""Many processes and many devices: the same training, and checkpoints that move between them."""

import json
import signal
from pathlib import Path

import jobs
import pytest
import torch
import torch.nn.functional as F
from harness import (
    assert_same,
    assert_same_run,
    checkpoints,
    config,
    fit,
    isolated,
    job,
    losses,
    on_ranks,
    rows,
    tpu_host,
)
from safetensors import safe_open
from torch import nn

import tpuloop
from tpuloop.checkpoint.storage import Disk

SHARD = "parallel.shard=true"
LAYOUTS = {  # settings, processes, XLA devices
    "cpu": ([], 1, 1),
    "cpu-3": ([], 3, 1),
    "fsdp-2": ([SHARD], 2, 1),
    "xla": (["device=xla"], 1, 1),
    "xla-2": (["device=xla"], 2, 1),
    "spmd-4": (["device=xla"], 1, 4),
    "spmd-8-sharded": (["device=xla", SHARD], 1, 8),
}
SEVERAL = [
    pytest.param(name, marks=pytest.mark.xla if "device=xla" in settings else pytest.mark.core)
    for name, (settings, *_) in LAYOUTS.items()
    if name not in ("cpu", "xla")
]
ON_TORCHTPU = {
    "tpu-2": (["device=tpu"], 2, 1),
    "tpu-2-sharded": (["device=tpu", SHARD], 2, 1),
    "tpu-2-compiled": (["device=tpu", "train.compile=auto"], 2, 1),
    "tpu-2-sharded-compiled": (["device=tpu", SHARD, "train.compile=auto"], 2, 1),
}
SEVERAL += [pytest.param(name, marks=pytest.mark.torchtpu) for name in ON_TORCHTPU]


def train(layout, name, *overrides, fault="none"):
    settings, processes, devices = (LAYOUTS | ON_TORCHTPU)[layout]
    env = {"CPU_NUM_DEVICES": devices, "FAULT": fault}
    env |= tpu_host(processes) if layout in ON_TORCHTPU else {}
    return on_ranks(processes, "train", name, *settings, *overrides, env=env)


class Averaged(jobs.Job):
    def setup(self):
        self.ema = self.state.track("ema", self.place(self.build_model()))
        self.lazy = self.state.track("lazy", jobs.Box())

    @torch.no_grad()
    def after_step(self):
        for mean, weight in zip(self.ema.parameters(), self.state.model.parameters(), strict=True):
            mean.lerp_(weight, 0.1)
        if self.lazy.value is None:
            self.lazy.value = torch.zeros_like(self.state.model.head.weight)
        self.lazy.value += self.state.model.head.weight
        super().after_step()


@pytest.mark.parametrize("layout", SEVERAL)
def test_a_killed_run_resumes_bit_identical(layout):
    changes = {"model__norm": True, "data__batch_size": 48, "train__accumulate": 2}
    name = job(engine="test_layouts.Averaged", train__steps=6, **changes)
    train(layout, name, "run_dir=straight").ok()
    settings = "checkpoint.every_steps=3", "eval.every_steps=2", "data.workers=1"
    last_rank = (LAYOUTS | ON_TORCHTPU)[layout][1] - 1
    assert train(layout, name, *settings, fault=f"kill step 5 {last_rank}").code == -signal.SIGKILL
    out = train(layout, name).ok().out
    assert out.count("Resumed at step 3 ") == 1 and "Step 4 repeats" in out
    assert_same_run("straight", "run")


class InParts(jobs.Job):
    """Never calls the model's own forward, and uses a parameter directly."""

    def loss(self, batch):
        model, labels = self.state.model, batch["labels"].flatten()
        hidden = model.layers[0][0](model.embed(batch["ids"])).tanh()
        logits = F.linear(hidden, model.head.weight).flatten(0, 1)
        return {"loss": F.cross_entropy(logits, labels), "weight": (labels != -100).sum()}


@pytest.mark.parametrize("layout", SEVERAL)
def test_training_and_eval_match_one_device(layout):
    sgd = {"_target_": "torch.optim.SGD", "lr": 0.3, "momentum": 0.9}
    changes = {**jobs.TOKENS, "optimizer": sgd, "data__batch_size": 48, "eval__batch_size": 4}
    changes |= {"train": {"steps": 4, "clip_norm": 0.5}}
    reference = fit("run_dir=one", **changes)
    train(layout, job(engine="test_layouts.InParts", **changes), "train.accumulate=2").ok()

    assert_same(tpuloop.load("run")["model"], tpuloop.load("one")["model"], rtol=0, atol=1e-5)
    assert losses() == pytest.approx(losses("one"), abs=1e-5)
    (result,) = rows(having="eval/examples")
    assert result["eval/examples"] == 11
    assert result["eval/loss"] == pytest.approx(reference.metrics["eval/loss"], abs=1e-5)
    assert result["eval/accuracy"] == pytest.approx(reference.metrics["eval/accuracy"], abs=1e-6)


@pytest.mark.xla
def test_one_run_is_handed_through_every_layout():
    changes = {"engine": "jobs.Witness", "data__batch_size": 24, "model__norm": True}
    changes |= {"checkpoint__keep_last": None, "data__eval__length": 2}  # fewer than the ranks
    order = [*LAYOUTS, "fsdp-2", "spmd-8-sharded", "spmd-8-sharded", "cpu"]
    fit("run_dir=straight", f"train.steps={len(order)}", **changes)
    expected = [jobs.seen(step) for step in range(len(order))]

    for step, layout in enumerate(order):
        train(layout, job(**changes), f"train.steps={step + 1}").ok()
        assert_same(jobs.seen(step), expected[step])
        assert rows(having="eval/examples")[-1]["eval/examples"] == 2
        if step:
            began, saved = torch.load(f"start-{step}.pt"), tpuloop.load("run", step)
            assert_same(began["model"], saved["model"])
            assert_same(began["state"], saved["optimizer"]["state"])
            is_sharded = SHARD in LAYOUTS[layout][0]
            assert began["sharded"]["blocks.0.0.weight"] == [is_sharded] * 3


class Reads(jobs.Job):
    """Notes how many bytes of tensors each rank reads."""

    def setup(self):
        read_into = Disk.read_into

        def counting(disk, path, offset, buffer):
            if path.endswith(".safetensors"):
                with open(f"read-{self.rank}", "a") as file:
                    print(len(buffer), file=file)
            return read_into(disk, path, offset, buffer)

        Disk.read_into = counting


@pytest.mark.core
def test_each_rank_writes_and_reads_only_its_own_slices():
    name = job(engine="test_layouts.Reads", model__width=2000, model__norm=True, train__steps=1)
    train("fsdp-2", name).ok()
    (folder,) = checkpoints()
    tensors = json.loads((folder / "manifest.json").read_text())["tensors"]
    places = [(s["start"], s["shape"], s["file"]) for s in tensors["model/head.weight"]["slices"]]
    assert places == [
        ([0, 0], [2, 2000], "rank-00000.safetensors"),
        ([2, 0], [1, 2000], "rank-00001.safetensors"),
    ]
    assert len(tensors["model/blocks.0.1.running_mean"]["slices"]) == 1
    with safe_open(folder / "rank-00001.safetensors", "pt") as file:
        last_row = file.get_tensor("model/head.weight[2, 0]")
    assert_same(last_row, tpuloop.load("run")["model"]["head.weight"][2:])

    train("fsdp-2", name, "train.steps=2").ok()
    total = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    for rank in (0, 1):
        assert 0.4 * total < sum(map(int, Path(f"read-{rank}").read_text().split())) < 0.6 * total


class Uneven(jobs.Job):
    """Each rank starts from other weights, counts for itself, and uses another layer."""

    def build_model(self):
        model = nn.ModuleList(nn.Linear(6, 3) for _ in range(3))
        nn.init.constant_(model[0].bias, self.rank)
        return model

    def build_dataset(self, split):
        return super().build_dataset(split) if split == "train" else None

    def setup(self):
        self.count = self.state.track("count", jobs.Box(torch.zeros(self.rank + 1)), per_rank=True)

    def loss(self, batch):
        return F.cross_entropy(self.state.model[self.rank](batch[0]), batch[1])

    def after_step(self):
        self.count.value += self.rank + 1
        torch.save(self.state.model.state_dict(), f"weights-{self.rank}.pt")


@pytest.mark.core
def test_ranks_stay_equal_keep_their_own_state_and_fit_returns_the_weights():
    values = config(engine=None, parallel__processes=2)
    Uneven(values, "train.steps=2").fit()
    state = Uneven(values, "train.steps=5").fit()

    saved = tpuloop.load("run")
    assert [each["value"].tolist() for each in saved["count"]] == [[5.0], [10.0, 10.0]]
    assert sorted(saved["optimizer"]["state"]) == [0, 1, 2, 3]  # no rank used the third layer
    assert state.step == 5
    for rank in (0, 1):
        assert_same(torch.load(f"weights-{rank}.pt"), state.model.state_dict())
    with pytest.raises(tpuloop.ConfigError, match="count was saved for each of 2 ranks"):
        Uneven(values, "parallel.processes=1").fit()
    with pytest.raises(tpuloop.ConfigError, match="torchrun"):
        Uneven(values).steps()


@pytest.mark.xla
def test_one_chip_can_be_chosen_and_a_change_of_layout_says_what_to_do():
    def choose():
        state = fit("device=xla:7", "train.steps=2", "data.workers=1")
        with pytest.raises(tpuloop.ConfigError, match="there is no xla:8"):
            fit("device=xla:8")
        with pytest.raises(tpuloop.ConfigError, match=r"already used XLA.*Restart"):
            fit("device=xla")
        chip = str(state.model.head.weight.device)
        return chip, str(fit("device=xla:2", "train.steps=4").model.head.weight.device)

    assert isolated(choose, env={"CPU_NUM_DEVICES": 8}) == ("xla:7", "xla:2")


@pytest.mark.xla
def test_a_batch_that_does_not_divide_is_refused_with_the_nearest_that_do():
    result = train("spmd-4", job(data__batch_size=10))
    assert result.code == 2 and "Use 8 or 12." in result.err
