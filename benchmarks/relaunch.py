"""The time from a relaunch's imports to the end of its first step, with and without the cache."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAIRS = 3


def first_step(device, folder, cache):
    import torch._dynamo  # noqa: F401
    import workloads
    from contenders import settings

    import tpuloop.engine

    began = time.perf_counter()
    model, data, batch = workloads.build("transformer")
    config = settings(model, data, batch, device, compiled=True) | {"run_dir": f"{folder}/run"}
    for state in tpuloop.Engine(config, f"train.compile_cache={cache}").steps():
        next(state.model.parameters()).cpu()
        Path(folder, "seconds").write_text(str(time.perf_counter() - began))
        break


def seconds(device, folder, cache):
    """On a machine that is new but for the run folder and the default cache."""
    python = os.environ["TPULOOP_TORCHTPU_PYTHON"] if device == "tpu" else sys.executable
    with tempfile.TemporaryDirectory() as temporary:
        env = {**os.environ, "TMPDIR": temporary, "XDG_CACHE_HOME": f"{folder}/cache"}
        env.pop("TORCHINDUCTOR_CACHE_DIR", None)
        env |= {"RIG_CHIPS": "1"} if device == "tpu" else {}  # see tests/rig
        subprocess.run(
            [python, __file__, device, folder, cache],
            env=env,
            check=True,
            capture_output=True,
            timeout=1800,
        )
    return float(Path(folder, "seconds").read_text())


def measure():
    from steps import ratio

    for device, name, target in [("tpu", "TorchTPU", 2), ("cpu", "Inductor", None)]:
        with tempfile.TemporaryDirectory(dir=os.environ["BENCH_SCRATCH"]) as folder:
            seconds(device, folder, "auto")
            pairs = [
                [seconds(device, folder, cache) for cache in ("null", "auto")] for _ in range(PAIRS)
            ]
        print(f"seconds to a first step on {name}, without and with the cache: {pairs}", flush=True)
        speed = ratio(*zip(*pairs, strict=True))
        yield f"speed of a relaunch on {name}", "without the cache", speed, ">=", target


if __name__ == "__main__":
    first_step(*sys.argv[1:])
