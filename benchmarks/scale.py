"""What a save costs as a run grows, and what it costs on XLA."""

from pathlib import Path

from checkpoints import Heavy, apart, heavy, resident, scratch, timed
from steps import ratio
from workloads import part

from tpuloop.backends.base import Backend
from tpuloop.report.metrics import encode_row
from tpuloop.training.checkpointer import Checkpointer

ROUNDS, XLA_MB = 41, 600


def saves(folder, kept, rows):
    """The seconds to commit and prune each save, once the run has so many checkpoints and rows."""
    engine = heavy(folder, 0)
    for state in engine.steps():
        for _ in range(rows // kept if state.step <= kept else 100):
            state.history += encode_row(state.step, {"train/loss": 1 / 3, "train/lr": 1 / 7})
        saver = part(engine, Checkpointer)
        seconds = timed(lambda: (saver.save(dict, lambda: None, int), saver.wait()))  # noqa: B023
        if state.step > kept:
            yield seconds


def growth(folder):
    runs = [saves(f"{folder}/{kept}", kept, 1000 * kept) for kept in (100, 1000)]
    times = [[next(run)] for run in runs]
    files = [Path(folder, str(kept)).rglob("*") for kept in (100, 1000)]
    small, large = (sum(path.stat().st_size for path in each if path.is_file()) for each in files)
    for _ in range(ROUNDS):
        for run, seconds in zip(runs, times, strict=True):
            seconds.append(next(run))
    for run in reversed(runs):
        run.close()
    return ratio(times[1], times[0]), large / small


def on_xla(folder):
    import torch_xla.core.xla_model as xm

    engine = Heavy(
        heavy(folder, XLA_MB).config.model_dump(), "device=xla", "checkpoint.keep_last=1"
    )
    stalls, fetches, theirs = [], [], []
    for state in engine.steps():
        saver = part(engine, Checkpointer)
        xm.wait_device_ops()
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        before = resident("VmRSS")
        stalls.append(timed(lambda: saver.save(dict, lambda: None, int)))  # noqa: B023
        saver.wait()
        if state.step == 1:
            memory = (resident("VmHWM") - before) / (XLA_MB * 1e6)
        fetch = part(engine, Backend).device.read
        fetches.append(timed(lambda: [len(fetch([t])) for t in state.tensors()]))  # noqa: B023
        theirs.append(timed(lambda: xm.save(state.model.state_dict(), f"{folder}/plain.pt")))  # noqa: B023
        Path(folder, "plain.pt").unlink()
        if state.step > 7:
            return ratio(stalls[1:], theirs[1:]), ratio(fetches[1:], theirs[1:]), memory


def measure():
    with scratch() as folder:
        time, disk = apart(growth, folder)
    late, early = "at 1,000 checkpoints and 10^6 rows", "at 100 and 10^5"
    yield f"time of a save {late}", early, time, "<=", 1.5
    yield f"disk use {late}", early, disk, "<=", 10.5
    with scratch() as folder:
        stall, fetch, memory = apart(on_xla, folder)
    yield "stall of a save on XLA", "xm.save", stall, "<=", 0.3
    yield "XLA's own fetch of those tensors", "xm.save", fetch, "", None
    yield "the save's extra host memory", "the state's size", memory, "<=", 1.2
