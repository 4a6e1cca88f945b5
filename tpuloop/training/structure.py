"""Compare the model with how it was built: its parts, its frozen weights, and their modes."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.backends.base import Backend, local_values
from tpuloop.checkpoint.slices import tensor_checksum
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.errors import Error, some
from tpuloop.process import NO_CONTEXT, say, warn_once
from tpuloop.state import State, parameters_of

_ADVICE = "Build it from the start, and have hooks only turn it on or off."


class Structure:
    """Notices changes to the objects themselves, which only the build hooks could make again."""

    def __init__(self, state: State) -> None:
        self._state, self._entries = state, state.entries()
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
            warn_once(f"{problem}, which a resume cannot restore. {_ADVICE}")
        for name in _orphans(state) - self._orphans:
            warn_once(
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


class FrozenWeights:
    """`checkpoint.frozen: false` leaves out only the weights that are still as they were built."""

    def __init__(self, state: State, backend: Backend) -> None:
        self._state, self._backend = state, backend
        parameters = dict(state.model.named_parameters(remove_duplicate=False))
        state.unsaved_frozen = [
            name
            for name in state.checksums
            if not getattr(parameters.get(name), "requires_grad", 1)
            and name not in state.always_saved
        ]
        self._built = self._fingerprints()

    def keep_changed(self) -> None:
        """Once a weight has changed on any rank, every later checkpoint holds it."""
        names = self._state.unsaved_frozen
        if names:
            now = self._fingerprints()
            changed = self._backend.group.all_max([now.get(n) != self._built[n] for n in names])
            self._state.unsaved_frozen = [
                n for n, flag in zip(names, changed, strict=True) if not flag
            ]

    @torch.no_grad()
    def _fingerprints(self) -> dict[str, object]:
        """They are of the values, since a change through `.data` leaves no other trace."""
        parameters = dict(self._state.model.named_parameters(remove_duplicate=False))
        frozen = {
            name: local_values(parameters[name]).detach()
            for name in self._state.unsaved_frozen
            if name in parameters and not parameters[name].requires_grad
        }
        if self._backend.device.type == "cpu" or not frozen:
            return {name: tensor_checksum(tensor) for name, tensor in frozen.items()}
        sums = torch.stack([_digit_sums(tensor) for tensor in frozen.values()])
        self._backend.sync()
        return dict(zip(frozen, self._backend.device.read([sums])[0].tolist(), strict=True))


def _digit_sums(tensor: Tensor) -> Tensor:
    """Exact sums of the values' binary digits, 20 at a time, each weighted by its place.

    XLA cannot view floats as integers.
    """
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).float()
    places = torch.arange(values.numel(), device=values.device).view(values.shape)
    weights = places * places % (2**31 - 1) + 1
    digits = (torch.fmod(values * 2.0**shift, 2.0**20).long() for shift in range(-20, 61, 20))
    return torch.stack([(each * weights).sum() for each in digits])


class Modes:
    """A model trains in train mode, but for the frozen parts that were built in eval mode.

    Make it while the model is as it was built.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self.parts = dict(_in_eval_mode(state.model, "")) if state.rules > 1 else {}
        self._frozen: list[str] = []
        self._chosen: dict[nn.Module, bool] = {}  # the modes that the latest hook has set

    def keep(self) -> None:
        """Put the parts that a build hook has frozen in eval mode. Optimizers tell which are."""
        before = self._frozen
        self.update()
        for name in (name for name in self._frozen if name not in before):
            self.parts[name].eval()

    def recording(self) -> contextlib.AbstractContextManager[None]:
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

    def _find_frozen(self) -> None:
        optimizers = self._state.optimizers.values() if self.parts else ()
        trained = {p for each in optimizers for p in parameters_of(each) if p.requires_grad}
        self._frozen = [
            k for k, part in self.parts.items() if trained.isdisjoint(part.parameters())
        ]

    def update(self) -> bool:
        """Put any part that has started to train in train mode. Returns whether one has."""
        before, chosen, self._chosen = self._frozen, self._chosen, {}
        self._find_frozen()
        if not (thawed := [name for name in before if name not in self._frozen]):
            return False
        for name in thawed:
            self.parts[name].train()
        for name in self._frozen:
            if any(name.startswith(f"{outer}.") for outer in thawed):
                self.parts[name].eval()
        for module in (module for name in thawed for module in self.parts[name].modules()):
            module.training = chosen.get(module, module.training)
        if self._state.step and (names := [k for k in thawed if self.parts[k].training]):
            say(f"In train mode from here on, since it now trains: {some(names)}")
        return True

    def begin(self) -> list[str]:
        """After the restore. Returns what to say about the outermost parts in eval mode."""
        self._find_frozen()
        names = [name for name in self._frozen if not self.parts[name].training]
        kept = [name for name in names if not any(name.startswith(f"{each}.") for each in names)]
        return [f"Kept in eval mode, since frozen and built so: {some(kept)}"] if kept else []


def _in_eval_mode(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Those with tensors, whose parent is in train mode."""
    if hasattr(parent, "peft_config"):  # it wraps what from_pretrained has left in eval mode
        return
    for name, child in parent.named_children():
        tensors = itertools.chain(child.parameters(), child.buffers())
        if parent.training and not child.training and next(tensors, None) is not None:
            yield prefix + name, child
        yield from _in_eval_mode(child, f"{prefix}{name}.")
