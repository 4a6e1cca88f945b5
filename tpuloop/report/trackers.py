"""The user's trackers. One that raises or hangs gets a warning, and the run goes on."""

import traceback
from collections.abc import Mapping
from typing import Any

from tpuloop.distributed.watchdog import Overdue, Watchdog
from tpuloop.process import warn


class Tracker:
    """Calls one on the loop's own thread: many keep their run, or a connection, per thread."""

    def __init__(self, target: Any, watchdog: Watchdog) -> None:
        self._target, self._watchdog = target, watchdog
        self._failed: set[str] = set()
        self._hung = False

    def start(self, step: int) -> None:
        self._call("start", step)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        self._call("log", step, dict(values))  # a copy, which it may change

    def close(self) -> None:
        self._call("close")

    def _call(self, method: str, *arguments: Any) -> None:
        if self._hung or not hasattr(self._target, method):
            return
        name = f"the tracker's {type(self._target).__name__}.{method}()"
        try:
            with self._watchdog.optional(delays_save=method != "close"):
                getattr(self._target, method)(*arguments)
        except Overdue:
            self._hung = True
            warn(f"{name} did not return, so this launch goes on without that tracker.")
        except Exception as error:
            if method not in self._failed:
                self._failed.add(method)
                place = traceback.extract_tb(error.__traceback__)[-1]
                warn(
                    f"{name} raised {type(error).__name__}: {error} ({place.filename}, line "
                    f"{place.lineno}). The run goes on, and metrics.jsonl has every row. "
                    "Later failures of this call are not shown."
                )
