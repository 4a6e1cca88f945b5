"""A model trains in train mode, but for the frozen parts that were built in eval mode."""

import itertools
from collections.abc import Iterator

from torch import nn

from tpuloop.state import State, parameters_of


class Modes:
    """Make it while the model is as it was built."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._parts = dict(_in_eval_mode(state.model, "")) if state.rules > 1 else {}
        self._frozen: list[str] = []

    def keep(self) -> None:
        """Once there is an optimizer, which tells what is trained."""
        self.note()
        for name in self._frozen:
            self._parts[name].eval()

    def note(self) -> None:
        """Take the parts that are frozen now as those to follow, as after a restore."""
        optimizers = self._state.optimizers.values() if self._parts else ()
        trained = {p for each in optimizers for p in parameters_of(each) if p.requires_grad}
        self._frozen = [
            k for k, part in self._parts.items() if trained.isdisjoint(part.parameters())
        ]

    def follow(self) -> bool:
        """Put any part that has started to train in train mode. Returns whether one has."""
        before = self._frozen
        self.note()
        if not (thawed := [name for name in before if name not in self._frozen]):
            return False
        for name in thawed:
            self._parts[name].train()
        for name in self._frozen:
            if any(name.startswith(f"{outer}.") for outer in thawed):
                self._parts[name].eval()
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
