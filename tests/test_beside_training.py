"""Output, trackers, records and signals cost no training, and no wait is without end."""

import contextlib
import functools
import io
import logging
import os
import pty
import random
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import harness
import jobs
import numpy as np
import pytest
import torch
from harness import (
    Child,
    assert_same_run,
    config,
    fit,
    isolated,
    job,
    rows,
    rows_with_speed,
    saved_steps,
)

import tpuloop
from tpuloop.cli import main

# Output


class Chatty(jobs.Job):
    """Says more than a pipe holds, and more than ASCII does."""

    def after_step(self):
        print(f"λ {self.state.step}", "." * 20_000, flush=True)
        logging.warning("." * 20_000)
        super().after_step()


def spoil_output(how, descriptors=(1, 2)):
    if how == "full":
        writer = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, writer = pty.openpty() if "terminal" in how else os.pipe()
    for descriptor in descriptors:
        os.dup2(writer, descriptor)
    if "dead" in how:
        os.close(reader)


def train_with_output(how, *arguments, descriptors=(1, 2)):
    logging.basicConfig(force=True)  # its handler holds the stream from before the run
    spoil_output(how, descriptors)
    sys.exit(main(["train", *arguments]))


CHATTY = "engine=test_beside_training.Chatty"


@pytest.mark.core
@pytest.mark.parametrize("how", ["dead", "dead terminal", "full"])
def test_spoilt_output_lets_the_run_save_on_ctrl_c(how):
    work = functools.partial(train_with_output, how, job(), CHATTY)
    child = Child(work, env={"FAULT": "pause step 9"})
    child.wait_for(Path("paused").exists)
    os.kill(child.pid, signal.SIGINT)
    Path("paused").unlink()
    assert child.wait().code == 130 and saved_steps() == [9]


@pytest.mark.core
def test_lost_output_is_warned_about_once():
    result = Child(functools.partial(train_with_output, "dead", job(), descriptors=[1])).wait()
    assert result.ok().err.count("warning: some of standard output is lost (Broken pipe)") == 1


@pytest.mark.core
def test_the_interpreters_last_flush_does_not_spoil_the_exit_status():
    def work():
        spoil_output("full", [1])
        os.close(2)
        code = "import harness; harness.fit('train.steps=2', 'parallel.shard=true'); print('done')"
        os.execv(sys.executable, [sys.executable, "-c", code])

    assert Child(work, env={"PYTHONUNBUFFERED": ""}).wait().code == 0 and saved_steps() == [2]


@pytest.mark.core
def test_a_stream_of_the_users_own_may_be_closed():
    stream = io.StringIO()
    stream.close()
    with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
        assert fit("parallel.shard=true").step == 12  # which warns


@pytest.mark.core
def test_a_stall_ends_the_run_though_nobody_reads_its_output():
    work = functools.partial(train_with_output, "blocked", job(parallel__timeout_s=2), CHATTY)
    assert Child(work).wait(60).code == 175


# Trackers and records


class Unruly:
    def start(self, step):
        raise ConnectionError("no login")

    def log(self, step, values):
        values.clear()
        random.random(), np.random.rand(), torch.rand(1)
        raise ConnectionError("no network")

    def close(self):
        raise KeyError("no run")


class Listener:
    def __init__(self, note):
        self.log = lambda step, values: note({"step": step, **values})


class Hanging:
    def log(self, step, values):
        while True:
            with contextlib.suppress(Exception):
                threading.Event().wait()


@pytest.mark.core
def test_an_unruly_tracker_changes_nothing_and_is_warned_about_once_a_method(capsys):
    heard = []
    fit(log__to=[{"_target_": Unruly}, {"_target_": Listener, "note": heard.append}])
    err = capsys.readouterr().err
    assert [err.count(why) for why in ("no login", "no network", "no run")] == [1, 1, 1]
    fit("run_dir=straight")
    assert_same_run("straight", "run")
    assert heard == rows_with_speed() and rows() == rows("straight")


@pytest.mark.core
def test_a_tracker_that_hangs_is_a_stall_that_names_it():
    work = functools.partial(fit, "parallel.timeout_s=2", log__to=[{"_target_": Hanging}])
    result = Child(lambda: work().step).wait()
    assert result.code == 175 and "stalled" in result.err and ", in log" in result.err


def test_records_that_cannot_be_written_cost_only_warnings(capsys):
    fit("train.steps=5", scheduler=None)
    for folder in ("profile", "tensorboard"):
        Path("run", folder).touch()
    Path("run/metrics.jsonl").unlink()
    for file in ("metrics.jsonl", "_tpuloop/restarts.json"):
        Path("run", file).mkdir()
    assert fit("log.to=[tensorboard]", "log.profile=[7,8]", scheduler=None).step == 12
    warnings = [line for line in capsys.readouterr().err.splitlines() if "goes on" in line]
    assert len(warnings) == 4 and saved_steps() == [5, 12]


def deleting(remove):
    engine = tpuloop.Engine(config())
    for state in engine.steps():
        if state.step == 3:
            remove()


@pytest.mark.core
def test_metrics_that_missed_rows_are_whole_after_the_next_checkpoint():
    deleting(Path("run/metrics.jsonl").unlink)
    assert list(harness.losses()) == list(range(1, 13))


@pytest.mark.core
def test_the_same_command_starts_afresh_after_the_run_folder_was_deleted():
    with pytest.raises(tpuloop.CheckpointError):
        deleting(lambda: shutil.rmtree("run"))
    assert fit().step == 12


# Signals


def hang_up(disposition):
    signal.signal(signal.SIGHUP, disposition)
    for state in tpuloop.Engine(config()).steps():
        if state.step == 4:
            os.kill(os.getpid(), signal.SIGHUP)


@pytest.mark.core
@pytest.mark.parametrize(("nohup", "code", "step"), [(False, 129, 4), (True, 0, 12)])
def test_sighup_saves_and_stops_unless_it_is_ignored(nohup, code, step):
    child = Child(functools.partial(hang_up, signal.SIG_IGN if nohup else signal.SIG_DFL))
    assert child.wait().code == code and saved_steps() == [step]


@pytest.mark.core
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_outlives_a_break_from_steps(number):
    def work():
        for _ in tpuloop.Engine(config()).steps():
            os.kill(os.getpid(), number)
            break

    result = Child(work).wait()
    assert result.code == 128 + number and tpuloop.load("run")["step"] == 1


@pytest.mark.core
def test_sigterm_ends_a_process_that_never_takes_the_next_step():
    def work():
        steps = tpuloop.Engine(config(parallel__timeout_s=2)).steps()
        next(steps)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)

    result = Child(work).wait(60)
    assert result.code == 143 and "had SIGTERM" in result.err and "over steps()" in result.err


@pytest.mark.core
@pytest.mark.parametrize("elsewhere", [False, True])
def test_handlers_come_back_however_loops_are_closed(elsewhere):
    def work():
        loops = [tpuloop.Engine(config(run_dir=name)).steps() for name in "ab"]
        for loop in loops:
            next(loop)
        for loop in loops:
            closer = threading.Thread(target=loop.close)
            (closer.start(), closer.join()) if elsewhere else loop.close()
        os.kill(os.getpid(), signal.SIGTERM)

    assert Child(work).wait().code == -signal.SIGTERM


# Ranks


class SlowToBuild(jobs.Job):
    def build_model(self):
        time.sleep(6 * (self.rank == 0))
        return super().build_model()


class NeverArrives(jobs.Job):
    def setup(self):
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        torch.distributed.barrier()


def test_a_rank_may_take_any_time_to_build():
    name = job(engine="test_beside_training.SlowToBuild", parallel__timeout_s=4)
    harness.on_ranks(2, "train", name).ok()


def test_the_wait_for_a_rank_that_froze_while_building_is_timed():
    name = job(engine="test_beside_training.NeverArrives", parallel__timeout_s=2)
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": harness.free_port()}
    ranks = [harness.start("train", name, env={**env, "RANK": rank}) for rank in range(2)]
    result = ranks[0].wait(60)
    assert result.code == 175 and "rank 1 did not answer" in result.err


def torch_settings():
    backends = torch.backends
    return [
        torch.get_float32_matmul_precision(),
        backends.cuda.matmul.allow_tf32,
        *([backends.mkldnn.matmul.fp32_precision] if torch.__version__ >= "2.9" else []),
        backends.cudnn.allow_tf32,
        backends.cudnn.enabled,
        backends.mkldnn.enabled,
        backends.mkldnn.deterministic,
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        backends.cuda.flash_sdp_enabled(),
        backends.mha.get_fastpath_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        (torch.tensor(1e-30) * 1e-10).item(),
    ]


class ComparesSettings(jobs.Job):
    def setup(self):
        assert torch_settings() == self.callers

    def after_step(self):
        if self.rank == 0 and self.state.step == 3:
            os.killpg(0, signal.SIGHUP)
        print("unread", flush=True)


def launch_with_other_settings():
    before, backends = torch_settings(), torch.backends
    torch.set_float32_matmul_precision("medium")
    backends.cudnn.allow_tf32 = backends.cudnn.enabled = backends.mkldnn.enabled = False
    backends.mkldnn.deterministic = True
    backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    backends.cuda.enable_flash_sdp(False)
    backends.mha.set_fastpath_enabled(False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_flush_denormal(True)
    engine = ComparesSettings(config(parallel__processes=2))
    engine.callers = torch_settings()
    assert all(old != new for old, new in zip(before, engine.callers, strict=True))
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    spoil_output("dead terminal", [1])
    engine.fit()


@pytest.mark.core
def test_ranks_have_the_callers_settings_and_save_when_its_terminal_goes():
    result = Child(launch_with_other_settings).wait()
    assert result.code == 129 and saved_steps() == [3], result.err


@pytest.mark.xla
def test_xla_trains_after_a_backward_pass_on_the_cpu():
    def work():
        torch.ones(1, requires_grad=True).sum().backward()
        plain = {"model__dropout": 0.0, "train__steps": 3, "data__eval": None}
        for device in ("cpu", "xla"):
            fit(run_dir=device, device=device, **plain)

    isolated(work)
    assert harness.losses("xla") == pytest.approx(harness.losses("cpu"), rel=1e-4)
