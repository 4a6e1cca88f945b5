"""Workers hold copies of the data. Compare the original, to tell when those are out of date."""

from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from tpuloop import values
from tpuloop.data.generators import search_data
from tpuloop.guard import Guard
from tpuloop.search import Found, Search, roots
from tpuloop.state import Cursor, State

_HOOKS = "update", "loss", "before_optimizer_step", "after_step", "metrics", "summarize"
_SLOWEST_LOOK_S, _SLOW_LOOKS = 0.1, 3  # beyond the time to make a batch, and so many in a row


class Copies:
    """Make it when the copies are taken. Large parts are compared only if a hook names them."""

    def __init__(self, data: dict[str, Any], engine: Any) -> None:
        named = {values.memory_of(each.value) for each in search_hooks(engine).found.values()}
        self.large: list[str] = []
        self._slow_looks = 0

        def in_full(found: Found) -> bool:
            if is_named := values.memory_of(found.value) in named:
                self.large.append(found.path)
            return is_named

        self._guard = Guard(search_data(data, generators=False), in_full)

    def changed(self) -> str | None:
        """The path of something that has changed since."""
        return None if self._guard.holds() else next(self._guard.changes(), [None])[0]

    def is_too_slow(self, extra_s: float) -> bool:
        """Given how much longer a look has taken than making a batch does."""
        self._slow_looks = self._slow_looks + 1 if extra_s > _SLOWEST_LOOK_S else 0
        return bool(self.large) and self._slow_looks >= _SLOW_LOOKS


def search_hooks(engine: Any) -> Search:
    """What the hooks that run during training can reach by the names in their code."""

    def by_name(found: Found) -> bool:
        obj, module = found.value, type(found.value).__module__
        return (
            isinstance(obj, Dataset)
            or obj is engine
            or module.startswith("tpuloop.")
            or values.is_users(module)
        )

    return Search(roots({"self": engine}), _HOOKS, by_name, skip=lambda v: isinstance(v, State))


def tracked_by(data: dict[str, Any], state: State) -> dict[str, Any]:
    """The tracked objects that share a part with the data, so that making a batch may change."""
    in_data = _parts(search_data(data))

    def shares(name: str, obj: Any) -> bool:
        if state.dataset_length is None and obj is data.get("data.train"):
            return False  # a stream's state travels with its batches
        if id(obj) in in_data or isinstance(obj, nn.Module | Optimizer | LRScheduler | Cursor):
            return id(obj) in in_data
        return not in_data.isdisjoint(_parts(search_data({name: obj})))

    return {name: obj for name, obj in state.tracked.items() if shares(name, obj)}


def _parts(search: Search) -> set[int]:
    code = type, ModuleType, FunctionType
    return {key for key, found in search.found.items() if not isinstance(found.value, code)}
