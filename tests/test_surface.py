"""The public surface of 0.1.0. Later releases may add to it, and never remove or change any of it.

So nothing that is listed here may be edited or taken out.
"""

import importlib
import inspect
import operator
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml
from harness import TESTS, cli, config, job, python, saved_steps
from safetensors.torch import load_file

import tpuloop
from tpuloop.cli import main

pytestmark = pytest.mark.core

NAMES = """
Batches CheckpointError Checkpoints ConfigError Engine PadCollate State WarmupDecay
instantiate load recompute
"""
CALLS = {
    "load": lambda path, step="latest": ...,
    "instantiate": lambda node, /, *args, **kwargs: ...,
    "recompute": lambda function, *args, **kwargs: ...,
    "Engine.__init__": lambda self, config, *overrides: ...,
    "Engine.fit": lambda self: ...,
    "Engine.steps": lambda self: ...,
    "Engine.predict": lambda self, dataset, fn=None: ...,
    "Engine.backward": lambda self, loss: ...,
    "Engine.optimizer_step": lambda self, optimizer: ...,
    "Engine.place": lambda self, module: ...,
    "Engine.sync": lambda self: ...,
    "Engine.log": lambda self, **values: ...,
    "Engine.request_save": lambda self: ...,
    "Engine.request_stop": lambda self, finished=False: ...,
    "State": lambda: ...,
    "State.track": lambda self, name, obj, per_rank=False: ...,
    "WarmupDecay": (
        lambda optimizer, warmup_steps=0, decay="cosine", final_factor=0.0, total_steps=None: ...
    ),
    "WarmupDecay.get_lr": lambda self: ...,
    "WarmupDecay.state_dict": lambda self: ...,
    "WarmupDecay.load_state_dict": lambda self, state_dict: ...,
    "PadCollate": lambda lengths, values=None: ...,
    "PadCollate.__call__": lambda self, samples: ...,
    "PadCollate.longest_only": lambda self: ...,
    "Batches": lambda dataset, batch_size, seed=0, shuffle=True, collate=None: ...,
    "Batches.__getitem__": lambda self, step: ...,
    "Batches.__iter__": lambda self: ...,
    "Checkpoints": lambda run_dir, keep_last=3, **objects: ...,
    "Checkpoints.save": lambda self, step: ...,
    "cli.main": lambda arguments=None: ...,
}
HOOKS = {
    "build_dataset": lambda self, split: ...,
    "build_model": lambda self: ...,
    "build_optimizer": lambda self, model: ...,
    "build_scheduler": lambda self, optimizer: ...,
    "setup": lambda self: ...,
    "loss": lambda self, batch: ...,
    "update": lambda self, batches: ...,
    "after_step": lambda self: ...,
    "metrics": lambda self, batch: ...,
    "summarize": lambda self, values: ...,
    "save_extras": lambda self, folder: ...,
}
REQUIRED = {"run_dir": "run", "data": {"batch_size": 4}, "train": {"steps": 1}}
DEFAULTS = {
    "seed": "0",
    "device": "auto",
    "engine": "null",
    "init_from": "null",
    "init_skip": "[]",
    "init_prefix": "null",
    "resume_from": "null",
    "model": "null",
    "data.train": "null",
    "data.eval": "null",
    "data.workers": "null",
    "data.shuffle": "true",
    "data.collate": "null",
    "optimizer": "null",
    "scheduler": "null",
    "train.epochs": "null",
    "train.max_minutes": "null",
    "train.accumulate": "1",
    "train.clip_norm": "null",
    "train.precision": "fp32",
    "train.compile": "false",
    "train.compile_cache": "auto",
    "eval.every_steps": "null",
    "eval.every_epochs": "null",
    "eval.batch_size": "null",
    "eval.best": "null",
    "eval.mode": "null",
    "eval.patience": "null",
    "checkpoint.every_steps": "null",
    "checkpoint.every_epochs": "null",
    "checkpoint.every_minutes": "10",
    "checkpoint.keep_last": "3",
    "checkpoint.keep_every_steps": "null",
    "checkpoint.frozen": "true",
    "log.every_steps": "10",
    "log.to": "[]",
    "log.profile": "null",
    "parallel.processes": "1",
    "parallel.shard": "false",
    "parallel.timeout_s": "1800",
    "params": "{}",
}
FLAGS = {
    "train": [],
    "init": [],
    "verify": ["--steps"],
    "inspect": ["--json"],
    "rewind": [],
    "export": ["--step", "--weights", "--force"],
    "plot": ["-o", "--output"],
}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in found]


def status(*arguments):
    """The exit status of a command, whether it returns or exits."""
    try:
        return main(list(arguments))
    except SystemExit as stop:
        return stop.code


def released_run():
    shutil.copytree(TESTS / "fixtures/released-0.1.0/two-optimizers/run", "run")


def test_the_released_names_are_still_public():
    for name in NAMES.split():
        assert name in tpuloop.__all__ and callable(getattr(tpuloop, name)), name
    assert isinstance(tpuloop.__version__, str)


def test_one_except_clause_catches_all_of_tpuloops_errors():
    errors = importlib.import_module("tpuloop.errors")
    assert issubclass(errors.Error, Exception)
    for name in ("ConfigError", "CheckpointError"):
        kind = getattr(tpuloop, name)
        assert kind is getattr(errors, name) and issubclass(kind, errors.Error)
        assert str(kind("why")) == "why"


@pytest.mark.parametrize("name", CALLS)
def test_a_released_call_means_what_it_meant(name):
    released, now = parameters(CALLS[name]), parameters(operator.attrgetter(name)(tpuloop))
    assert now[: len(released)] == released
    for added in now[len(released) :]:
        variadic = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        assert variadic or added.default is not added.empty, f"old calls lack {added.name}"


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_has_exactly_its_released_parameters(name):
    """Users' overrides would not take one more."""
    assert parameters(getattr(tpuloop.Engine, name)) == parameters(HOOKS[name])


def test_an_engine_and_its_state_have_their_released_attributes():
    engine = tpuloop.Engine(config(train__steps=6))
    state = engine.fit()
    assert state is engine.state and isinstance(state, tpuloop.State)
    assert (engine.device, engine.rank, engine.world_size) == (torch.device("cpu"), 0, 1)
    assert (engine.total_steps, engine.steps_per_epoch) == (6, 5)
    assert (state.step, state.samples, state.epoch) == (6, 48, 1)
    assert isinstance(state.metrics["eval/loss"], float)
    assert isinstance(state.model, torch.nn.Module)
    assert type(state.optimizer) is torch.optim.AdamW
    assert type(state.scheduler) is tpuloop.WarmupDecay


def test_a_new_state_is_at_the_start():
    for state in (tpuloop.State(), tpuloop.Engine(config()).state):
        assert (state.step, state.samples, state.epoch) == (0, 0, 0)
        assert state.metrics == {} and state.scheduler is None


def test_checkpoints_has_its_released_attributes():
    with tpuloop.Checkpoints("run", model=torch.nn.Linear(1, 1)) as checkpoints:
        assert checkpoints.step == 0
        checkpoints.save(2)
        assert checkpoints.step == 2


@pytest.mark.parametrize("key", DEFAULTS)
def test_a_released_setting_keeps_its_default_and_can_be_set(key):
    for overrides in ([], [f"{key}={DEFAULTS[key]}"]):
        settings = tpuloop.Engine(REQUIRED, *overrides).config
        assert operator.attrgetter(key)(settings) == yaml.safe_load(DEFAULTS[key])
        assert (settings.run_dir, settings.data.batch_size, settings.train.steps) == ("run", 4, 1)


@pytest.mark.parametrize("command", FLAGS)
def test_a_released_command_keeps_its_flags(command, capsys):
    assert status(command, "--help") == 0
    offered = re.findall(r"(?<![\w-])--?\w[\w-]*", capsys.readouterr().out)
    assert set(FLAGS[command]) <= set(offered)


def test_the_package_and_its_train_module_run_as_programs():
    version = python("-m", "tpuloop", "--version").ok().out
    assert version.split() == ["tpuloop", tpuloop.__version__]
    assert python("-m", "tpuloop.train", job(), "no_such_key=1").code == 2


def test_commands_take_their_released_arguments():
    assert status("init", "new") == 0
    assert Path("new/config.yaml").exists() and Path("new/my_job.py").exists()

    released_run()
    saved = tpuloop.load("run")
    assert status("export", "run", "out") == 0
    assert load_file("out/model.safetensors")["base"].equal(saved["model"]["base"])
    assert status("export", "run", "out", "--step", "3", "--weights", "critic", "--force") == 0
    assert load_file("out/model.safetensors")["base"].equal(saved["critic"]["base"])
    assert status("rewind", "run", "3") == 0


def test_plot_takes_several_runs_and_writes_curves_png():
    pytest.importorskip("matplotlib")
    released_run()
    shutil.copytree("run", "other")
    assert status("plot", "run", "other") == 0 and Path("curves.png").exists()


def test_success_is_0_a_failure_is_1_and_a_bad_config_or_command_line_is_2():
    assert status("train", job(), "train.steps=1") == 0
    assert status("train", job(), "no_such_key=1") == 2
    assert status("verify", job(), "no_such_key=1", "--steps", "4") == 2
    assert status("train") == status("no_such_command") == status() == 2

    assert status("inspect", "run") == 0
    next(Path("run").rglob("*.safetensors")).write_bytes(b"damaged")
    assert status("inspect", "run") == status("train", job()) == 1


class Signalled(tpuloop.Engine):
    def after_step(self):
        if self.state.step == 2:
            os.kill(os.getpid(), self.config.params["signal"])


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_run_that_a_signal_stops_saves_and_exits_with_the_shells_status(number, code):
    name = job(engine="test_surface.Signalled", params__signal=int(number))
    assert cli("train", name).code == code
    assert saved_steps() == [2]
