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

from harness import ROOT, TIMEOUT, assert_same_run, cli, job, rows, start

LAYOUTS = {
    "cpu": ["data.workers=1"],
    "xla": ["device=xla", "data.workers=1"],
    "2 ranks": ["parallel.processes=2"],
}
STEPS_A_KILL = 8
LONG = {"cpu": 60, "xla": 20, "2 ranks": 20}  # kills at the least


def weather(layout, kills, seed):
    """Returns the number of kills that it took."""
    changes = {"checkpoint": {"every_steps": 2, "keep_last": 2}, "eval__every_steps": 5}
    name = job(model__norm=True, train__steps=STEPS_A_KILL * kills, **changes)
    return storm(["train", name, *LAYOUTS[layout]], seed)


def poisoned_pretraining(*overrides, seed=1, steps_a_kill=40):
    """examples/pretrain.py, with about one batch in twenty spoilt."""
    engine = "engine=poisoned.Poisoned", "params.poison_every=640", "run_dir=run", "device=cpu"
    often = "log.every_steps=1", "checkpoint.every_steps=10"
    config = ROOT / "examples/pretrain.yaml"
    return storm(["train", config, *engine, *often, *overrides], seed, steps_a_kill)


def storm(command, seed, steps_a_kill=STEPS_A_KILL):
    cli(*command, "run_dir=straight").ok()

    chance, done, start_up_s = random.Random(seed), 0, 0.5
    while True:
        child, began = start(*command), time.monotonic()
        # Launches are mostly start-up, so aim at that only sometimes, and otherwise count steps.
        lines = chance.randrange(steps_a_kill)
        while child.process.is_alive() and child.text().count(": loss") < lines:
            time.sleep(0.001)
            assert time.monotonic() < began + TIMEOUT
        start_up_s = time.monotonic() - began if lines else start_up_s
        time.sleep(chance.uniform(0, 0.02 if lines else start_up_s))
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
    for layout in sys.argv[1:] or [*LAYOUTS, "pretrain"]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            if layout == "pretrain":
                kills, (*_, train, scores) = poisoned_pretraining(), rows()
                print(f"pretrain: bit-identical after {kills} kills\n{train}\n{scores}")
                continue
            kills = weather(layout, LONG[layout], seed=1)
            print(
                f"{layout}: {STEPS_A_KILL * LONG[layout]} steps, bit-identical after {kills} kills"
            )
