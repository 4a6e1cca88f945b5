"""Time per step on the real TorchTPU, whose chip is XLA's CPU plugin."""

from steps import race, ratio


def measure():
    for workload, least, most in [("mlp", None, None), ("transformer", 1.5, 1.1)]:
        times = race(workload, "tpu", ["hand_written", "tpuloop_plain", "tpuloop_compiled"])
        hand, plain, compiled = times.values()
        what = "TorchTPU {}, " + workload
        yield what.format("speed with compile"), "hand-written", ratio(hand, compiled), ">=", least
        yield what.format("time without compile"), "hand-written", ratio(plain, hand), "<=", most
