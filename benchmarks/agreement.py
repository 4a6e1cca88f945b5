"""What it costs ranks to agree, at each step, on saving and stopping."""

import statistics
import time
from pathlib import Path

from checkpoints import Heavy, heavy, quietly, scratch
from workloads import part

from tpuloop.distributed.control import Control

CALLS = 2000


class Agreeing(Heavy):
    def after_step(self):
        control, times = part(self, Control), []
        for _ in range(CALLS):
            began = time.perf_counter()
            control.agree()
            times.append(time.perf_counter() - began)
        Path(self.config.run_dir, f"seconds-{self.rank}").write_text(str(statistics.median(times)))
        self.request_stop()


def measure():
    with scratch() as folder:
        config = heavy(folder, 0).config.model_dump()
        quietly(Agreeing(config, "parallel.processes=2").fit)
        seconds = float(Path(folder, "run/seconds-0").read_text())
    yield "agreement of 2 ranks, ms a step", "", seconds * 1e3, "", None
