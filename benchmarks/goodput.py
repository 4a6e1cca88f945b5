"""The share of wall time that goes to steps which are kept, while SIGKILL comes once a minute.

It takes hours. With GOODPUT_DIR, a later call keeps the results that are there already.
GOODPUT_KILLS shortens it, for a trial.
"""

import concurrent.futures
import itertools
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

TRAINERS = "tpuloop", "trainer", "lightning", "hand_written"
LOSSES = "imports", "restarts", "saves", "repeated steps"
KILLS, ENDLESS = int(os.environ.get("GOODPUT_KILLS", 30)), 10**8
PILOT_INTERVAL, PILOT_STEPS = 8, 60
AFTER_SAVE = 3  # steps that a save in the background may slow down


class Launch(NamedTuple):
    began: float
    imported: float
    ends: dict[int, float]  # of its steps
    digests: dict[int, str]  # of one layer, after each step
    ended: float
    status: int

    def durations(self):
        return {step: end - self.ends[step - 1] for step, end in list(self.ends.items())[1:]}


def lives(seed, count):
    """The seconds from each launch to its kill: one from each equal part of 30 to 80."""
    generator = random.Random(seed)
    parts = generator.sample(range(count), count)
    return [30 + 50 * (part + generator.random()) / count for part in parts]


def launch(name, folder, interval, steps, life=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "events").write_text("")
    script = Path(__file__).with_name("goodput_jobs.py")
    command = [sys.executable, script, name, folder, str(interval), str(steps)]
    began, env = time.monotonic(), {**os.environ, "OMP_NUM_THREADS": "1"}
    with (folder / "output").open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    try:
        process.wait(life)
    except subprocess.TimeoutExpired:
        process.kill()
    ended, status = time.monotonic(), process.wait()
    events = [line.split() for line in (folder / "events").read_text().splitlines()]
    ends = {int(step): float(when) for step, when, _ in events[1:]}
    digests = {int(step): digest for step, _, digest in events[1:]}
    return Launch(began, float(events[0][1]) if events else ended, ends, digests, ended, status)


def save_seconds(run, interval, last=math.inf):
    """For each save up to a step: how much longer than the launch's others the next steps took."""
    durations = run.durations()
    window = min(AFTER_SAVE, max(interval // 2, 1))
    calm = [took for step, took in durations.items() if (step - 1) % interval >= window]
    return [
        sum(durations[n] - statistics.fmean(calm) for n in range(step + 1, step + window + 1))
        for step in run.ends
        if calm and step % interval == 0 and step < last and step + window in durations
    ]


def best_interval(name, folder):
    """From a pilot's costs, by playing each interval through the kills of other seeds."""
    run = launch(name, folder, PILOT_INTERVAL, PILOT_STEPS)
    assert run.status == 0, (folder / "output").read_text()
    step_s = statistics.median(run.durations().values())
    cost_s = max(statistics.median(save_seconds(run, PILOT_INTERVAL)), 0)
    manifests = [json.loads(path.read_text()) for path in folder.glob("run/*/*/manifest.json")]
    behind_s = max((each["write_s"] for each in manifests), default=0)  # tpuloop's background write
    start_s = min(run.ends.values()) - run.began - step_s

    def kept(interval):
        cycle_s = max(interval * step_s, behind_s) + cost_s
        times = (life - start_s - behind_s for seed in range(1, 51) for life in lives(seed, 30))
        return sum(interval * (seconds // cycle_s) for seconds in times)

    shutil.rmtree(folder)
    return max(range(2, 100), key=kept)


def through_kills(name, folder):
    shutil.rmtree(folder, ignore_errors=True)
    interval, runs, repairs = best_interval(name, folder / "pilot"), [], 0

    def live(seconds, steps=ENDLESS):
        """A launch that fails on a half-written checkpoint has it deleted, as a person would."""
        nonlocal repairs
        while (run := launch(name, folder, interval, steps, seconds)).status > 0:
            newest = max((folder / "run").iterdir(), key=os.path.getmtime)
            shutil.rmtree(newest) if newest.is_dir() else newest.unlink()
            runs.append(run)
            repairs, seconds = repairs + 1, seconds and max(seconds - run.ended + run.began, 0)
        runs.append(run)

    for life in lives(0, KILLS):
        live(life)
    steps = max(step for run in runs for step in run.ends) + 1
    live(None, steps)  # it shows what the last kill has cost, and is not counted itself

    lost, kept_step = dict.fromkeys(LOSSES, 0.0), min(runs[-1].ends) - 1
    for run in reversed(runs[:-1]):
        lost["imports"] += run.imported - run.began
        step_s = statistics.median(run.durations().values() or [0])
        first_began = min(run.ends.values(), default=run.ended) - step_s
        lost["restarts"] += first_began - run.imported
        lost["saves"] += sum(save_seconds(run, interval, kept_step))
        # The last save that was kept took its time after its step had ended.
        last_save_s = statistics.fmean(save_seconds(run, interval) or [0]) * (kept_step in run.ends)
        lost["saves"] += last_save_s
        lost["repeated steps"] += run.ended - run.ends.get(kept_step, first_began) - last_save_s
        kept_step = min(run.ends, default=kept_step + 1) - 1
    starts = [min(run.ends) for run in runs if run.ends]
    digests = {step: digest for run in runs for step, digest in run.digests.items()}
    wall_s = sum(run.ended - run.began for run in runs[:-1])
    weights = (folder / "weights").read_text()
    shutil.rmtree(folder)
    return {"interval": interval, "steps": steps, "repairs": repairs, "weights": weights} | {
        "wall_s": wall_s,
        "lost": lost,
        "resumed": next((step, digests[step]) for step in starts if step > 1),
    }


def straight(name, folder, killed):
    """Whether it has the killed run's weights. Those that part at the first resume stay apart."""

    def run_to(steps):
        shutil.rmtree(folder, ignore_errors=True)
        run = launch(name, folder, ENDLESS, steps)
        assert run.status == 0, (folder / "output").read_text()
        weights = (folder / "weights").read_text()
        shutil.rmtree(folder)
        return run.digests[steps], weights

    step, digest = killed["resumed"]
    return run_to(step)[0] == digest and run_to(killed["steps"])[1] == killed["weights"]


def measure():
    root = Path(os.environ.get("GOODPUT_DIR") or os.environ["BENCH_SCRATCH"], f"{KILLS}-kills")

    def once(work, name, *arguments):
        file = root / f"{name}-{work.__name__}.json"
        if not file.exists():
            file.write_text(json.dumps(work(name, file.with_suffix(""), *arguments)))
        return json.loads(file.read_text())

    killed = {name: once(through_kills, name) for name in TRAINERS}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:  # these are not timed
        ends = pool.map(lambda name: once(straight, name, killed[name]), TRAINERS)

    columns = "trainer", "saves every", "goodput", *LOSSES, "repairs", "straight run's weights"
    print(f"\nSeconds lost to each of {KILLS} kills:\n| {' | '.join(columns)} |")
    print(*itertools.repeat("|", len(columns) + 1), sep="---")
    for (name, run), is_equal in zip(killed.items(), ends, strict=True):
        cells = [name, run["interval"], f"{1 - sum(run['lost'].values()) / run['wall_s']:.1%}"]
        cells += [f"{seconds / KILLS:.2f}" for seconds in run["lost"].values()]
        cells += [run["repairs"], "yes" if is_equal else "no"]
        print(f"| {' | '.join(map(str, cells))} |")

    lost = {
        name: sum(run["lost"].values()) - run["lost"]["imports"] for name, run in killed.items()
    }
    for name in TRAINERS[1:]:
        yield "time lost to kills, imports aside", name, lost["tpuloop"] / lost[name], "<=", 1
