"""The Python that a replay would leave out: what a traced step reads, and its side effects."""

import contextlib
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from tpuloop.backends.xla import private
from tpuloop.backends.xla.private import sharding_of, tensor_id
from tpuloop.checkpoint.encoding import encode
from tpuloop.checkpoint.snapshot import arguments_of, state_of
from tpuloop.data.seeding import host_states
from tpuloop.schedule import schedulers_in
from tpuloop.search import MOST_ITEMS, FlatGuard, Found, Guard, Search, Slot
from tpuloop.state import STEP_HOOKS, State
from tpuloop.values import CONTAINERS

_GLOBAL_HOOKS = [name for name in vars(nn.modules.module) if name.startswith("_global_")]
_ADVANCING = "step", "samples", "epoch", "metrics"
_NewGuard = Callable[[list[Slot]], Guard]


class SideEffects:
    """`seed` seeds a micro-batch."""

    def __init__(self, engine: Any, state: State, seed: Callable[[int], None]) -> None:
        self._state, self._seed = state, seed
        self._generators: bytes | None = None  # as they were last seeded, while watching
        self.obstacles: list[str] = []  # what a replay of the latest trace would get wrong
        self.reads = Reads(engine, state, self.obstacles)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        obstacles = self.obstacles
        obstacles.clear()
        before, self._generators = self._host_state(), host_states()
        counts = private.read_counts()
        with self.reads.watching():
            yield
        self._check_counters(counts)
        self._check_generators()
        self._generators = None
        for name, values in self._host_state().items():
            if values != before[name]:
                obstacles.append(f"it changes Python values in {name}")

    def seed(self, taken: int) -> None:
        if self._generators is None:
            self._seed(taken)
            return
        self._check_generators()
        self._seed(taken)
        self._generators = host_states()

    def changed_by_loop(self) -> list[Any]:
        """The dicts and lists that change between steps even if no user code runs."""
        state = self._state
        found: list[Any] = [vars(state.cursor), vars(state.progress)]
        for scheduler in schedulers_in(state.scheduler):
            attributes = getattr(scheduler, "__dict__", {})
            found += [attributes, *(each for each in attributes.values() if type(each) is list)]
        for optimizer in state.optimizers.values():
            found += [*optimizer.param_groups, optimizer.state, *optimizer.state.values()]
        return found

    def _check_counters(self, before: private.Counts) -> None:
        now = private.read_counts()
        if fallbacks := now.fallbacks_since(before):
            self.obstacles.insert(0, f"it runs {fallbacks[0]} on the host")
        elif now.reads > before.reads:
            self.obstacles.insert(0, "it reads a value back from the device")
        elif now.syncs > before.syncs:
            self.obstacles.insert(0, "it cuts the graph")

    def _check_generators(self) -> None:
        if host_states() != self._generators:
            self.obstacles.append("it draws random numbers on the host")

    def _host_state(self) -> dict[str, Any]:
        """All of the saved state that is not on the device, but for the optimizers' counters."""

        def content(_path: str, tensor: Tensor) -> str:
            return repr(tensor.tolist()) if tensor.is_cpu else ""

        return {
            name: encode(
                arguments_of(obj) if isinstance(obj, Optimizer) else state_of(obj),
                name,
                content,
            )
            for name, obj in self._state.entries().items()
        }


class Inputs:
    """All that one trace depends on, as it is now. A tensor on the device is an input of the graph,
    so its values do not count, but only which input it is.
    """

    def __init__(self, guards: list[Guard], state: list[Tensor], renew: _NewGuard) -> None:
        self.guards, self._state, self._renew = guards, state, renew
        self._flat = FlatGuard.joined(guard.flat for guard in guards)
        found = {key: each.value for guard in guards for key, each in guard.search.found.items()}
        self._tensors = [
            each
            for each in found.values()
            if isinstance(each, Tensor) and each.device.type == "xla"
        ]
        self._facts = list(map(_facts_of, self._tensors))
        self._slots = {id(tensor): slot for slot, tensor in enumerate(state)}
        self.outside: list[Tensor] = []  # the tensors that are not in `state`
        others = [t for t in self._tensors if id(t) not in self._slots and not t._is_view()]
        # `weight.detach()` is another Python object, but the same tensor to XLA.
        aliased = {tensor_id(tensor): slot for slot, tensor in enumerate(state)} if others else {}
        for tensor in others:
            if (slot := aliased.get(tensor_id(tensor))) is None:
                self.outside.append(tensor)
            self._slots[id(tensor)] = -len(self.outside) if slot is None else slot

    def now(self, state: list[Tensor]) -> "Inputs":
        """These very inputs, if nothing has been touched."""
        is_same = len(state) == len(self._state) and all(map(operator.is_, state, self._state))
        if is_same and self._flat.holds() and list(map(_facts_of, self._tensors)) == self._facts:
            return self
        guards = [each if each.holds() else self._renew(each.search.roots) for each in self.guards]
        return Inputs(guards, state, self._renew)

    def settled(self) -> "Inputs":
        """Once the trace has run, which may give a tensor another sharding."""
        self._facts = list(map(_facts_of, self._tensors))
        return self

    def change_since(self, earlier: "Inputs") -> str | None:
        """The name of a value that has changed."""
        if self is earlier:
            return None
        for new, old in zip(self.guards, earlier.guards, strict=True):
            if new is not old:
                pairs = new.describe(self._describe), old.describe(earlier._describe)
                if pairs[0] != pairs[1]:
                    unequal = (a[0] for a, b in zip(*pairs, strict=False) if a != b)
                    return next(unequal, new.search.roots[0].path)
        slots = [[each._describe(tensor) for tensor in each._tensors] for each in (self, earlier)]
        if slots[0] != slots[1] or self._facts != earlier._facts:
            return "a tensor's shape, type, sharding, hooks or requires_grad"
        return None

    def reaches(self, containers: Iterable[Any]) -> bool:
        """Whether any value came out of one of these, other than a group's parameters."""
        searches = [guard.search for guard in self.guards]
        holders = {id(slot.holder) for s in searches for slot in s.slots if slot.name != "params"}
        holders |= {id(each.value) for search in searches for each in search.whole}
        return not holders.isdisjoint(map(id, containers))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Undo, for a while, what has changed since."""
        touched = [guard for guard in self.guards if not guard.holds()]
        later = [guard.again() for guard in touched]
        for guard in touched:
            guard.put_back()
        flipped = [
            t
            for t, facts in zip(self._tensors, self._facts, strict=True)
            if t.requires_grad != facts[0]
        ]
        for tensor in flipped:
            tensor.requires_grad_(not tensor.requires_grad)
        try:
            yield
        finally:
            for tensor in flipped:
                tensor.requires_grad_(not tensor.requires_grad)
            for guard in later:
                guard.put_back()

    def _describe(self, tensor: Tensor) -> int:
        return self._slots.get(id(tensor), id(tensor))


class Reads:
    """While a step is traced, the engine, State and the optimizers note which attributes it uses.

    Each of those is guarded with all that it leads to, and so is the model.
    """

    def __init__(self, engine: Any, state: State, obstacles: list[str]) -> None:
        self._engine, self._state, self._obstacles = engine, state, obstacles
        self._class = [Slot("type(self)", engine, "__class__")]  # for `Job.name` in a hook
        self._thread = threading.local()  # autograd has a thread of its own
        self._guards: dict[object, Guard] = {}  # each as the step found it
        self._logs: dict[int, Any] = {}  # the global lists and the like that the step adds to
        self._names: set[str] = set()  # those in the code of the step's hooks

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        engine, state, hooks = self._engine, self._state, vars(nn.modules.module)
        optimizers, self._guards = list(state.optimizers.values()), {}
        for hook in STEP_HOOKS:
            self._note_engine(hook)
        self._names = set().union(*(guard.search.names for guard in self._guards.values()))
        for optimizer in optimizers:
            self._guard(Slot("param_groups", vars(optimizer), "param_groups"))
        self._guard(Slot("model", vars(state), "model"))
        self._guard(*(Slot("a hook on all modules", hooks, name) for name in _GLOBAL_HOOKS))
        lists: list[Any] = [optimizer.param_groups for optimizer in optimizers]
        with contextlib.ExitStack() as stack:
            for groups in lists:
                stack.callback(_unwrap, groups)
                groups[:] = [_Group(group, self._note_setting) for group in groups]
            noting = [engine, state, *optimizers]
            for kind in set(map(type, noting)):
                stack.enter_context(_reporting(kind, noting, self._note))
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What is read in here is not the step's."""
        before, self._thread.paused = self._is_paused(), True
        try:
            yield
        finally:
            self._thread.paused = before

    def changed_by_step(self) -> str | None:
        """The name of something that the trace has changed, and that a replay would not."""
        changed = None
        for guard in (guard for guard in self._guards.values() if not guard.holds()):
            changes = list(guard.changes())
            logs = {id(each.value): each.value for _, each in changes if each and each.is_global}
            self._logs |= logs
            if logs or self.new_guard(guard.search.roots).describe(id) != guard.describe(id):
                paths = (path for path, each in changes if not (each and each.is_global))
                changed = changed or next(paths, None)
        return changed

    def inputs(self, state: list[Tensor]) -> Inputs:
        """All that the latest trace has read or set, as it is now."""
        guards = [g if g.holds() else self.new_guard(g.search.roots) for g in self._guards.values()]
        return Inputs(guards, state, self.new_guard)

    def undo(self) -> None:
        """Take back what the latest trace has changed."""
        for guard in reversed(self._guards.values()):
            if not guard.holds():
                guard.put_back()

    def new_guard(self, roots: list[Slot]) -> Guard:
        state, optimizers = self._state, self._state.optimizers.values()
        groups = [getattr(g, "group", g) for each in optimizers for g in each.param_groups]
        apart = {*map(id, [self._engine, state, *optimizers, *groups]), *self._logs}
        if roots[0].holder is not vars(state) or roots[0].name != "model":
            apart |= set(map(id, state.model.modules()))  # they have a guard of their own
        names = () if roots[0].name in STEP_HOOKS else self._names
        search = Search(roots, names, _is_read_by_name, lambda v: id(v) in apart)

        def in_full(found: Found) -> bool:
            return not isinstance(found.value, CONTAINERS) or len(found.value) <= MOST_ITEMS

        return Guard(search, in_full, most_items=math.inf)

    def _guard(self, *roots: Slot) -> None:
        key = id(roots[0].holder), roots[0].name
        if key in self._guards:
            return
        guard = self._guards[key] = self.new_guard(list(roots))
        for path, value, is_global in guard.search.found.values():
            if hasattr(type(value), "__next__") and not is_global:
                self._obstacles.append(f"it uses {path}, an iterator, which cannot be compared")

    def _note(self, obj: Any, name: str, reader: str) -> None:
        """`reader` is the name of the module whose code uses the attribute."""
        if self._is_paused() or name == "_tpuloop":
            return
        with self.paused():
            if obj is self._state and name in _ADVANCING:
                self._obstacles.append(f"it reads state.{name}")
            elif obj is self._engine and name == "config":
                self._guard(Slot("self.config.params", vars(obj.config), "params"))
            elif obj is self._engine:
                for each in list(vars(obj)) if name == "__dict__" else [name]:
                    self._note_engine(each)
            elif name != "param_groups" and not reader.startswith(("tpuloop.", "torch.optim")):
                self._guard(Slot(f"{type(obj).__name__}.{name}", vars(obj), name))

    def _note_engine(self, name: str) -> None:
        engine = self._engine
        if name not in ("_tpuloop", "config", "state", "__class__"):
            holders = [vars(engine), *type(engine).__mro__[:-1]]
            slots = [Slot(f"self.{name}", holder, name) for holder in holders]
            self._guard(*slots, *(self._class if name in STEP_HOOKS else ()))

    def _note_setting(self, group: dict[str, Any], key: str) -> None:
        if not self._is_paused():
            with self.paused():
                self._guard(Slot(f"the optimizer's {key}", group, key))

    def _is_paused(self) -> bool:
        return getattr(self._thread, "paused", False)


@contextlib.contextmanager
def _reporting(
    kind: Any, objects: list[Any], note: Callable[[Any, str, str], None]
) -> Iterator[None]:
    """For a while, those `objects` that are of this class report each attribute that is used."""

    def reporting(method: Callable[..., Any]) -> Callable[..., Any]:
        def report(obj: Any, name: str, *value: Any) -> Any:
            if type(obj) is kind and any(obj is each for each in objects):
                note(obj, name, sys._getframe(1).f_globals.get("__name__", ""))
            return method(obj, name, *value)

        return report

    own = {name: vars(kind).get(name) for name in ("__getattribute__", "__setattr__")}
    for name in own:
        setattr(kind, name, reporting(getattr(kind, name)))
    try:
        yield
    finally:
        for name, method in own.items():
            setattr(kind, name, method) if method else delattr(kind, name)


class _Group(MutableMapping[str, Any]):
    """Stands in for a parameter group, to tell whether a step reads the rate."""

    def __init__(self, group: dict[str, Any], note: Callable[[dict[str, Any], str], None]) -> None:
        self.group, self._note = group, note

    def __getitem__(self, key: str) -> Any:
        self._note(self.group, key)
        return self.group[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.group[key] = value

    def __delitem__(self, key: str) -> None:
        del self.group[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.group)

    def __len__(self) -> int:
        return len(self.group)


def _is_read_by_name(found: Found) -> bool:
    """A step uses little of a dataset, or of a global dict, where hooks may also keep a log."""
    is_global_dict = found.is_global and type(found.value) is dict and found.path.isidentifier()
    return is_global_dict or isinstance(found.value, Dataset)


def _unwrap(groups: list[Any]) -> None:
    groups[:] = [each.group if isinstance(each, _Group) else each for each in groups]


def _facts_of(tensor: Tensor) -> tuple[object, ...]:
    sharding = sharding_of(tensor)
    hooks = [*(tensor._backward_hooks or ()), *(tensor._post_accumulate_grad_hooks or ())]
    split = "devices=" in sharding and sharding
    version = tensor._is_view() and tensor._version  # a view is worked out from its base
    return tensor.requires_grad, tensor.shape, tensor.dtype, split, hooks, version
