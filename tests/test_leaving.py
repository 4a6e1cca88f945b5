"""Whole steps are not lost to a sample that cannot be read, or to `break`."""

import functools
import textwrap
from pathlib import Path

import jobs
import pytest
import torch
from harness import assert_same, assert_same_run, config, fit, job, python, saved_steps
from test_gradients import on_two_ranks
from test_layouts import SEVERAL, train

import tpuloop

LAYOUTS = [each for each in SEVERAL if each.values[0] in ("fsdp-2", "spmd-4", "tpu-2")]


@pytest.mark.parametrize("layout", [pytest.param("cpu", marks=pytest.mark.core), *LAYOUTS])
def test_a_bad_sample_saves_the_steps_before_it_and_the_mended_run_is_exact(layout):
    name = job(
        data__shuffle=False, data__eval=None, train__steps=6, data__workers=int(layout != "tpu-2")
    )
    train(layout, name, "run_dir=straight").ok()
    failed = train(layout, name, "data.train.bad=38")  # which only the last rank reads
    assert failed.code == 1 and "the dataset raised at index 38" in failed.err
    assert saved_steps() == [4]
    assert "warning" not in train(layout, name).ok().err
    assert_same_run("straight", "run")


class Counts(jobs.Points):
    count = 0

    def __getitem__(self, index):
        self.count += 1
        x, label = super().__getitem__(index)
        return x + self.count / 100, label

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class TracksItsData(jobs.Job):
    def build_dataset(self, split):
        bad = self.config.params.get("bad")
        return self.state.track("data", Counts(bad=bad)) if split == "train" else None


@pytest.mark.core
def test_the_save_has_nothing_of_the_batch_that_failed():
    values = config(engine=None, data__shuffle=False)
    TracksItsData(values, "run_dir=straight").fit()
    with pytest.raises(tpuloop.Error, match="index 20"):
        TracksItsData(values, "params.bad=20").fit()
    assert tpuloop.load("run")["data"] == {"count": 16}
    TracksItsData(values).fit()
    assert_same_run("straight", "run")


def leave(at, body=lambda state: None, *overrides):
    engine = tpuloop.Engine(config(checkpoint__every_steps=5), *overrides)
    for state in engine.steps():
        if state.step == at(engine):
            body(state)
            break


def look(state):
    state.model(torch.ones(2, 6)).sum().item()


@pytest.mark.core
def test_break_saves_and_the_run_goes_on_exactly(capsys):
    fit("run_dir=straight")
    leave(lambda _: 7, look)
    assert saved_steps() == [5, 7]
    fit()
    assert_same_run("straight", "run")
    assert capsys.readouterr().err == ""


CHANGES = {
    "weights": lambda state: state.model.load_state_dict(jobs.Net().state_dict()),
    "data": lambda state: state.model.head.bias.data.mul_(2),
    "mode": lambda state: state.model.eval(),
    "rate": lambda state: state.optimizer.param_groups[0].update(lr=1.0),
    "type": lambda state: state.model.half(),
}


@pytest.mark.core
@pytest.mark.parametrize("change", CHANGES)
def test_a_body_that_has_changed_the_state_is_not_saved(change, capsys):
    leave(lambda _: 7, CHANGES[change])
    (line,) = capsys.readouterr().err.splitlines()
    assert saved_steps() == [5] and "has changed the state. The last saved step is 5." in line


@pytest.mark.core
def test_ranks_that_all_leave_save_and_one_that_leaves_alone_holds_none_up():
    together = functools.partial(leave, lambda _: 7, lambda _: None, "parallel.shard=true")
    assert on_two_ranks(together) == ([0, 0], "")
    assert saved_steps() == [5, 7]
    codes, said = on_two_ranks(lambda: leave(lambda engine: 9 if engine.rank else None))
    assert codes[0] != 0 and "rank 1 has left it, and not all others have" in said
    assert saved_steps() == [5, 7]


@pytest.mark.xla
def test_break_saves_a_replayed_step():
    from harness import isolated

    def work():
        xla = "device=xla", "train.compile=true"
        fit("run_dir=straight", *xla)
        leave(lambda _: 8, lambda state: state.model.head.bias.cpu(), *xla)
        assert saved_steps() == [5, 8]
        fit(*xla)

    isolated(work)
    assert_same(tpuloop.load("straight"), tpuloop.load("run"))


def test_a_generator_that_lives_until_exit_saves_nothing_and_a_failed_save_sets_the_status():
    script = """
        import shutil, tpuloop
        for state in tpuloop.Engine("job.yaml", "run_dir=gone").steps():
            if state.step == 3:
                shutil.rmtree("gone")
                break
        print("the script goes on")
        steps = tpuloop.Engine("job.yaml").steps()
        next(steps)
    """
    job()
    Path("script.py").write_text(textwrap.dedent(script))
    result = python("script.py")
    assert result.code == 1 and "error: " in result.err and "the script goes on" in result.out
    assert "never closed. No step is saved." in result.err and saved_steps() == []
    assert "Exception ignored" not in result.err
