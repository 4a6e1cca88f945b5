"""The user's trackers, from `log.to`. They exist on rank 0 only."""

import importlib.util
from typing import Any

from tpuloop.config import targets
from tpuloop.config.schema import Log
from tpuloop.errors import ConfigError


class Trackers:
    def __init__(self, config: Log) -> None:
        """Builds and checks them, so that a bad one is refused before run_dir changes."""
        if "tensorboard" in config.to and importlib.util.find_spec("tensorboard") is None:
            raise ConfigError("log.to: tensorboard is not installed: pip install tensorboard")
        self._trackers = []
        for number, node in enumerate(config.to):
            if node != "tensorboard":
                tracker = targets.build(node, f"log.to.{number}")
                if not callable(getattr(tracker, "log", None)):
                    raise ConfigError(f"log.to.{number} has no log(step, values) method")
                self._trackers.append(tracker)

    def call(self, method: str, *arguments: Any) -> None:
        for tracker in self._trackers:
            if hasattr(tracker, method):
                getattr(tracker, method)(*arguments)
