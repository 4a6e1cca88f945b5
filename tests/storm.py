"""SIGKILL a run at seeded random times until it finishes, and compare it with a straight run.

`make storm` runs the long one. test_crashes.py runs a short one.
"""

import contextlib
import os
import random
import signal
import sys
import tempfile
import time

from harness import assert_same_run, cli, job, rows, start

LAYOUTS = {
    "cpu": ["data.workers=1"],
    "xla": ["device=xla", "data.workers=1"],
    "2 ranks": ["parallel.processes=2"],
}
STEPS_A_KILL = 8


def weather(layout, kills, seed):
    """Returns the number of kills that it took."""
    changes = {"checkpoint": {"every_steps": 2, "keep_last": 2}, "eval__every_steps": 5}
    name = job(model__norm=True, train__steps=STEPS_A_KILL * kills, **changes)
    command = "train", name, *LAYOUTS[layout]
    cli(*command, "run_dir=straight").ok()

    chance, done = random.Random(seed), 0
    while True:
        child = start(*command)
        # Launches are mostly imports, so count from a sign of life: start-up, or some steps.
        lines = chance.choice([0, *range(1, STEPS_A_KILL)])
        delay = chance.uniform(0, 0.5 if lines == 0 else 0.02)
        while child.process.is_alive() and child.text().count(": loss") < lines:
            time.sleep(0.001)
        time.sleep(delay)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        result = child.wait()
        assert "damaged" not in result.err, result.err
        if result.code != -signal.SIGKILL:
            break
        done += 1
    result.ok()
    assert_same_run("straight", "run")
    assert rows() == rows("straight")
    return done


if __name__ == "__main__":
    for layout in sys.argv[1:] or LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            print(f"{layout}: bit-identical after {weather(layout, 40, seed=1)} kills", flush=True)
