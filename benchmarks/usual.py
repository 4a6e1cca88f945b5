"""Time per step as people really run it: with dropout, logs, hooks and the default workers."""

import statistics

from steps import race, ratio

DATA = {"dropout": "a TensorDataset", "own": "a dataset of one's own"}


def with_hooks(workload, data):
    hooks = {"usual_steps": "steps()", "usual_after_step": "after_step"}
    times = race(workload, "xla", ["hand_logged", "usual_traced", "usual_refused", *hooks])
    hand, traced = times["hand_logged"], times["usual_traced"]
    for name, hook in hooks.items():
        yield (
            f"XLA speed replayed, {hook}, {data}",
            "hand-written",
            ratio(hand, times[name]),
            ">=",
            8,
        )
    yield f"XLA time traced, {data}", "hand-written", ratio(traced, hand), "<=", 1.05
    refused = ratio(times["usual_refused"], traced)
    yield f"XLA time once replay is refused, {data}", "traced", refused, "<=", 1.05

    times = race(workload, "cpu", ["hand_logged", "usual_traced", "usual_fit"])
    for name, hook in {"usual_traced": "steps()", "usual_fit": "after_step"}.items():
        slower = ratio(times[name], times["hand_logged"])
        yield f"CPU time, {hook}, {data}", "hand-written", slower, "<=", 1.05


def measure():
    for workload, data in DATA.items():
        yield from with_hooks(workload, data)

    for workload in ("own", "jpeg"):
        counts = [f"workers_{count}" for count in (0, 1, 2, 4)]
        times = race(workload, "xla", ["workers_default", *counts], ahead=20)
        best = min(counts, key=lambda name: statistics.median(times[name]))
        speed = ratio(times[best], times["workers_default"])
        yield f"XLA speed with default workers, {workload}", f"the best ({best})", speed, ">=", 0.9

    times = race("llama", "xla", ["trainer", "tpuloop_compiled"])
    speed = ratio(times["trainer"], times["tpuloop_compiled"])
    yield "XLA speed replayed, Llama with LoRA", "Trainer", speed, ">=", 5

    times = race("deep_llama", "xla", ["tpuloop_compiled", "usual_after_step"])
    slower = ratio(times["usual_after_step"], times["tpuloop_compiled"])
    yield "XLA time replayed, 32-layer Llama with after_step", "with no hook", slower, "", None

    targets = {
        "tpuloop_compiled:many": 10,
        "tpuloop_compiled:frozen": None,
        "graph_alone:many": None,
    }
    times = race("few", "xla", ["tpuloop_compiled", "graph_alone", *targets])
    for name, target in targets.items():
        slower = ratio(times[name], times[name.partition(":")[0]])
        yield f"time of a step with 10x the tensors, {name}", "few", slower, "<=", target
    few, many = (
        statistics.median(times[f"tpuloop_compiled{size}"])
        - statistics.median(times[f"graph_alone{size}"])
        for size in ("", ":many")
    )
    yield "time of a step with 10x the tensors, less XLA's graph", "few", many / few, "", None
