"""Weights in and out: init_from with files that other tools really wrote, and export."""

import argparse
import collections
import contextlib
import copy
import importlib
import io
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import jobs
import pytest
import torch
import torch.nn.functional as F
from harness import (
    Child,
    assert_same,
    assert_same_run,
    checkpoints,
    config,
    files,
    fit,
    isolated,
    on,
    python,
)
from safetensors.torch import load_file, save_file, save_model
from test_damage import rewrite
from torch import nn

import tpuloop
from tpuloop.checkpoint.storage import Outage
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


@pytest.mark.core
def test_an_init_prefix_that_picks_nothing_is_refused(old):
    torch.save({**old, "teacher": {"other": torch.ones(1)}}, "old.pt")
    with pytest.raises(tpuloop.ConfigError, match=r"under 'teachr'\. Did you mean teacher"):
        initial("old.pt", "init_prefix=teachr")
    with pytest.raises(tpuloop.ConfigError, match=r"has teacher\.other, and the model has none"):
        initial("old.pt", "init_prefix=teacher")

    Averaged(config(engine=None, train__steps=1)).fit()
    with pytest.raises(tpuloop.ConfigError, match="tpuloop export run OUT --weights ema"):
        initial("run", "init_prefix=ema")
    assert_same(initial("run", "init_prefix=model"), tpuloop.load("run")["model"])
    torch.save({**prefixed("_orig_mod.", old), **jobs.Net().state_dict()}, "both.pt")
    assert_same(initial("both.pt", "init_prefix=_orig_mod"), old)


ONE = torch.ones(3)
UNUSED = {
    "Outside 'net.', and not loaded: queue": lambda old: {"net": old, "queue": ONE},
    "and not loaded: past[0].blocks": lambda old: {"net": old, "past": [jobs.Net().state_dict()]},
    "Unexpected, and not loaded: bank[0]": lambda old: {**old, "bank": [ONE]},
    "another tensor, and not loaded: _orig_mod.head.bias": lambda old: {
        "_orig_mod.head.bias": ONE,
        **old,
    },
    "another tensor, and not loaded: head.bias": lambda old: {"head": {"bias": ONE}, **old},
    "Not plain tensors, and not loaded: box": lambda old: {**old, "box": jobs.Box([ONE])},
    "Not plain tensors, and not loaded: head._extra_state": lambda old: {
        **old,
        "head._extra_state": {"scale": 2},
    },
    "precision: head.bias (torch.float64 to torch.float32)\n": lambda old: {
        **old,
        "head.bias": old["head.bias"].double() * (1 + 1e-12),
        "head.weight": old["head.weight"].double(),  # which loses nothing
    },
}


@pytest.mark.core
@pytest.mark.parametrize("note", UNUSED)
def test_init_from_names_what_it_does_not_take_whole(note, old, capsys):
    torch.save(UNUSED[note](old), "old.pt")
    assert_same(initial("old.pt"), old)
    assert note in capsys.readouterr().out


@pytest.mark.core
def test_init_from_names_broken_ties_and_absent_counters(capsys):
    tied = jobs.TiedModel().state_dict()
    torch.save(tied, "tied.pt")
    initial("tied.pt", **jobs.TOKENS)
    assert "not loaded" not in capsys.readouterr().out
    initial("tied.pt", "init_skip=[head]", **jobs.TOKENS)
    assert "in spite of init_skip, through a tie: head.weight" in capsys.readouterr().out
    torch.save({**tied, "embed.weight": torch.ones(11, 8)}, "untied.pt")
    initial("untied.pt", **jobs.TOKENS)
    assert "not loaded: embed.weight (tied to head.weight)" in capsys.readouterr().out

    normed = jobs.Net(norm=True).state_dict()
    del normed["blocks.0.1.num_batches_tracked"]
    torch.save([normed, 3], "normed.pt")
    initial("normed.pt", model__norm=True)
    assert "left as built: blocks.0.1.num_batches_tracked" in capsys.readouterr().out


class Scaled(jobs.Net):
    scale = 1.0

    def get_extra_state(self):
        return torch.tensor(self.scale)

    def set_extra_state(self, state):
        self.scale = float(state)


@pytest.mark.core
def test_init_from_sets_extra_state_that_is_a_tensor(old):
    torch.save({**old, "_extra_state": torch.tensor(4.0)}, "old.pt")
    assert initial("old.pt", model={"_target_": "test_weights.Scaled"})["_extra_state"] == 4


def save(**objects):
    with tpuloop.Checkpoints("run", **objects) as saver:
        saver.save(saver.step + 1)


@pytest.mark.core
def test_a_checkpoint_without_a_model_is_refused_by_name():
    save(net=jobs.Net())
    with pytest.raises(tpuloop.ConfigError, match="the model was added"):
        tpuloop.Engine(config()).evaluate()


@pytest.mark.core
def test_export_writes_each_type_as_itself_or_says_that_it_cannot(capsys):
    names = "complex64 uint16 uint32 uint64 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
    data = torch.arange(48, dtype=torch.uint8).view(2, 24)
    state = {name: data.view(getattr(torch, name)) for name in names.split()}
    save(model=jobs.Box(state), wide=jobs.Box(torch.ones(2, dtype=torch.complex128)))
    assert main(["export", "run", "out"]) == 0
    exported = load_file("out/model.safetensors")
    for name, tensor in state.items():
        found = exported[f"value.{name}"]
        assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(found.view(torch.uint8), data)
    assert main(["export", "run", "wide", "--weights", "wide"]) == 1 and not Path("wide").exists()
    assert "no type for value (torch.complex128)" in capsys.readouterr().err


@pytest.mark.core
def test_export_says_what_it_renames_and_leaves_out(capsys):
    model = jobs.Net()
    shadows = jobs.Box({"decay": 0.9, "shadows": [ONE]})
    save(model=model, ema=torch.optim.swa_utils.AveragedModel(model), box=shadows)
    assert main(["export", "run", "ema", "--weights", "ema"]) == 0
    out = capsys.readouterr().out
    assert "prefix 'module.'" in out and "Left out: n_averaged." in out
    assert main(["export", "run", "box", "--weights", "box"]) == 0
    assert "Left out: value.decay." in capsys.readouterr().out
    assert_same(load_file("box/model.safetensors"), {"value.shadows[0]": ONE})

    rewrite(
        checkpoints()[0] / "manifest.json",
        lambda body: (box := body["entries"]["box"]).update(per_rank=True, trees=box["trees"] * 2),
    )
    assert main(["export", "run", "ranks", "--weights", "box"]) == 0
    assert "each of 2 ranks has its own box" in capsys.readouterr().err


@pytest.mark.core
def test_an_export_that_fails_or_is_killed_changes_nothing_and_can_be_repeated():
    fit("train.steps=1", engine="test_damage.WithTokenizer")

    def export(out, at_the_limit, *options):
        def limited():
            sys.dont_write_bytecode = True  # the limit would cut a .pyc short too
            signal.signal(signal.SIGXFSZ, at_the_limit)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
            sys.exit(main(["export", "run", out, *options]))

        return Child(limited).wait().code

    assert export("full", signal.SIG_IGN) == 1 and os.listdir("full") == []
    assert export("killed", signal.SIG_DFL) == -signal.SIGXFSZ
    assert not Path("killed/model.safetensors").exists()
    for out in ("full", "killed"):
        assert main(["export", "run", out]) == 0
        assert sorted(path.name for path in files(out)) == ["model.safetensors", "vocab.txt"]

    Path("killed/model.safetensors").unlink()  # as after a kill between two renames
    assert main(["export", "run", "killed"]) == 0
    Path("full/tokenizer/vocab.txt").write_text("old")
    before = files("full")
    assert export("full", signal.SIG_IGN, "--force") == 1 and files("full") == before


@pytest.mark.core
def test_reading_a_run_needs_nothing_that_windows_lacks():
    def read():
        for name in [name for name in sys.modules if name.partition(".")[0] == "tpuloop"]:
            del sys.modules[name]
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
        for name in ("fork", "register_at_fork", "getuid", "killpg", "pread", "O_DIRECTORY"):
            delattr(os, name)
        for name in ("SIGKILL", "SIGHUP", "SIGUSR1", "SIGALRM", "pthread_sigmask"):
            delattr(signal, name)
        command = importlib.import_module("tpuloop.cli").main
        assert command(["inspect", "run"]) == command(["export", "run", "out"]) == 0
        assert "head.bias" in importlib.import_module("tpuloop").load("run")["model"]
        importlib.import_module("tpuloop.cli.inspect")

    fit("train.steps=1")
    isolated(read)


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
    torch.save({name: tensor + 1 for name, tensor in old.items()}, "base.pt")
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
        if device == "tpu":  # compiled code draws its masks in an order of its own
            Adapter(
                {**values, "params": plain}, "run_dir=plain-compiled", "train.compile=true"
            ).fit()
            Adapter(values, "run_dir=compiled", "train.compile=true").fit()
            pair = (tpuloop.load(run)["model"] for run in ("compiled", "plain-compiled"))
            assert_same(*pair, rtol=0, atol=1e-5)

    on(device, train)
    for run in ["run"] + ["replayed"] * (device == "xla"):
        assert_same(tpuloop.load(run)["model"], tpuloop.load("plain")["model"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_resume_takes_no_weight_from_init_from_that_it_would_overwrite(frozen, monkeypatch):
    def half_frozen():
        model = jobs.Net()
        model.blocks.requires_grad_(False)
        return model

    torch.save(jobs.Net().state_dict(), "first.pt")
    changes = {"model": {"_target_": half_frozen}, "checkpoint__frozen": frozen, "scheduler": None}
    fit("run_dir=straight", init_from="first.pt", **changes)
    fit("train.steps=4", init_from="first.pt", **changes)
    read = []
    monkeypatch.setattr(
        "tpuloop.weights.init_from.loaded", lambda t: read.extend([t.shape] * bool(t.any())) or t
    )
    fit(init_from="first.pt", **changes)
    assert set(read) == (set() if frozen else {(9, 6), (9,)})
    assert_same_run("straight", "run")


class ReadsWeights(tpuloop.Engine):
    def setup(self):
        model, way = self.state.model, self.config.params["way"]
        self.scale, self.reference = 1.0, None
        self.sizes = [p.requires_grad_().numel() + len(p.shape) for p in model.parameters()]
        if way == "number":
            self.scale = model.head.weight.norm().item()
        elif way != "shapes":
            self.reference = copy.deepcopy(model).requires_grad_(False)
        if way in ("ignored", "shapes"):
            self.state.ignore("reference")

    def loss(self, batch):
        return super().loss(batch) * (
            self.reference.head.weight.norm() if self.reference else self.scale
        )


@pytest.mark.parametrize(
    ("way", "device", "meta"),
    [
        ("number", "cpu", False),
        ("ignored", "cpu", False),
        ("ignored", "cpu", True),
        ("shapes", "cpu", True),
        ("saved", "cpu", True),
        pytest.param("ignored", "xla", False, marks=pytest.mark.xla),
    ],
)
def test_setup_finds_the_weights_of_init_from_at_every_launch(way, device, meta):
    torch.save(jobs.Net().state_dict(), "first.pt")
    changes = {"model": {"_target_": "jobs.Net", "_meta_": meta}, "scheduler": None}
    settings = config(engine=None, init_from="first.pt", device=device, **changes)

    def train(*overrides):
        ReadsWeights(settings, f"params.way={way}", *overrides).fit()

    def launches(_):
        train("run_dir=straight")
        for steps in (3, 6, 12):
            train(f"train.steps={steps}")
        assert_same_run("straight", "run")
        os.remove("first.pt")
        if way in ("number", "ignored"):
            with pytest.raises(tpuloop.ConfigError, match=r"(?s)first.pt is missing.*setup\(\)"):
                train("train.steps=13")
            assert_same_run("straight", "run")
            with contextlib.redirect_stderr(io.StringIO()) as warnings:
                train("train.steps=13", "init_from=null")
            assert "has not loaded those of init_from" in warnings.getvalue()
        else:
            train("train.steps=13")
        assert tpuloop.load("run")["step"] == 13

    on(device, launches)


def test_a_run_that_has_resumed_without_init_from_never_comes_to_need_it(capfd):
    torch.save(jobs.Net().state_dict(), "first.pt")
    settings = config(engine=None, init_from="first.pt", scheduler=None)
    ReadsWeights(settings, "params.way=saved", "train.steps=3").fit()
    os.remove("first.pt")
    for steps in (6, 9):
        ReadsWeights(settings, "params.way=number", f"train.steps={steps}").fit()
    assert "has not loaded those of init_from" in capfd.readouterr().err
    assert tpuloop.load("run")["step"] == 9


def test_an_outage_of_init_from_stops_a_resume_whose_setup_needs_it(monkeypatch):
    def down(*_):
        raise Outage("the bucket does not answer")

    torch.save(jobs.Net().state_dict(), "first.pt")
    settings = config(engine=None, init_from="first.pt", scheduler=None, params={"way": "number"})
    ReadsWeights(settings, "train.steps=3").fit()
    monkeypatch.setattr("tpuloop.weights.files.open_storage", down)
    with pytest.raises(Outage):
        ReadsWeights(settings).fit()
    assert tpuloop.load("run")["step"] == 3
