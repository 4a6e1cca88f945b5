"""Pruning deletes only what the run wrote and never promised, and cannot cost the training."""

import builtins
import json
import os
import shutil
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from harness import checkpoints, config, files, fit, saved_steps
from test_damage import WithTokenizer, flip, rewrite
from torch import nn

import tpuloop
from tpuloop.cli import main

pytestmark = pytest.mark.core

NAN = float("nan")


def train(steps, *overrides, engine=jobs.Job, **changes):
    """Saves at every step, and keeps one."""
    saving = {"every_steps": 1, "keep_last": 1}
    values = config(engine=None, scheduler=None, checkpoint=saving, **changes)
    return engine(values, f"train.steps={steps}", *overrides).fit()


def kept():
    """A run that is lengthened saves its last step a second time."""
    return sorted(set(saved_steps()))


def as_released():
    """Take out of a run all that the first release did not write."""
    shutil.rmtree("run/_tpuloop/kept", ignore_errors=True)
    for folder in checkpoints():
        rewrite(folder / "manifest.json", lambda body: [body.pop("launch"), body.pop("nan")])


@pytest.mark.parametrize("released", [False, True])
def test_milestones_outlive_the_setting_that_made_them(released):
    train(3, "checkpoint.keep_last=null")
    train(5, "checkpoint.keep_every_steps=2")  # step 2 becomes one after it was written
    if released:
        as_released()
    train(7, "checkpoint.keep_every_steps=3")
    train(9)
    assert saved_steps() == [2, 4, 6, 9]


class Scripted(jobs.Job):
    def build_dataset(self, split):
        return jobs.Points(self.config.params.get(split, 8), noise=0.0)

    def summarize(self, values):
        score = self.config.params["scores"][self.state.step - 1]
        return {"score": score, "other": -self.state.step}


def scored(scores, *overrides):
    evals = {"every_steps": 1, "best": "eval/score", "mode": "min"}
    return train(len(scores), *overrides, engine=Scripted, eval=evals, params={"scores": scores})


def test_each_kept_checkpoint_keeps_its_own_best_and_no_other():
    scored([5, 4, 6, 6, 3, 2, 7], "checkpoint.keep_every_steps=4")
    assert saved_steps() == [2, 4, 6, 7]
    assert main(["rewind", "run", "4"]) == 0
    assert tpuloop.load("run", "best")["step"] == 2


def test_the_best_is_there_after_a_fall_back_from_damage():
    scored([1, 5, 5, 0], "checkpoint.keep_last=2")
    flip(checkpoints()[-1] / "manifest.json")
    assert tpuloop.load("run", "best")["step"] == 1


def test_a_best_that_is_gone_is_said_to_be(capsys):
    scored([1, 5, 5], "checkpoint.keep_last=2")
    shutil.rmtree(checkpoints()[0])
    assert main(["rewind", "run", "2"]) == 0 and "was 1, but" in capsys.readouterr().err
    with pytest.raises(tpuloop.CheckpointError, match="was 1, but that checkpoint has been del"):
        tpuloop.load("run", "best")


@pytest.mark.parametrize(
    "change", ["eval.best=eval/other", "eval.best=null eval.mode=null", "eval.mode=max"]
)
def test_a_best_stays_when_the_measure_changes(change):
    scored([2, 1, 3])
    scored([2, 1, 3, 4, 5], *change.split())
    scored([2, 1, 3, 4, 5, 6], *change.split())
    assert saved_steps() == [2, 6]


def test_a_best_stays_when_a_hook_builds_another_eval_set():
    scored([2, 3, 1])
    scored([2, 3, 1, 0, 5], "params.eval=5")  # 0 is not better than 1, as it is of other data
    assert saved_steps() == [3, 4, 5]


class Holder(jobs.Job):
    def setup(self):
        self.state.model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
        self.state.model.register_buffer("means", torch.tensor([NAN, 0.0, 0.0]))
        self.box = self.state.track("box", jobs.Box([NAN]))

    def after_step(self):
        if self.state.step > 3:
            POISONS[self.config.params["poison"]](self)


POISONS = {
    "none": lambda engine: None,
    "buffer": lambda engine: engine.state.model.means.fill_(NAN),
    "mask": lambda engine: engine.state.model.mask.mul_(0),
    "float": lambda engine: engine.box.value.append(NAN),
    "array": lambda engine: engine.box.value.append(np.array([NAN], np.float32)),
    "tensor": lambda engine: engine.box.value.append(torch.tensor(NAN).to(torch.float8_e5m2)),
}


@pytest.mark.parametrize("poison", POISONS)
def test_the_last_checkpoint_before_nan_stays_and_placeholders_keep_nothing(poison, capsys):
    train(6, engine=Holder, params={"poison": poison})
    assert capsys.readouterr().err.count("since step 3, so that") == (poison != "none")
    train(8, engine=Holder, params={"poison": poison})
    assert saved_steps() == ([8] if poison == "none" else [3, 8])


@pytest.mark.parametrize("released", [False, True])
def test_links_and_other_runs_checkpoints_are_left_alone(released):
    train(2, "run_dir=other")
    train(4, "checkpoint.keep_last=null", engine=WithTokenizer)
    first, second, third, _ = checkpoints()
    if released:
        as_released()
    shutil.rmtree(second)
    train(5, "checkpoint.keep_last=null", engine=WithTokenizer)
    shutil.copytree(checkpoints("other")[0], second)
    Path("outside/dead").mkdir(parents=True)
    Path("outside/dead/metrics.jsonl").write_text("mine")
    Path("run/checkpoints/step-00000000-0001").symlink_to(Path("outside/dead").absolute())
    for path in (first, third / "tokenizer"):
        path.symlink_to(path.rename(Path("outside", path.name).absolute()))
    before = files("outside")
    train(7, engine=WithTokenizer)
    assert saved_steps() == [1, 2, 7] and files("outside") == before
    assert main(["inspect", "run"]) == 0


def test_a_rewind_does_not_reach_through_a_link(capsys):
    train(2, "checkpoint.keep_last=2")
    last = checkpoints()[-1]
    last.symlink_to(last.rename(Path("outside").absolute()))
    assert main(["rewind", "run", "1"]) == 2 and "is a link" in capsys.readouterr().err
    assert saved_steps() == [1, 2]


def test_a_run_whose_checkpoints_are_on_another_disk_is_pruned():
    Path("big").mkdir()
    Path("run").mkdir()
    Path("run/checkpoints").symlink_to(Path("big").absolute())
    train(3)
    assert os.listdir("big") == ["step-00000003-0001"]


@pytest.mark.parametrize("key", ["init_from", "resume_from"])
def test_a_checkpoint_that_the_config_names_stays(key):
    train(2)
    (source,) = checkpoints()
    train(5, f"{key}={source}/")
    assert kept() == [2, 5] and source.exists()


@pytest.mark.parametrize("part", ["", "tokenizer", "rank-00000.safetensors"])
def test_a_protected_checkpoint_stays_whole_with_one_warning(part, capsys):
    train(1, engine=WithTokenizer)
    (first,) = checkpoints()
    before = files(first)
    (first / part).chmod(0o555)
    assert train(5, engine=WithTokenizer).step == 5
    assert capsys.readouterr().err.count("write-protected") == 1
    assert kept() == [1, 5] and files(first) == before
    (first / part).chmod(0o755)
    train(6, engine=WithTokenizer)
    assert saved_steps() == [6]


@pytest.mark.parametrize("broken", ["deletes", "record"])
def test_a_failure_in_pruning_is_one_warning(broken, monkeypatch, capsys):
    def refuse(*_, **__):
        raise OSError(5, "Input/output error")

    train(1)
    with monkeypatch.context() as patch:
        if broken == "deletes":
            patch.setattr(Path, "unlink", refuse)
        else:
            Path("run/_tpuloop/committed.json.tmp").mkdir()
        assert train(4).step == 4
    assert capsys.readouterr().err.count("was not pruned") == 1
    assert kept() == [1, 2, 3, 4] and main(["inspect", "run"]) == 0


def test_a_save_does_not_open_the_kept_manifests_again(monkeypatch):
    opened, real = [], open

    def noting(path, *arguments, **keywords):
        opened.append(str(path))
        return real(path, *arguments, **keywords)

    train(2, "checkpoint.keep_every_steps=1")
    monkeypatch.setattr(builtins, "open", noting)
    train(8, "checkpoint.keep_every_steps=1")
    assert opened.count(str(checkpoints()[0].absolute() / "manifest.json")) == 1


@pytest.mark.parametrize("keep_last", [-1, -3, 1.5, "3"])
def test_a_keep_last_that_is_no_count_is_refused(keep_last):
    with pytest.raises(ValueError, match="keep_last should be"):
        tpuloop.Checkpoints("run", keep_last, model=nn.Linear(1, 1))


@pytest.mark.parametrize("keep_last", [0, None])
def test_checkpoints_can_keep_all_and_never_writes_over_one(keep_last):
    box = jobs.Box()
    with tpuloop.Checkpoints("run", keep_last, box=box) as saver:
        for box.value, step in enumerate([1, 2, 1]):
            saver.save(step)
    assert [path.name for path in checkpoints()] == ["step-00000001-0001.1", "step-00000002-0001"]
    assert tpuloop.load("run", 1)["box"] == {"value": 2}


def test_a_save_below_the_newest_is_kept_and_says_what_a_resume_takes(capsys):
    for step in (9, 2):
        with tpuloop.Checkpoints("run", 1, model=nn.Linear(1, 1)) as saver:
            saver.save(step)
    assert saved_steps() == [2, 9] and "has step 9" in capsys.readouterr().err


@pytest.mark.parametrize("replaced", [False, True])
def test_a_launch_whose_folder_was_deleted_says_so_and_writes_nothing(replaced):
    with tpuloop.Checkpoints("new", box=jobs.Box("new")) as saver:
        saver.save(1)
    gone = pytest.raises(tpuloop.CheckpointError, match="deleted or moved while the run was going")
    with gone, tpuloop.Checkpoints("run", box=jobs.Box("old")) as saver:
        shutil.rmtree("run")
        if replaced:  # by a new run, whose checkpoint has the same name
            shutil.copytree("new", "run")
        before = files("run")
        saver.save(1)
    assert files("run") == before and Path("run").exists() == replaced


def test_a_loaded_checkpoint_that_is_pruned_is_not_called_damaged():
    train(1)
    whole, one = tpuloop.load("run"), tpuloop.load(checkpoints()[0])
    train(2)
    for loaded in (whole, one):
        with pytest.raises(tpuloop.CheckpointError, match="was pruned by its run"):
            loaded["model"]


@pytest.mark.parametrize("moment", ["manifest.json", "rank-00000.safetensors"])
@pytest.mark.parametrize("reader", ["export", "init_from", "resume_from", "inspect"])
def test_readers_of_a_live_run_follow_it_when_it_prunes(reader, moment, monkeypatch, capsys):
    train(1)
    shutil.copytree("run", "later")
    train(2, "run_dir=later")
    real, pending = open, [True]

    def pruning(path, *arguments, **keywords):
        if str(path).endswith(f"step-00000001-0001/{moment}") and pending and pending.pop():
            shutil.rmtree("run")
            shutil.copytree("later", "run")
        return real(path, *arguments, **keywords)

    capsys.readouterr()
    monkeypatch.setattr(builtins, "open", pruning)
    if reader == "inspect":
        assert main(["inspect", "run", "--json"]) == 0
    elif reader == "export":
        assert main(["export", "run", "out"]) == 0
    else:
        fit("run_dir=new", f"{reader}=run", "train.steps=3", scheduler=None)
    out, err = capsys.readouterr()
    assert not pending and "damaged" not in out + err
    if reader == "inspect":
        assert json.loads(out)["checkpoints"][0]["status"] == "pruned"
    else:
        assert ("Loaded 4 tensors" if reader == "init_from" else "at step 2") in out
