"""Weights in and out: init_from with files that other tools really wrote, and export."""

import argparse
import collections
import os
import shutil
import sys
from pathlib import Path

import jobs
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, assert_same_run, checkpoints, config, fit, isolated, on, python
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import tpuloop
from tpuloop.cli import main


def initial(source, *overrides, **changes):
    """The weights that a new run starts from."""
    engine = tpuloop.Engine(config(run_dir="new", init_from=str(source), **changes), *overrides)
    engine.predict([0], lambda batch: batch)
    return engine.state.model.state_dict()


@pytest.fixture
def old():
    return jobs.Net().state_dict()


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


WRITERS = {
    "safetensors": save_file,
    "torch.save": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "ddp and compile": lambda state, path: torch.save(prefixed("module._orig_mod.", state), path),
    "nested": lambda state, path: torch.save(
        {"epoch": 3, "net": state, "args": argparse.Namespace(a=1)}, path
    ),
    # torch.load(weights_only=True) refuses these two, whatever classes it is told to allow.
    "beside containers": lambda state, path: torch.save(
        {"net": state, "history": collections.defaultdict(list, a=collections.deque([1]))}, path
    ),
    "protocol 4": lambda state, path: torch.save(state, path, pickle_protocol=4),
}


@pytest.mark.core
@pytest.mark.parametrize("writer", WRITERS)
def test_init_from_reads_a_file(writer, old):
    WRITERS[writer](old, "old weights")
    assert_same(initial("old weights"), old)


@pytest.mark.core
def test_init_from_a_run_takes_only_weights_and_only_at_the_start():
    fit("run_dir=old", "seed=5")
    for source in ("old", checkpoints("old")[0]):
        assert_same(initial(source), tpuloop.load("old")["model"])
    assert fit("init_from=old", "train.steps=2").step == 2
    shutil.rmtree("old")
    assert fit("init_from=old", "train.steps=3").step == 3


@pytest.mark.xla
def test_files_with_xla_tensors_open_without_torch_xla(old):
    def write():
        import torch_xla.core.xla_model as xm

        on_xla = {name: tensor.to("xla") for name, tensor in old.items()}
        torch.save(on_xla, "raw.pt")
        xm.save(on_xla, "xm.pt")

    isolated(write)
    script = (
        "import sys; sys.modules['torch_xla'] = None; import torch, test_weights as t;"
        "torch.save([t.initial(name) for name in ('raw.pt', 'xm.pt')], 'read.pt')"
    )
    python("-c", script).ok()
    assert_same(torch.load("read.pt"), [old, old])


def test_init_from_reads_what_lightning_and_trainer_wrote():
    def write():
        sys.modules["torch_xla"] = None  # or Lightning would look for a TPU
        import lightning
        import transformers

        class Lit(lightning.LightningModule):
            def __init__(self, options):
                super().__init__()
                self.save_hyperparameters()
                self.net = jobs.Net()

            def training_step(self, batch):
                return F.cross_entropy(self.net(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        lit = Lit(jobs.Box(Path("x")))
        trainer = lightning.Trainer(accelerator="cpu", max_steps=2, logger=False)
        trainer.fit(lit, torch.utils.data.DataLoader(jobs.Points(), 8))
        trainer.save_checkpoint("old.ckpt")

        arguments = transformers.TrainingArguments(
            "out", max_steps=10, save_steps=2, use_cpu=True, report_to=[]
        )
        model = jobs.TiedModel()
        model.head.weight = nn.Parameter(model.head.weight.clone())
        transformers.Trainer(model, arguments, train_dataset=jobs.Tokens()).train()
        return lit.net.state_dict(), model.state_dict()

    from_lightning, from_trainer = isolated(write, env={"USE_TORCH_XLA": 0})
    assert_same(initial("old.ckpt"), from_lightning)
    assert_same(
        initial("out", **jobs.TOKENS)["layers.0.0.weight"], from_trainer["layers.0.0.weight"]
    )


@pytest.mark.core
def test_a_tied_tensor_needs_only_one_of_its_names():
    model = jobs.TiedModel()
    save_model(model, "tied.safetensors")
    assert_same(initial("tied.safetensors", **jobs.TOKENS), model.state_dict())


@pytest.mark.core
def test_a_new_head_is_allowed_only_when_asked(old, capsys):
    torch.save({**old, "head.weight": torch.ones(7, 9), "extra": torch.ones(1)}, "wide.pt")
    with pytest.raises(tpuloop.ConfigError, match=r"head\.weight is \[7, 9\] there.*init_skip"):
        initial("wide.pt")
    torch.save({name: old[name] for name in old if "head" not in name}, "headless.pt")
    with pytest.raises(tpuloop.ConfigError, match=r"lacks head\.weight, head\.bias"):
        initial("headless.pt")
    with pytest.raises(tpuloop.ConfigError, match="Did you mean head"):
        initial("wide.pt", "init_skip=[haed]")

    weights = initial("wide.pt", "init_skip=[head]")
    assert torch.equal(weights["blocks.0.0.weight"], old["blocks.0.0.weight"])
    assert not torch.equal(weights["head.bias"], old["head.bias"])
    assert "Unexpected, and not loaded: extra" in capsys.readouterr().out


@pytest.mark.core
def test_a_file_with_two_fitting_models_needs_a_choice(old):
    torch.save({"student": jobs.Net().state_dict(), "teacher": old}, "both.pt")
    with pytest.raises(tpuloop.ConfigError, match=r"student\., teacher\..*init_prefix"):
        initial("both.pt")
    assert_same(initial("both.pt", "init_prefix=teacher"), old)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.core
def test_no_code_in_a_file_is_run(old):
    torch.save({"state_dict": old, "trap": Trap()}, "zipped.pt")
    assert_same(initial("zipped.pt"), old)
    torch.save({**old, "trap": Trap()}, "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(jobs.Net(), "module.pt")
    Path("junk.pt").write_text("PK not really")
    for name in ("legacy.pt", "module.pt", "junk.pt", "absent.pt"):
        with pytest.raises(tpuloop.ConfigError, match=f"init_from.*{name}"):
            initial(name)
    assert not Path("ran").exists()


class Averaged(jobs.Job):
    def setup(self):
        self.state.track("ema", torch.optim.swa_utils.AveragedModel(self.state.model))


@pytest.mark.core
def test_export_takes_the_step_and_the_weights_that_are_asked_for(capsys):
    Averaged(config(engine=None, checkpoint__every_steps=4, eval__best="eval/loss")).fit()
    for out, options, step, name in [
        ("latest", [], 12, "model"),
        ("best", ["--step", "best"], 12, "model"),
        ("early", ["--step", "4"], 4, "model"),
    ]:
        assert main(["export", "run", out, *options]) == 0
        exported, saved = load_file(f"{out}/model.safetensors"), tpuloop.load("run", step)[name]
        assert_same({key: exported[key] for key in saved}, saved)

    assert main(["export", "run", "latest", "--weights", "ema"]) == 2
    assert "Add --force" in capsys.readouterr().err
    assert main(["export", "run", "latest", "--weights", "ema", "--force"]) == 0
    model = jobs.Net()
    model.load_state_dict(load_file("latest/model.safetensors"))
    assert torch.equal(model.head.bias, tpuloop.load("run")["ema"]["module.head.bias"])
    assert main(["export", "run", "other", "--weights", "emma"]) == 2


class Adapter(jobs.Job):
    """Trains the head alone, and recomputes the frozen blocks, whose input needs no gradient."""

    def setup(self):
        self.state.model.blocks[0][0].weight.requires_grad_(False)

    def loss(self, batch):
        model, call = self.state.model, self.config.params.get("call", tpuloop.recompute)
        hidden = call(lambda x, scale: {"out": model.blocks(x) * scale}, batch[0], scale=2)["out"]
        return F.cross_entropy(model.head(F.dropout(hidden, 0.1)), batch[1])


@pytest.mark.core
def test_frozen_weights_can_be_left_out_and_must_then_match(device, old):
    torch.save(old, "base.pt")
    values = config(device=device, engine=None, init_from="base.pt", checkpoint__frozen=False)

    def train(device):
        Adapter(values, "run_dir=straight").fit()
        os.environ["FAULT"] = "stop step 5"
        for _ in range(2):
            model = Adapter(values).fit().model
        assert torch.equal(model.blocks[0][0].weight.cpu(), old["blocks.0.0.weight"])

    on(device, train)
    assert_same_run("straight", "run")
    assert list(tpuloop.load("run")["model"]) == ["blocks.0.0.bias", "head.weight", "head.bias"]
    torch.save(jobs.Net().state_dict(), "base.pt")
    with pytest.raises(
        tpuloop.ConfigError, match=r"frozen weights.*now differ: blocks\.0\.0\.weight"
    ):
        Adapter(values, "device=cpu").fit()


@pytest.mark.core
def test_a_frozen_weight_that_a_hook_changes_is_saved_all_the_same():
    class Momentum(Adapter):
        def after_step(self):
            self.state.model.blocks[0][0].weight.mul_(0.9)

    Momentum(config(engine=None, checkpoint__frozen=False)).fit()
    assert "blocks.0.0.weight" in tpuloop.load("run")["model"]


@pytest.mark.core
def test_recompute_gives_the_gradients_of_a_plain_call(device):
    def train(device):
        values, calls = config(device=device, engine=None, data__eval=None), []
        plain = {"call": lambda function, *args, **kwargs: function(*args, **kwargs)}
        Adapter({**values, "params": plain}, "run_dir=plain").fit()

        class Counting(Adapter):
            def setup(self):
                super().setup()
                self.state.model.blocks.register_forward_pre_hook(lambda *_: calls.append(1))

        Counting(values).fit()
        assert len(calls) == 2 * 12
        if device == "xla":
            Counting(values, "run_dir=replayed", "train.compile=true").fit()
            assert len(calls) == 2 * (12 + 5)

    on(device, train)
    for run in ["run"] + ["replayed"] * (device == "xla"):
        assert_same(tpuloop.load(run)["model"], tpuloop.load("plain")["model"], rtol=0, atol=1e-5)
