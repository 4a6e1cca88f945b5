"""The exit status tells a scheduler whether to run the command again."""

import faulthandler
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jobs
import pytest
import stores
import yaml
from harness import (
    ROOT,
    Child,
    ForkingPopen,
    assert_same,
    cli,
    config,
    execute,
    fit,
    isolated,
    job,
    on_ranks,
    rows,
    saved_steps,
    start,
    wandb_records,
)
from test_signals import signal_while_paused

import tpuloop

LOOP = """
while true; do
  "$0" -c 'import harness, sys; harness.run_command(sys.argv[1:])' train job.yaml
  status=$?
  echo $status >> statuses
  [ $status -ge 128 ] || exit $status
done
"""
SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2


def statuses():
    return list(map(int, Path("statuses").read_text().split())) if Path("statuses").exists() else []


class Unlucky(jobs.Job):
    """Launch n has the nth mishap, at step 2n, on rank 1."""

    def __getstate__(self):
        return super().__getstate__() | {"launch": len(statuses()) + 1}

    def setup(self):
        self.state.ignore("launch")

    def after_step(self):
        if self.rank != 1 or self.state.step != 2 * self.launch or "STRAIGHT" in os.environ:
            return
        jobs.finish_saving()
        if self.launch == 1:
            Path("late").touch()
        elif self.launch <= 6:
            os.kill(os.getpid(), SIGNALS[self.launch - 2])
        elif self.launch == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.launch == 8:
            time.sleep(200)
        elif self.launch == 10:
            raise ZeroDivisionError("a bug")


def with_a_clock_that_jumps():
    """An hour passes once there is a file named `late`. Only the loop's own timer sees that."""
    real = time.monotonic

    def monotonic():
        is_late = sys._getframe(1).f_code.co_name == "agree" and Path("late").exists()
        return real() + 3600 * is_late

    time.monotonic = monotonic


def test_a_shell_loop_takes_a_job_through_every_mishap_and_stops_at_a_bug(tmp_path):
    Path("impatient.py").write_text(
        "import os, s3fs, test_unattended\n"
        "from test_unattended import Unlucky\n"
        "s3fs.S3FileSystem.retries = 1\n"
        "if not os.path.exists('statuses') and 'STRAIGHT' not in os.environ:\n"
        "    test_unattended.with_a_clock_that_jumps()\n"
    )
    Path("fsspec.json").write_text('{"s3": {"config_kwargs": {"retries": {"max_attempts": 0}}}}')
    changes = {"train__steps": 22, "train__max_minutes": 30, "checkpoint__every_steps": 3}
    changes |= {"engine": "impatient.Unlucky", "parallel": {"processes": 2, "timeout_s": 8}}
    with stores.serving("s3", tmp_path) as port, stores.new_bucket("s3", port) as bucket:
        name, env = (
            job(run_dir=bucket.url, **changes),
            {**bucket.env, "FSSPEC_CONFIG_DIR": tmp_path},
        )
        cli("train", name, "run_dir=straight", env={"STRAIGHT": 1}).ok()
        bucket.cut_at = b"step-00000018"
        loop = execute("bash", "-c", LOOP, sys.executable, env=env)
        loop.wait_for(lambda: len(statuses()) == 9)
        bucket.down = False
        result = loop.wait()
        assert statuses() == [175, *(128 + each for each in SIGNALS), 175, 175, 175, 1], result.err
        for cause in ("rank 1 was killed", "the run stalled", "step 18 was not saved", "a bug"):
            assert cause in result.err
        assert result.code == 1 and "Stopped by train.max_minutes at step 2." in result.out

        cli("train", name, env=env).ok()  # the bug is gone
        url = bucket.url
        assert_same(isolated(lambda: dict(tpuloop.load(url)), env=env), tpuloop.load("straight"))


def test_a_third_stall_with_no_new_checkpoint_is_the_jobs_own():
    def stall(step):
        return cli("train", name, env={"FAULT": f"pause step {step}"})

    name = job(parallel__timeout_s=1, checkpoint__every_steps=4)
    assert [stall(step).code for step in (2, 6, 6)] == [175, 175, 175]  # step 4 was saved between
    assert (last := stall(6)).code == 1 and "3 stalls with no new checkpoint" in last.err


class OwnFit(jobs.Job):
    def fit(self):
        return super().fit()


def script(*overrides, engine=jobs.Job, fault="none"):
    def run():
        sys.argv[1:], subprocess.Popen = overrides, ForkingPopen
        state = tpuloop.main(engine, config(engine=None))
        print(f"returned {state.step} {state.finished}")

    return Child(run, {"FAULT": fault}).wait()


@pytest.mark.core
@pytest.mark.parametrize("processes", [1, 2])
def test_main_returns_only_a_finished_state_and_else_exits_as_the_command_does(processes):
    ranks, brief = f"parallel.processes={processes}", "train.max_minutes=1e-9"
    ends = [
        script(ranks, brief),
        script(ranks, brief, engine=OwnFit),
        script(ranks, fault="stop step 3"),
        script(ranks, fault="term step 4"),
        script(ranks, fault="raise step 5"),
        script(ranks, "train.stesp=3"),
    ]
    assert [each.code for each in ends] == [175, 175, 0, 143, 1, 2]
    assert not any("returned" in each.out for each in ends)
    assert ends[-1].err == "error: train.stesp is not a setting. Did you mean steps?\n"
    assert "returned 12 True" in script(ranks).ok().out
    assert "returned 12 True" in script(ranks, brief).ok().out  # it has nothing left to do


def test_at_the_time_limit_each_rank_of_a_launcher_exits_175_and_fit_returns():
    assert on_ranks(2, "train", job(train__max_minutes=1e-9)).code == 175
    state = fit("run_dir=here", train__max_minutes=1e-9)
    assert (state.step, state.finished) == (1, False)
    assert cli(
        "train", job(train__max_minutes=1e-9), "run_dir=own", env={"FAULT": "stop step 1"}
    ).ok()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_slurms_warning_to_all_processes_saves(number):
    name = job(parallel__processes=2, data__workers=1)
    child = start("train", name, env={"FAULT": "pause step 4 0"})
    result = signal_while_paused(
        child, number, "everyone" if number == signal.SIGUSR1 else "launcher"
    )
    assert result.code == 128 + number and saved_steps() == [4] and "Traceback" not in result.err


class OwnHandlers(jobs.Job):
    def setup(self):
        signal.signal(signal.SIGUSR1, lambda *_: self.request_save())
        faulthandler.register(signal.SIGUSR2)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_job_keeps_its_own_handlers_for_the_warnings(processes):
    name = job(engine="test_unattended.OwnHandlers", parallel__processes=processes)
    child = start("train", name, env={"FAULT": "pause step 4 0"})
    child.wait_for(Path("paused").exists)
    os.kill(child.pid, signal.SIGUSR2)
    result = signal_while_paused(child, signal.SIGUSR1, "launcher").ok()
    assert saved_steps() == [4, 12] and "in _pause" in result.err


def test_wandb_gets_the_true_ending_and_each_step_only_once_it_is_whole():
    pytest.importorskip("wandb")

    def launch(fault):
        cli("train", name, env={"FAULT": fault})
        file = max(Path("run").rglob("*.wandb"), key=os.path.getmtime)
        records = list(wandb_records(file))
        (code,) = [each.exit.exit_code for each in records if each.HasField("exit")]
        steps = [each.history.step.num for each in records if each.HasField("history")]
        return code, any(each.HasField("preempting") for each in records), steps[-1]

    name = job(log__to=["wandb"], eval={"every_steps": 4, "batch_size": 2})
    assert launch("term eval 4") == (1, True, 3)  # the next launch adds that eval to step 4
    assert launch("raise step 7") == (1, False, 6)
    assert launch("none") == (0, False, 12) and rows()[-1]["step"] == 12


def run_recipe(text, status, **env):
    """With programs that only note their calls, and a job that ends with `status`."""
    Path("env/bin").mkdir(parents=True, exist_ok=True)
    programs = {"python": f"exit {status}", "srun": 'exec "$@"', "scontrol": "echo node"}
    for name, line in programs.items():
        Path("env/bin", name).write_text(f'#!/bin/bash\necho {name} "$@" >> calls\n{line}\n')
        Path("env/bin", name).chmod(0o755)
    Path("calls").write_text("")
    env |= {"HOME": Path.cwd(), "PATH": f"{Path.cwd()}/env/bin:{os.environ['PATH']}"}
    code = execute("bash", "-c", text, "recipe", "my config.yaml", env=env).wait().code
    return code, Path("calls").read_text()


def test_the_recipes_run_again_only_when_they_should_and_not_for_ever():
    slurm = (ROOT / "examples/slurm.sh").read_text()
    for status, again in {0: False, 1: False, 130: False, 138: True, 175: True}.items():
        code, calls = run_recipe(slurm, status, SLURM_JOB_ID=7)
        assert code == status and ("requeue 7" in calls) == again
        assert "python -m tpuloop.train my config.yaml" in calls
    assert run_recipe(slurm, 175, SLURM_RESTART_COUNT=101) == (1, "")

    sky = yaml.safe_load((ROOT / "examples/skypilot.yaml").read_text())
    codes = set(sky["resources"]["job_recovery"]["recover_on_exit_codes"])
    assert {137, 143, 175} <= codes and min(codes) >= 128 and 130 not in codes
    Path("id.launches").write_text("\n" * 99)
    line = sky["run"].replace('"/bucket/', '"')
    assert [run_recipe(line, 175, SKYPILOT_TASK_ID="id")[0] for _ in range(2)] == [175, 1]
