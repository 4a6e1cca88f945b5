"""A model trains in train mode, but for the frozen parts that were built in eval mode."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from tpuloop.errors import some
from tpuloop.process import NO_CONTEXT
from tpuloop.state import State, parameters_of


class Modes:
    """Make it while the model is as it was built."""

    def __init__(self, state: State, say: Callable[[str], None]) -> None:
        self._state, self._say = state, say
        self._parts = dict(_in_eval_mode(state.model, "")) if state.rules > 1 else {}
        self._frozen: list[str] = []
        self._chosen: dict[nn.Module, bool] = {}  # the modes that the latest hook has set

    def keep(self) -> None:
        """Put the parts that a build hook has frozen in eval mode. Optimizers tell which are."""
        before = self._frozen
        self.follow()
        for name in (name for name in self._frozen if name not in before):
            self._parts[name].eval()

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Goes around a hook, which may thaw a part and ask for eval mode all the same."""
        return self._noting_calls() if self._frozen else NO_CONTEXT

    @contextlib.contextmanager
    def _noting_calls(self) -> Iterator[None]:
        kind: Any = nn.Module
        original = kind.train

        def train(module: nn.Module, mode: bool = True) -> Any:
            self._chosen[module] = mode
            return original(module, mode)

        kind.train = train
        try:
            yield
        finally:
            kind.train = original

    def note(self) -> None:
        """Take the parts that are frozen now as those to follow, as after a restore."""
        optimizers = self._state.optimizers.values() if self._parts else ()
        trained = {p for each in optimizers for p in parameters_of(each) if p.requires_grad}
        self._frozen = [
            k for k, part in self._parts.items() if trained.isdisjoint(part.parameters())
        ]

    def follow(self) -> bool:
        """Put any part that has started to train in train mode. Returns whether one has."""
        before, chosen, self._chosen = self._frozen, self._chosen, {}
        self.note()
        if not (thawed := [name for name in before if name not in self._frozen]):
            return False
        for name in thawed:
            self._parts[name].train()
        for name in self._frozen:
            if any(name.startswith(f"{outer}.") for outer in thawed):
                self._parts[name].eval()
        for module in (module for name in thawed for module in self._parts[name].modules()):
            module.training = chosen.get(module, module.training)
        if self._state.step and (names := [k for k in thawed if self._parts[k].training]):
            self._say(f"In train mode from here on, since it now trains: {some(names)}")
        return True

    def kept(self) -> list[str]:
        """The names of the outermost frozen parts that are in eval mode."""
        names = [name for name in self._frozen if not self._parts[name].training]
        return [name for name in names if not any(name.startswith(f"{each}.") for each in names)]


def _in_eval_mode(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Those with tensors, whose parent is in train mode."""
    if hasattr(parent, "peft_config"):  # it wraps what from_pretrained has left in eval mode
        return
    for name, child in parent.named_children():
        tensors = itertools.chain(child.parameters(), child.buffers())
        if parent.training and not child.training and next(tensors, None) is not None:
            yield prefix + name, child
        yield from _in_eval_mode(child, f"{prefix}{name}.")
