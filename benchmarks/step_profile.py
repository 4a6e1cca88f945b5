"""Where the time of usual.py's steps goes. A timer samples the innermost of tpuloop's functions."""

import collections
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time

WARM_UP, STEPS, SAMPLE_S = 300, 20_000, 0.00107
# The first pattern found in "file:function" names the part. torch's time counts for its caller.
PARTS = {
    "model and optimizer": ["defaults.py:", "base.py:backward", "step.py:optimizer_step"],
    "XLA's calls": ["xla/private.py:"],
    "samples and collate": [":sample", ":collate", ":noted", ":_gathered"],
    "seeding": ["seeding.py:"],
    "looking for changes": [
        "state.py:",
        "search.py:",
        "structure.py:",
        "early_exit.py:",
        "reads.py:",
    ],
    "replay": ["replay/", "optimizers.py:"],
    "logs": ["report/", "scalars.py:", "storage.py:"],
    "the rest": [""],
}


def profile(trainer, workload, device):
    if device == "cpu":  # as on a machine without torch_xla
        os.environ["USE_TORCH_XLA"], sys.modules["torch_xla"] = "0", None
    import contenders
    import workloads

    import tpuloop

    package, counts = os.path.dirname(tpuloop.__file__), collections.Counter()
    steps, began = itertools.count(), []

    def sample(_, frame):
        while frame.f_back and not frame.f_code.co_filename.startswith(package):
            frame = frame.f_back
        counts[f"{frame.f_code.co_filename}:{frame.f_code.co_name}"] += 1

    def turn():
        if (step := next(steps)) == WARM_UP:
            began.append(time.perf_counter())
            signal.signal(signal.SIGALRM, sample)
            signal.setitimer(signal.ITIMER_REAL, SAMPLE_S, SAMPLE_S)
        elif step == WARM_UP + STEPS:
            signal.setitimer(signal.ITIMER_REAL, 0)
            step_ms, parts = (time.perf_counter() - began[0]) / STEPS * 1e3, dict.fromkeys(PARTS, 0)
            for place, count in counts.items():
                parts[next(k for k, v in PARTS.items() if any(p in place for p in v))] += count
            shares = (f"{k} {n / counts.total():.0%}" for k, n in parts.items() if n)
            print(f"{step_ms:.2f} ms: {', '.join(shares)}", file=sys.__stdout__, flush=True)
            os._exit(0)

    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):
        getattr(contenders, trainer)(*workloads.build(workload), device, turn)


def measure():
    jobs = ("usual_fit", "cpu"), ("usual_traced", "cpu"), ("usual_steps", "xla")
    for (trainer, device), workload in itertools.product(jobs, ["dropout", "own"]):
        print(f"{trainer}, {workload} on {device}", end=", ", flush=True)
        subprocess.run([sys.executable, __file__, trainer, workload, device], check=True)
    return []


if __name__ == "__main__":
    profile(*sys.argv[1:])
