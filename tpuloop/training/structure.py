"""Changes to the objects themselves, which only the build hooks could make again."""

from collections.abc import Callable
from typing import Any

from torch import nn

from tpuloop.checkpoint.snapshot import state_of
from tpuloop.errors import Error, some
from tpuloop.state import State, parameters_of

_ADVICE = "Build it from the start, and have hooks only turn it on or off."


class Structure:
    def __init__(self, state: State, warn: Callable[[str], None]) -> None:
        """`warn` says each text once."""
        self._state, self._entries, self._warn = state, state.entries(), warn
        self._built, self._orphans = _describe(state), _orphans(state)
        self._seen = self._identities()

    def check(self, thorough: bool = False) -> None:
        """Raises if going on would train what cannot be restored. Cheap enough for each step."""
        state, seen = self._state, self._identities()
        if seen == self._seen and not thorough:
            return
        self._seen = seen
        if state.optimizer is not self._entries["optimizer"]:
            raise Error(
                "state.optimizer was replaced, which a resume could not restore. Change its "
                "param_groups, or track a second optimizer in setup()."
            )

        now = _describe(state)
        changed = [key for key in {**self._built, **now} if self._built.get(key) != now.get(key)]
        trained = {id(p) for each in state.optimizers.values() for p in parameters_of(each)}
        if new := [
            key for key, p in _named_parameters(state) if key in changed and id(p) in trained
        ]:
            raise Error(
                f"the run now trains {some(new)}, which the build hooks did not make in this "
                f"shape, so no resume could load it. {_ADVICE}"
            )

        problems = [f"hooks have added, removed or reshaped {some(changed)}"] if changed else []
        for name in ("model", "scheduler"):
            if getattr(state, name) is not self._entries.get(name):
                problems.append(f"state.{name} was replaced")
        for problem in problems:
            self._warn(f"{problem}, which a resume cannot restore. {_ADVICE}")
        for name in _orphans(state) - self._orphans:
            self._warn(
                f"{name} holds parameters that are no longer in the model, so their successors are "
                "not trained. Put the new ones in its param_groups."
            )

    def _identities(self) -> list[int]:
        state = self._state
        return list(map(id, [*state.entries().values(), *state.submodules, *state.parameters]))


def _saved_modules(state: State) -> dict[str, nn.Module]:
    return {name: obj for name, obj in state.entries().items() if isinstance(obj, nn.Module)}


def _named_parameters(state: State) -> list[tuple[str, nn.Parameter]]:
    return [
        pair for name, obj in _saved_modules(state).items() for pair in obj.named_parameters(name)
    ]


def _describe(state: State) -> dict[str, Any]:
    """Each saved tensor's name. A parameter also has its shape."""
    found: dict[str, Any] = {}
    for owner, module in _saved_modules(state).items():
        found |= {f"{owner}.{key}": "saved" for key in state_of(module)}
    return found | {name: (p.shape, p.dtype) for name, p in _named_parameters(state)}


def _orphans(state: State) -> set[str]:
    """The optimizers that have a parameter which is in no module."""
    known = {id(parameter) for _, parameter in _named_parameters(state)}
    return {
        name
        for name, optimizer in state.optimizers.items()
        if any(id(parameter) not in known for parameter in parameters_of(optimizer))
    }
