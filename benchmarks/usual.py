"""Time per step as people really run it: with dropout, logs, hooks and the default workers."""

import statistics

from steps import race, ratio


def measure():
    hooks = ["usual_steps", "usual_after_step"]
    names = ["hand_logged", "usual_traced", "usual_refused", *hooks]
    times = race("dropout", "xla", names)
    for name in hooks:
        what = f"XLA speed with compile, dropout MLP, {name.removeprefix('usual_')}"
        yield what, "hand-written", ratio(times["hand_logged"], times[name]), ">=", 6
    traced = times["usual_traced"]
    yield (
        "XLA time traced, dropout MLP",
        "hand-written",
        ratio(traced, times["hand_logged"]),
        "<=",
        1.05,
    )
    yield (
        "XLA time once replay is refused",
        "traced",
        ratio(times["usual_refused"], traced),
        "<=",
        1.05,
    )

    times = race("dropout", "cpu", ["hand_logged", "usual_traced"])
    slower = ratio(times["usual_traced"], times["hand_logged"])
    yield "CPU time, dropout MLP", "hand-written", slower, "<=", 1.2

    for workload in ("dropout", "jpeg"):
        counts = [f"workers_{count}" for count in (0, 1, 2, 4)]
        times = race(workload, "xla", ["workers_default", *counts])
        best = min(counts, key=lambda name: statistics.median(times[name]))
        speed = ratio(times[best], times["workers_default"])
        yield f"XLA speed with default workers, {workload}", f"the best ({best})", speed, ">=", 0.9

    times = race("llama", "xla", ["trainer", "tpuloop_compiled"])
    speed = ratio(times["trainer"], times["tpuloop_compiled"])
    yield "XLA speed with compile, Llama with LoRA", "Trainer", speed, ">=", 5

    times = race(
        "few", "xla", ["tpuloop_compiled", "tpuloop_compiled:many", "tpuloop_compiled:frozen"]
    )
    for name, target in (("many", 10), ("frozen", None)):
        slower = ratio(times[f"tpuloop_compiled:{name}"], times["tpuloop_compiled"])
        yield f"time of a replayed step with 10x the tensors, {name}", "few", slower, "<=", target
