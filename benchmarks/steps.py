"""Time per step. Live processes take short turns, because the machine's speed drifts."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, TURN_S, WARM_UP_STEPS = 21, 0.4, 8
SETTLING_STEPS = 40  # the default workers are chosen by then


class Contender:
    def __init__(self, name, workload, device):
        name, _, own_workload = name.partition(":")
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed with the contender)
        command = [
            os.environ["TPULOOP_TORCHTPU_PYTHON"] if device == "tpu" else sys.executable,
            Path(__file__).with_name("contenders.py"),
            name,
            own_workload or workload,
            device,
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        env = {**os.environ, "RIG_CHIPS": "1"} if device == "tpu" else None  # see tests/rig
        self.process = subprocess.Popen(command, text=True, bufsize=1, env=env, **pipes)

    def warm_up(self):
        self.answer()
        self.turn(WARM_UP_STEPS)
        self.steps = max(3, round(TURN_S / self.turn(WARM_UP_STEPS)))
        self.steps = max(3, round(TURN_S / self.turn(max(self.steps, SETTLING_STEPS))))

    def turn(self, steps):
        print(steps, file=self.process.stdin)
        return self.answer() / steps

    def answer(self):
        line = self.process.stdout.readline()
        if not line:
            self.errors.seek(0)
            raise ChildProcessError(self.errors.read().strip().rpartition("\n")[2][:120])
        return float(line)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.errors.close()


def race(workload, device, names, ahead=0):
    """Seconds a step in each round, by trainer. One that will not run is reported and left out.

    Workers make batches between turns. Each turn first uses up `ahead` of those, untimed.
    """
    with contextlib.ExitStack() as stack:
        running = {}
        for name in names:
            contender = stack.enter_context(contextlib.closing(Contender(name, workload, device)))
            try:
                contender.warm_up()
                running[name] = contender
            except ChildProcessError as error:
                print(f"{name} would not run {workload} on {device}: {error}")
        times = {name: [] for name in running}
        for _ in range(ROUNDS * 2 // 3 if ahead else ROUNDS):
            for name, contender in running.items():
                if ahead:
                    time.sleep(TURN_S)  # for the last one's workers to come to rest
                    contender.turn(ahead)
                times[name].append(contender.turn(max(contender.steps, ahead)))
    shown = ", ".join(f"{name} {statistics.median(t) * 1e3:.3g}" for name, t in times.items())
    print(f"ms a step, {workload} on {device}: {shown}", flush=True)
    return times


def ratio(first, second):
    """The median of the paired ratios."""
    return statistics.median(a / b for a, b in zip(first, second, strict=True))


def measure():
    peers = ["openxla", "accelerate", "trainer"]
    for workload, over_hand, over_peers in [("mlp", 8, 3.5), ("transformer", 12, 5)]:
        times = race(workload, "xla", ["hand_written", "tpuloop_plain", "tpuloop_compiled", *peers])
        hand, compiled = times["hand_written"], times["tpuloop_compiled"]
        yield (
            f"XLA speed with compile, {workload}",
            "hand-written",
            ratio(hand, compiled),
            ">=",
            over_hand,
        )
        if ran := [name for name in peers if name in times]:
            best = min(ran, key=lambda name: statistics.median(times[name]))
            yield (
                f"XLA speed with compile, {workload}",
                f"best peer ({best})",
                ratio(times[best], compiled),
                ">=",
                over_peers,
            )
        yield (
            f"XLA time without compile, {workload}",
            "hand-written",
            ratio(times["tpuloop_plain"], hand),
            "<=",
            1.05,
        )

    times = race("wide", "xla", ["hand_written", "tpuloop_compiled"])
    yield (
        "XLA time with compile, compute-bound",
        "hand-written",
        ratio(times["tpuloop_compiled"], times["hand_written"]),
        "<=",
        1.05,
    )

    times = race("mlp", "cpu", ["hand_written", "tpuloop_plain", "lightning", "trainer"])
    for name, target in [("hand_written", 1.25), ("lightning", 1), ("trainer", 1)]:
        if name in times:
            yield (
                "CPU time, mlp",
                name.replace("_", "-"),
                ratio(times["tpuloop_plain"], times[name]),
                "<=",
                target,
            )
