"""The time and the memory that saving, loading and resuming take."""

import collections
import concurrent.futures
import contextlib
import io
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from steps import ratio
from torch import nn
from workloads import part

import tpuloop
from tpuloop.report.metrics import encode_row
from tpuloop.training.checkpointer import Checkpointer

ROUNDS = 9


class Heavy(tpuloop.Engine):
    """A tiny job that carries `params.mb` megabytes of weights, 4 MB to a tensor."""

    def build_dataset(self, split):
        return Zeros() if split == "train" else None

    def build_model(self):
        model = nn.Linear(8, 2)
        count = self.config.params["mb"] // 4
        model.ballast = nn.ParameterList(torch.randn(10**6) for _ in range(count))
        return model


class Zeros(torch.utils.data.Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return torch.zeros(8), 0


def heavy(folder, mb, kind=Heavy):
    return kind(
        {
            "run_dir": str(Path(folder, "run")),
            "device": "cpu",
            "data": {"batch_size": 32},
            "optimizer": {"_target_": "torch.optim.SGD"},
            "train": {"steps": 10**7},
            "checkpoint": {"keep_last": None},
            "params": {"mb": mb},
        }
    )


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def cold_load(load, path):
    """As on a machine that replaces another: in a new process, and not from the page cache."""
    for file in filter(Path.is_file, [Path(path), *Path(path).glob("*")]):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    time.sleep(4)  # memory that was just freed is quicker to get, and would favour a small load
    return timed(lambda: dict(load(path)))


def fill(mb):
    """What any load needs: as much fresh memory, written once."""
    time.sleep(4)
    return timed(lambda: [torch.ones(10**6) for _ in range(mb // 4)])


def save_and_load(folder, mb, rounds):
    """Seconds in each round, for tpuloop and for torch."""
    engine, plain = heavy(folder, mb), Path(folder, "plain.pt")
    times = collections.defaultdict(list)
    for state in engine.steps():
        saver, took, began = part(engine, Checkpointer), {}, time.process_time()
        took["stall"] = timed(lambda: saver.save(dict, lambda: None, int))  # noqa: B023
        took["commit"] = took["stall"] + timed(saver.wait)
        took["cpu"], began = time.process_time() - began, time.process_time()
        with plain.open("wb") as file:
            took["save"] = timed(lambda: torch.save(state.model.state_dict(), file))  # noqa: B023
            took["fsync"] = took["save"] + timed(lambda: (file.flush(), os.fsync(file.fileno())))
        took["torch_cpu"] = time.process_time() - began
        took["load"] = apart(cold_load, tpuloop.load, saver.latest)
        took["torch_load"] = apart(cold_load, torch.load, plain)
        took["fill"] = apart(fill, mb)
        plain.unlink()
        shutil.rmtree(saver.latest)
        os.sync()
        for name in took if state.step > 1 else ():  # the first save also allocates its buffers
            times[name].append(took[name])
        if state.step > rounds:
            return times


def resident(field):
    line = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if field in line
    )
    return int(line.split()[1]) * 1024


def extra_memory(folder, mb):
    """The peak above the built job, over the state's size. A second call resumes, and so loads."""

    class Measured(Heavy):
        def setup(self):
            Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
            self.before = resident("VmRSS")

    engine = heavy(folder, mb, Measured)
    resumes = Path(engine.config.run_dir).exists()
    for _ in engine.steps():
        peak = resident("VmHWM")  # for a resume, before the save at its stop
        engine.request_stop()
    return ((peak if resumes else resident("VmHWM")) - engine.before) / (mb * 1e6)


def resume_times(folder):
    """Launch to first step, from step 10 and from step 10^6 with its 10^5 rows of metrics."""
    folders = [Path(folder, name) for name in ("early", "late")]
    for path, step in zip(folders, (10, 10**6), strict=True):
        engine = heavy(path, 0)
        for state in engine.steps():
            for logged in range(10, step + 1, 10):
                state.history += encode_row(logged, {"train/loss": 1 / 3, "train/lr": 1 / 7})
            state.step, state.cursor.samples = step, step * 32
            engine.request_stop()
    return zip(
        *([timed(lambda p=p: apart(first_step, p)) for p in folders] for _ in range(ROUNDS)),
        strict=True,
    )


def first_step(folder):
    next(heavy(folder, 0).steps())


def quietly(work, *arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        return work(*arguments)


def apart(work, *arguments):
    """In a fresh process."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(quietly, work, *arguments).result()


def scratch():
    return tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_SCRATCH"))


def measure():
    with scratch() as folder:
        times = apart(save_and_load, folder, 300, ROUNDS)
    print("ms for 300 MB:", {name: round(statistics.median(t) * 1e3) for name, t in times.items()})
    yield (
        "stall for a 300 MB checkpoint",
        "torch.save",
        ratio(times["stall"], times["save"]),
        "<=",
        0.2,
    )
    yield (
        "time to a durable commit",
        "torch.save and fsync",
        ratio(times["commit"], times["fsync"]),
        "<=",
        1,
    )
    yield (
        "CPU time of a save",
        "torch.save and fsync",
        ratio(times["cpu"], times["torch_cpu"]),
        "<=",
        1,
    )
    yield "verified load", "torch.load", ratio(times["load"], times["torch_load"]), "<=", 1.25

    with scratch() as folder:
        large = apart(save_and_load, folder, 3000, 3)
    labels = {"fsync": "torch's commit", "torch_load": "torch's load", "fill": "filling memory"}
    for name in ("commit", "load", *labels):
        growth = statistics.median(large[name]) / statistics.median(times[name]) / 10
        what = f"{labels.get(name, name)}, time a byte at 3 GB"
        yield what, "at 300 MB", growth, "<=", 1.2 if name == "load" else None
    for mb in (300, 3000):
        with scratch() as folder:
            for action in ("saving", "loading"):
                yield (
                    f"extra memory {action} {mb} MB",
                    "the state's size",
                    apart(extra_memory, folder, mb),
                    "<=",
                    1.1,
                )

    with scratch() as folder:
        early, late = quietly(resume_times, folder)
    yield "launch to first step, at step 10^6", "at step 10", ratio(late, early), "<=", 1.1
