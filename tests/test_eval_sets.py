"""Named eval sets, text from `summarize`, and `tpuloop eval`."""

import json
from pathlib import Path

import jobs
import pytest
from harness import cli, config, files, fit, job, rows

import tpuloop
from tpuloop.cli import main

pytestmark = pytest.mark.core


def points(length):
    return {"_target_": "jobs.Points", "length": length, "noise": 0.0}


SETS = {"data__eval": {"few": points(5), "many": points(11)}, "eval__every_steps": 4}
TEXT = 'é "1.5"\n\x1b[2J <b>*$x$* \ud800'


class Wordy(jobs.Job):
    def summarize(self, values):
        print("a hook prints")
        return {**super().summarize(values), "sample": f"{self.eval_name}: {TEXT}", "code": "007"}


def test_each_set_is_scored_as_it_is_alone_and_any_can_be_best(device):
    name = job(**SETS, device=device, eval__best="eval/many/loss")
    assert "Best: eval/many/loss" in cli("train", name).ok().out
    cli("train", job(device=device, run_dir="alone")).ok()
    both, alone = rows()[-1], rows("alone")[-1]
    assert (both["eval/few/examples"], both["eval/many/examples"]) == (5, 11)
    assert both["eval/many/loss"] == alone["eval/loss"] != both["eval/few/loss"]


def test_text_stays_text_everywhere(capsys):
    engine = Wordy(config(**SETS))
    state = engine.fit()
    assert rows()[-1]["eval/few/sample"] == f"few: {TEXT}" and rows()[-1]["eval/few/code"] == "007"
    said = capsys.readouterr()
    assert "\x1b" not in said.out and "many/code '007'" in said.out and "warning" not in said.err
    assert engine.eval_name is None
    again = Wordy(config(**SETS)).fit().metrics
    assert {k: repr(v) for k, v in again.items()} == {k: repr(v) for k, v in state.metrics.items()}
    with pytest.raises(tpuloop.ConfigError, match="which is a text"):
        Wordy(config(**SETS, run_dir="other", eval__best="eval/few/sample", eval__mode="min")).fit()


def test_tensorboard_and_plot_take_text():
    pytest.importorskip("matplotlib")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    Wordy(config(**SETS, log__to=["tensorboard"])).fit()
    last = events.EventAccumulator("run/tensorboard").Reload().Tensors("eval/few/sample")[-1]
    assert b"&lt;b&gt;*$x$*" in last.tensor_proto.string_val[0] and last.step == 12
    assert main(["plot", "run", "-o", "curves.svg"]) == 0
    drawing = Path("curves.svg").read_text()
    assert "eval/few/loss" in drawing and "few/sample" not in drawing and "examples" not in drawing


def test_only_a_change_of_the_watched_set_forgets_the_best(capsys):
    best = fit(**SETS, eval__best="eval/few/loss").progress.best
    state = fit("data.eval.many.length=9", **SETS, eval__best="eval/few/loss")
    assert state.progress.best == best and state.metrics["eval/many/examples"] == 9
    assert "New or changed eval sets: many." in capsys.readouterr().out
    fit("data.eval.few.length=3", **SETS, eval__best="eval/few/loss")
    assert "the best score and patience start afresh" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"data__eval": {"a/b": points(3)}}, "'a/b' goes into eval/NAME/loss"),
        ({"data__eval": {"a": points(0)}}, "data.eval.a is empty"),
        ({"data__eval": {"a": points(3), "b": {"length": 3}}}, "and b has none"),
        ({**SETS, "eval__best": "eval/loss"}, "Choose from eval/few/loss, eval/many/loss"),
    ],
)
def test_bad_sets_are_refused_before_training(changes, why):
    with pytest.raises(tpuloop.ConfigError, match=why):
        fit(**changes)
    assert not Path("run").exists()


def scored(*arguments):
    result = cli("eval", *arguments, "--json").ok()
    return json.loads(result.out), result.err


def test_eval_scores_any_checkpoint_says_which_and_changes_nothing():
    changes = {"eval": {"every_steps": 4, "best": "eval/few/loss", "mode": "max"}}
    name = job(**SETS | changes, engine="test_eval_sets.Wordy", checkpoint__every_steps=4)
    cli("train", name).ok()
    before, logged = files("run"), {row["step"]: row for row in rows(having="eval/few/loss")}
    for arguments, step in ((), 12), (("--step", 8), 8), (("--step", "best"), 4):
        row, said = scored(name, *arguments)
        assert row == logged[step] and f"Scoring the checkpoint at step {step}: " in said
    other = "optimizer={_target_: torch.optim.SGD}", "scheduler=null", "parallel.processes=2"
    assert scored(name, *other)[0] == pytest.approx(logged[12])
    assert "eval at step 12: few/loss " in cli("eval", name).ok().out
    assert "It has: [4, 8, 12]" in cli("eval", name, "--step", 5).err
    assert files("run") == before


def test_eval_scores_init_from_but_never_an_untrained_model_by_mistake(device):
    name = job(device=device)
    result = cli("eval", name)
    assert result.code == 2 and "there is no checkpoint in" in result.err
    assert "as it is built" in scored(name, "--step", "init")[1]
    assert not Path("run").exists()
    cli("train", name).ok()
    row, said = scored(name, "run_dir=new", "init_from=run")
    assert row == {**rows()[-1], "step": 0} and "Scoring the weights of init_from: run" in said
    assert "nothing to score" in cli("eval", name, "data.eval=null").err
