"""A run that goes on in another folder, as over Kaggle's sessions."""

import json
import shutil
import time
from pathlib import Path

import jobs
import pytest
import stores
from harness import (
    ROOT,
    assert_same,
    assert_same_run,
    checkpoints,
    cli,
    config,
    files,
    fit,
    isolated,
    job,
    rows,
    saved_steps,
)

import tpuloop
from tpuloop.checkpoint.write import Writer

JUDGED = {"eval": {"every_steps": 2, "best": "eval/loss"}, "checkpoint__keep_last": 1}


class BestAt4(jobs.Job):
    def summarize(self, values):
        return {"loss": abs(self.state.step - 4.0)}


def session(run_dir, *overrides, fault="none", env=None):
    name = job(engine="test_moving.BestAt4", resume_from="input/*/run", **JUDGED)
    Path("input").mkdir(exist_ok=True)
    return cli("train", name, f"run_dir={run_dir}", *overrides, env={"FAULT": fault, **(env or {})})


@pytest.mark.parametrize("processes", [1, 2])
def test_each_folder_has_the_best_patience_and_history_from_its_start(processes):
    more = "eval.patience=3", f"parallel.processes={processes}"
    assert "Nothing matches input/*/run" in session("straight", *more).ok().out
    session("input/a/run", *more, fault="stop step 7").ok()
    assert session("input/b/run", *more, fault="kill step 8").code  # before any save of its own
    assert saved_steps("input/b/run") == [4, 7]
    shutil.rmtree("input/a")
    result = session("run", *more).ok()
    assert "eval.patience ran out" in result.out and "warning" not in result.err
    assert saved_steps() == [4, 10] and rows() == rows("straight")
    assert_same(tpuloop.load("run", "best"), tpuloop.load("straight", "best"))
    assert len(Path("run/speed.jsonl").read_text().splitlines()) == 10
    assert len(json.loads(cli("inspect", "run", "--json").ok().out)["resumes"]) == 2
    cli("rewind", "run", 4).ok()
    session("run", *more).ok()
    assert_same_run("run", "straight")


class DiesMovingIn(BestAt4):
    def setup(self):
        Writer.start = lambda *_: jobs.ACTIONS["kill"](self)


def test_a_kill_once_only_the_best_is_there_does_not_set_the_run_back():
    session("input/a/run", fault="stop step 7").ok()
    assert session("run", "engine=test_moving.DiesMovingIn").code < 0 and saved_steps() == [4]
    assert "Resumed at step 7" in session("run").ok().out and saved_steps() == [4, 12]
    assert len(list(Path("run/checkpoints").iterdir())) == 2


def test_the_highest_step_wins_and_other_matches_are_errors():
    session("input/z/run", fault="stop step 3").ok()
    session("input/a/run", fault="stop step 5").ok()
    assert "Resumed at step 5 from" in session("run", "train.steps=6").ok().out

    Path("input/empty/run").mkdir(parents=True)
    result = session("other")
    assert (
        result.code == 2 and "input/empty/run matches input/*/run, but has no check" in result.err
    )
    session("input/empty/run", "resume_from=null").ok()
    result = session("other")
    assert result.code == 2 and "runs that began separately" in result.err
    assert "no folder" in session("other", "resume_from=inptu/*/run").err
    assert not Path("other").exists()


def test_a_pattern_that_matches_nothing_says_what_is_there_and_allows_init_from(capsys):
    fit("run_dir=input/notebooks/me/book[1]/run", "train.steps=2")
    fit("resume_from=input/*/run", "init_from=input/notebooks/me/book[1]/run")
    assert "input has notebooks." in capsys.readouterr().out
    for number, pattern in enumerate(["input/**/run", "in*/*/me/book[1]/run/"]):
        fit(f"run_dir={number}", f"resume_from={pattern}")
        assert "Resumed at step 2" in capsys.readouterr().out


def test_a_branch_is_reset_only_in_its_first_session():
    branch = {"resume_from": "input/*", "resume_reset": ["data", "scheduler"]}
    fit("run_dir=input/trunk", "train.steps=3")
    fit("run_dir=straight", **branch)
    cli("train", job(**branch), "run_dir=input/first", env={"FAULT": "stop step 7"}).ok()
    fit(**branch)
    assert_same_run("run", "straight")


@pytest.mark.core
def test_a_plain_source_brings_its_best_or_says_why_not(capsys):
    def go_on(run_dir, source):
        BestAt4(config(engine=None, **JUDGED), f"run_dir={run_dir}", f"resume_from={source}").fit()
        return tpuloop.load(run_dir, "best")["step"]

    BestAt4(config(engine=None, **JUDGED), "train.steps=7").fit()
    best, last = checkpoints()
    assert go_on("whole", "run") == go_on("one", last) == 4
    file = next(best.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert go_on("damaged", "run") == 8
    assert "the best checkpoint, at step 4, cannot come along" in capsys.readouterr().err


def test_a_pattern_and_the_best_work_between_buckets(tmp_path):
    with stores.serving("s3", tmp_path) as port, stores.new_bucket("s3", port) as bucket:
        pattern, url = f"resume_from={bucket.url}/*", f"{bucket.url}/b"
        session(f"{bucket.url}/a", pattern, fault="stop step 7", env=bucket.env).ok()
        assert "Resumed at step 7" in session(url, pattern, env=bucket.env).ok().out
        assert isolated(lambda: dict(tpuloop.load(url, "best"))["step"], env=bucket.env) == 4


def run_kaggle_cell(root, minutes_a_step):
    """Returns whether the run has finished."""
    cells = json.loads((ROOT / "examples/kaggle.ipynb").read_text())["cells"]
    code = (
        "".join(cells[-1]["source"])
        .replace("/kaggle", str(root))
        .replace('"auto",\n', '"xla",\n', 1)
    )
    real, steps = time.monotonic, []
    advance = tpuloop.State.advance
    tpuloop.State.advance = lambda *arguments: steps.append(advance(*arguments))
    time.monotonic = lambda: real() + 60 * minutes_a_step * len(steps)
    exec(code, names := {})
    return names["state"].finished


@pytest.mark.xla
def test_three_kaggle_sessions_with_the_same_cell_equal_a_straight_run(tmp_path):
    def run(name, minutes_a_step):
        (tmp_path / name / "input").mkdir(parents=True, exist_ok=True)
        return isolated(
            run_kaggle_cell, tmp_path / name, minutes_a_step, env={"CPU_NUM_DEVICES": 2}
        )

    assert run("straight", 0)
    assert not run("first", 1.15)
    for before, name, mount in [
        ("first", "second", "book"),
        ("second", "third", "notebooks/me/book"),
    ]:
        earlier = Path(shutil.copytree(f"{before}/working", f"{name}/input/{mount}"))
        shutil.rmtree(before)
        for path in [earlier, *earlier.rglob("*")]:
            path.chmod(0o555)
        contents = files(earlier)
        assert run(name, 1.15) == (name == "third")
        assert files(earlier) == contents and len(checkpoints(f"{name}/working/run")) <= 2

    straight, moved = "straight/working/run", "third/working/run"
    assert_same_run(straight, moved)
    assert rows(straight) == rows(moved)
    assert tpuloop.load(moved, "best")["step"] < 880  # so it is from an earlier session
    assert_same(tpuloop.load(straight, "best"), tpuloop.load(moved, "best"))
