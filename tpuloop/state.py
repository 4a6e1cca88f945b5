"""The one owner of everything that changes in a run. What is in it is saved; nothing else is."""

from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from tpuloop.errors import ConfigError

T = TypeVar("T")

_RESERVED = ("step", "model", "optimizer", "scheduler")


class State:
    model: nn.Module  # the user's own module, never a wrapper
    optimizer: Optimizer

    def __init__(self) -> None:
        self.step = 0  # optimizer steps taken
        self.samples = 0  # samples trained on, which is the position in the data
        self.metrics: dict[str, float] = {}  # of the last eval, as in metrics.jsonl
        self.scheduler: Any = None
        self._epoch_size: int | None = None
        self._epoch = 0  # of a stream, which has no size
        self._tracked: dict[str, Any] = {}
        self._per_rank: set[str] = set()
        self._building = False

    @property
    def epoch(self) -> int:
        """Whole epochs trained."""
        return self.samples // self._epoch_size if self._epoch_size else self._epoch

    def track(self, name: str, obj: T, per_rank: bool = False) -> T:
        """Save and restore `obj`, through its `state_dict` and `load_state_dict`. Returns `obj`.

        Its state must be equal on all ranks, unless it is tracked `per_rank`.
        """
        if not self._building:
            raise ConfigError(f"track({name!r}) belongs in setup(), so that a resume restores it")
        if name in _RESERVED or name in self._tracked:
            raise ConfigError(f"cannot track {name!r}: that name is taken")
        for method in ("state_dict", "load_state_dict"):
            if not callable(getattr(obj, method, None)):
                raise ConfigError(f"cannot track {name!r}: {type(obj).__name__} has no {method}()")
        self._tracked[name] = obj
        if per_rank:
            self._per_rank.add(name)
        return obj

    def _objects(self) -> dict[str, Any]:
        """Everything with a state_dict, by its name in a checkpoint."""
        main = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return {name: obj for name, obj in main.items() if obj is not None} | self._tracked

    def __repr__(self) -> str:
        return f"State(step={self.step}, epoch={self.epoch}, metrics={self.metrics})"
