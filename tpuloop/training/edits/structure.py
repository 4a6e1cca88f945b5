"""Changes to the objects themselves, which only the build hooks could make again."""

from typing import Any

from torch import nn

from tpuloop.checkpoint.snapshot import state_of
from tpuloop.errors import Error, some
from tpuloop.state import State, parameters_of

_ADVICE = "Build it from the start, and have hooks only turn it on or off."
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_hooks",
    "_optimizer_step_pre_hooks",
    "_optimizer_step_post_hooks",
)


class Structure:
    def __init__(self, state: State) -> None:
        self._state, self._entries = state, state.entries()
        self._built, self._hooks = _describe(state), _hook_counts(state)
        self._orphans = _orphans(state)
        self._seen = self._identities()

    def changes(self, thorough: bool = False) -> dict[str, str]:
        """Each problem, with advice. Raises if going on would train what cannot be restored."""
        state, seen = self._state, self._identities()
        if seen == self._seen and not thorough:
            return {}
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

        problems = {}
        if changed:
            problems[f"hooks have added, removed or reshaped {some(changed)}"] = _ADVICE
        for name in ("model", "scheduler"):
            if getattr(state, name) is not self._entries.get(name):
                problems[f"state.{name} was replaced"] = _ADVICE
        for name in _orphans(state) - self._orphans:
            problem = f"{name} holds parameters that are no longer in the model"
            problems[problem] = "Put the new ones in its param_groups."
        hooks = _hook_counts(state)
        if hooked := [key for key, count in hooks.items() if count != self._hooks.get(key, count)]:
            state.hooks_were_added = True
            problems[f"hooks were added to or removed from {some(hooked)}"] = _ADVICE
        return problems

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
    """Each submodule's type, and each saved tensor's name. A parameter also has its shape."""
    found: dict[str, Any] = {}
    for owner, module in _saved_modules(state).items():
        found |= {path: type(inner) for path, inner in module.named_modules(prefix=owner)}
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


def _hook_counts(state: State) -> dict[str, int]:
    """torch's own hooks, and a `forward` or a `step` that was wrapped."""
    objects: dict[str, Any] = dict(state.optimizers)
    for owner, module in _saved_modules(state).items():
        objects |= dict(module.named_modules(prefix=owner))
    counts = {}
    for path, obj in objects.items():
        counts[path] = sum(len(getattr(obj, table, ())) for table in _HOOK_TABLES)
        counts[path] += id(vars(obj).get("forward") or vars(obj).get("step"))
    for path, parameter in _named_parameters(state):
        counts[path] = len(parameter._backward_hooks or ())
    return counts
