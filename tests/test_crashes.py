"""No instant of a save or a prune is a bad one to die at."""

import builtins
import contextlib
import itertools
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import storm
from harness import assert_same, checkpoints, fit, job, losses, on_ranks, saved_steps
from test_damage import WithTokenizer

import tpuloop
from tpuloop.checkpoint.storage import Disk
from tpuloop.cli import main


class Frozen(WithTokenizer):
    """Copies the run folder as a kill would leave it, around each of the writer's system calls.

    A copy is what the next launch would find, and one run yields every such instant.
    """

    def setup(self):
        numbers = itertools.count()

        def freeze():
            if threading.current_thread().name == "tpuloop-writer":
                with contextlib.suppress(shutil.Error):  # the other rank may be writing
                    shutil.copytree("run", f"instants/{self.rank}-{next(numbers):03}")

        def around(call):
            def wrapped(*arguments, **keywords):
                freeze()
                return call(*arguments, **keywords)

            return wrapped

        for name in ("fsync", "replace", "unlink", "rmdir"):
            setattr(os, name, around(getattr(os, name)))
        real_open = builtins.open

        def torn(path, mode="r", *arguments, **keywords):
            """Each file is first seen with only a few bytes in it."""
            file = real_open(path, mode, *arguments, **keywords)
            if mode in ("wb", "xb") and Path(path).is_relative_to(Path("run").absolute()):
                os.pwrite(file.fileno(), b"torn!", 0)
                freeze()
                file.truncate(0)
            return file

        builtins.open = torn


@pytest.mark.parametrize("ranks", [1, 2])
def test_after_any_storage_operation_the_next_launch_resumes_from_a_whole_checkpoint(ranks, capsys):
    changes = {"checkpoint": {"every_steps": 2, "keep_last": 1}, "model__dropout": 0.0}
    name = job(engine="test_crashes.Frozen", parallel__shard=ranks > 1, **changes)
    changes["engine"] = "test_damage.WithTokenizer"
    on_ranks(ranks, "train", name, "train.steps=4").ok()
    fit("run_dir=straight", "train.steps=4", **changes)

    resumed_at = []
    for instant in sorted(Path("instants").iterdir())[::ranks]:
        committed = saved_steps(instant)
        assert main(["inspect", str(instant)]) == 0, instant
        capsys.readouterr()
        fit(f"run_dir={instant}", "train.steps=4", **changes)
        out, err = capsys.readouterr()
        assert "damaged" not in err and (
            not committed or f"Resumed at step {committed[-1]} " in out
        )
        assert_same(
            tpuloop.load(instant)["model"], tpuloop.load("straight")["model"], rtol=0, atol=1e-5
        )
        assert losses(instant) == pytest.approx(losses("straight"), abs=1e-5)
        if instant.name.startswith("0-"):
            resumed_at.append(max(committed, default=0))
        fit(f"run_dir={instant}", "train.steps=5", **changes)
        assert list((instant / "checkpoints").iterdir()) == checkpoints(instant)[-1:]
    assert resumed_at == sorted(resumed_at) and set(resumed_at) == {0, 2, 4}
    assert len(resumed_at) > 40 / ranks


class DiesWriting(WithTokenizer):
    def setup(self):
        write = Disk.write

        def dying(disk, path, chunks):
            if self.rank == 1 and "step-00000004" in path and os.environ.get("FAULT") == "write":
                os.kill(os.getpid(), signal.SIGKILL)
            write(disk, path, chunks)

        Disk.write = dying


def test_a_rank_that_dies_while_writing_prevents_the_commit():
    name = job(engine="test_crashes.DiesWriting", parallel__shard=True)
    assert on_ranks(2, "train", name, "checkpoint.every_steps=2", env={"FAULT": "write"}).code != 0
    assert saved_steps() == [2]


@pytest.mark.core
def test_a_short_kill_storm_ends_bit_identical():
    assert storm.weather("cpu", kills=5, seed=0) >= 5
