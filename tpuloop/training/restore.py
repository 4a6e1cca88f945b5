"""Put a checkpoint's state back, each tensor where a fresh run on this layout would have it."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop.backends.base import Backend
from tpuloop.checkpoint.manifest import Header
from tpuloop.checkpoint.read import Checkpoint, Ref
from tpuloop.checkpoint.slices import Box, few_at_a_time
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.config.schema import Eval
from tpuloop.errors import CheckpointError, ConfigError, some
from tpuloop.schedule import WarmupDecay, follow_new_plan
from tpuloop.state import ATTRIBUTES, State, parameters_of
from tpuloop.training import entries, policy
from tpuloop.training.attributes import Attributes
from tpuloop.training.attributes.records import apply_edits
from tpuloop.training.compatibility import changed_arguments, refusal


class _Placement(NamedTuple):
    on_device: bool
    like: Tensor | str | None = None  # a sharded tensor, or a layout's note of a sharding


_HOST = _Placement(on_device=False)
_IN_PLACE = torch.empty(0)  # stands for a weight that the model has already
_AT_ONCE = 2**21  # values are read together, for each of the storage's streams


class Restore:
    """First `read_and_verify`, which may find damage, and then `apply`. All ranks take part."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        state: State,
        attributes: Attributes,
        backend: Backend,
        training: bool,
        replanned: bool,
    ) -> None:
        """`replanned` says that the run's length or the scheduler's settings are new."""
        self._checkpoint, self._tensors = checkpoint, checkpoint.manifest.tensors
        self._state, self._objects = state, {ATTRIBUTES: attributes, **state.entries()}
        self._backend, self._layout = backend, backend.layout
        self._trees, self._replanned = self._choose_trees(training), replanned
        self._matches: dict[str, OptimizerMatch] = {}
        self._places: dict[str, dict[str, _Placement]] = {}
        for name, tree in self._trees.items():
            planned = dict(self._plan(name, checkpoint.outline(tree)))
            self._places[name] = {key: planned.get(key, _HOST) for key in checkpoint.keys(tree)}

    def read_and_verify(self) -> None:
        """Each rank reads what it needs, and verifies its share of the rest.

        The model's weights go straight into it if they can. All else waits for `apply`.
        """
        checkpoint, group = self._checkpoint, self._backend.group
        self._streamed = self._stream_weights() if self._begin_loading_in_place() else {}
        self._parts = group.all_or_none(lambda: {name: self._read(name) for name in self._trees})
        verified = set().union(*group.all_gather(checkpoint.verified))
        rest = [piece for piece in checkpoint.manifest.pieces() if piece not in verified]
        group.all_or_none(lambda: checkpoint.verify(rest[group.rank :: group.size]))

    def apply(self) -> None:
        apply_edits(self._state, self._checkpoint.about("model").get("edits", {}))
        # A scheduler comes after its optimizer, since it may set the rate.
        for name in sorted(self._trees, key=lambda n: isinstance(self._objects[n], LRScheduler)):
            obj, saved = self._objects[name], self._decode(name)
            if name in self._matches:
                self._matches[name].load(saved)
            elif isinstance(obj, Optimizer):
                changed = list(changed_arguments(self._checkpoint, self._state, name))
                load_wrapper(obj, saved, changed)
            elif isinstance(obj, LRScheduler):
                self._load_scheduler(name, obj, saved)
            elif name == "model" and self._streamed:
                for key in [key for key, value in saved.items() if value is _IN_PLACE]:
                    del saved[key]
                obj.load_state_dict(saved, strict=False)
            elif self._checkpoint.about(name).get("frozen"):
                obj.load_state_dict(saved, strict=False)
            else:
                obj.load_state_dict(saved)
            del saved
            self._backend.sync()
        self._state.refresh()

    def _choose_trees(self, training: bool) -> dict[str, Any]:
        saved, group = self._checkpoint.manifest.entries, self._backend.group
        trees = {}
        for name in self._objects:
            if name not in saved:
                continue
            count = len(saved[name].trees)
            if name == ATTRIBUTES and count != group.size:
                count = 1  # all take rank 0's
            elif training and saved[name].per_rank and count != group.size:
                raise ConfigError(
                    f"cannot resume from {self._checkpoint.url}: {name} was saved for each of "
                    f"{count} ranks, and there are now {group.size}. Use as many as "
                    "before: per-rank state and per-rank streams cannot follow a new layout."
                )
            trees[name] = saved[name].trees[group.rank % count]
        return trees

    def _plan(self, name: str, saved: Any) -> Iterator[tuple[str, _Placement]]:
        obj = self._objects[name]
        if isinstance(obj, Optimizer) and has_torchs_format(saved):
            match = self._matches[name] = OptimizerMatch(name, self._checkpoint, self._state, saved)
            for number, parameters in enumerate(match.groups):
                group = [*obj.param_groups, *saved["param_groups"][len(obj.param_groups) :]][number]
                counts_on_device = group.get("capturable") or group.get("fused")
                for parameter in parameters:
                    for ref, _ in _pairs(match.state_of(parameter, saved), None):
                        on_device = counts_on_device or not self._tensors[ref.key].host
                        place = self._as_saved(ref) or self._like(parameter)
                        yield ref.key, place if on_device else _HOST
            return
        for ref, fresh in _pairs(saved, state_of(obj)):
            if obj is self._state.cursor:
                yield ref.key, _HOST
            elif isinstance(obj, nn.Module) and fresh is not None:
                place = self._like(fresh)  # load_state_dict copies it to the device itself
                yield ref.key, place if place.like is not None else _HOST
            else:
                yield ref.key, self._place_of(ref, fresh)

    def _place_of(self, ref: Ref, fresh: Tensor | None) -> _Placement:
        """For a tracked object's tensor. It may have made or moved that since it was built."""
        stored = self._tensors[ref.key]
        same_layout = self._checkpoint.manifest.layout == self._backend.description
        if not same_layout and fresh is not None:
            return self._like(fresh) if fresh.device.type == self._backend.device.type else _HOST
        if stored.host:
            return _HOST
        if place := self._as_saved(ref):
            return place
        candidates = [*([] if fresh is None else [fresh]), *self._state.model.parameters()]
        alike = [tensor for tensor in candidates if list(tensor.shape) == stored.shape]
        return next((self._like(t) for t in alike if self._layout.is_sharded(t)), _Placement(True))

    def _as_saved(self, ref: Ref) -> _Placement | None:
        """On the layout that wrote it, a tensor is sharded as it was, if the manifest says how."""
        stored = self._tensors[ref.key]
        same_layout = self._checkpoint.manifest.layout == self._backend.description
        if same_layout and (stored.sharding or not stored.sharded):
            return _Placement(on_device=True, like=stored.sharding or None)
        return None

    def _like(self, tensor: Tensor) -> _Placement:
        return _Placement(on_device=True, like=tensor if self._layout.is_sharded(tensor) else None)

    def _begin_loading_in_place(self) -> bool:
        """Decide whether weights may load straight into the model, and record that in State.

        That is safe only if an earlier checkpoint would overwrite them all, should this be damaged.
        """
        state, leaves_out = self._state, bool(self._checkpoint.about("model").get("frozen"))
        if leaves_out and state.weights_are_overwritten:
            raise CheckpointError(
                f"{self._checkpoint.url} needs the frozen weights as they were built, but a later, "
                "damaged checkpoint was read over them. Go back to it with `tpuloop rewind`."
            )
        if state.awaits_weights:
            return True
        state.weights_are_overwritten = not leaves_out and _loads_plainly(state.model)
        return state.weights_are_overwritten

    @torch.no_grad()
    def _stream_weights(self) -> dict[str, Tensor]:
        """A few at a time, straight into the model: the host may have no room for them all."""
        pairs = _pairs(self._checkpoint.outline(self._trees["model"]), state_of(self._state.model))
        weights = collections.defaultdict[str, set[Tensor]](set)  # a saved tie may now be undone
        for ref, fresh in pairs:
            if isinstance(fresh, nn.Parameter):
                weights[ref.key].add(fresh)
        for keys in self._few_at_a_time(weights):
            few = {key: self._places["model"].pop(key) for key in keys}
            parts = self._backend.group.all_or_none(functools.partial(self._read_some, few))
            for key in keys:
                values = self._joined(key, parts.pop(key), few[key])
                for number, parameter in enumerate(weights[key]):
                    parameter.copy_(values.clone() if number else values)
            self._backend.sync()
        return dict.fromkeys(weights, _IN_PLACE)

    def _read(self, name: str) -> dict[str, Any]:
        """An optimizer's state goes to the device as it is read. Nothing is there in its place."""
        places = self._places[name]
        if not isinstance(self._objects[name], Optimizer):
            return self._read_some(places)
        tensors = dict[str, Tensor]()
        for keys in self._few_at_a_time(places):
            few = {key: places[key] for key in keys}
            parts = self._read_some(few)
            tensors |= {key: self._joined(key, parts.pop(key), few[key]) for key in few}
        return tensors

    def _few_at_a_time(self, keys: Iterable[str]) -> Iterator[list[str]]:
        enough = _AT_ONCE * self._checkpoint.storage.streams
        return few_at_a_time(keys, lambda key: math.prod(self._tensors[key].shape), enough)

    def _read_some(self, places: dict[str, _Placement]) -> dict[str, list[Tensor]]:
        boxes = {}
        for key, place in places.items():
            shape = self._tensors[key].shape
            whole = [Box.whole(shape)]
            boxes[key] = self._layout.boxes(shape, place.like) if place.on_device else whole
        return self._checkpoint.read(boxes)

    def _joined(self, key: str, parts: list[Tensor], place: _Placement) -> Tensor:
        if place.like is None:
            parts = [self._checkpoint.as_it_lay(key, parts[0])]
        if place.on_device:
            return self._layout.assemble(parts, self._tensors[key].shape, place.like)
        return parts[0]

    def _decode(self, name: str) -> Any:
        parts, tensors = self._parts.pop(name), dict(self._streamed) if name == "model" else {}
        for key, place in self._places[name].items():
            held = parts.pop(key)  # so that the host's copy goes as soon as the device has one
            tensors[key] = held if isinstance(held, Tensor) else self._joined(key, held, place)
        return self._checkpoint.decode(self._trees[name], tensors.__getitem__, tensors.__getitem__)

    def _load_scheduler(self, name: str, scheduler: Any, saved: Any) -> None:
        """The optimizer's saved rate holds, as a hook may have set it, unless the plan is new."""
        rates = [group.get("lr") for group in scheduler.optimizer.param_groups]
        scheduler.load_state_dict(saved)
        if isinstance(scheduler, WarmupDecay):
            planned = self._checkpoint.about(name).get("rates", [])
            for number, (now, then) in enumerate(zip(scheduler.get_lr(), planned, strict=False)):
                if now == then:
                    scheduler.optimizer.param_groups[number]["lr"] = rates[number]
        elif self._replanned:
            follow_new_plan(scheduler)


def restore_counters(state: State, saved: Header, config: Eval) -> None:
    state.step, state.differences = saved.step, list(saved.differences)
    state.cursor.samples = saved.samples
    state.cursor.stream_epoch = state.epoch_before = saved.epoch
    state.progress = policy.progress_after_resume(
        config,
        saved.progress,
        unfinished=saved.step < state.total_steps,
        lengthened=state.total_steps > max(saved.step, saved.total_steps or 0),
    )
    for name, value in state.progress.metrics.items():
        if name.endswith("/examples") and float(value).is_integer():
            state.progress.metrics[name] = int(value)
    state.metrics = {**state.progress.metrics, **state.progress.texts, **state.progress.lists}


def _loads_plainly(model: nn.Module) -> bool:
    """Whether `load_state_dict` would only copy the parameters. BatchNorm's own does no more."""
    return type(model).load_state_dict is nn.Module.load_state_dict and not any(
        module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or module._state_dict_hooks
        or not module._load_from_state_dict.__module__.startswith("torch.nn.")
        for module in model.modules()
    )


def _pairs(saved: Any, fresh: Any) -> Iterator[tuple[Ref, Tensor | None]]:
    """Each stored tensor, with the tensor at the same place in a fresh state, if there is one."""
    if isinstance(saved, Ref):
        yield saved, fresh if isinstance(fresh, Tensor) else None
    elif isinstance(saved, Mapping):
        for key, item in saved.items():
            yield from _pairs(item, fresh.get(key) if isinstance(fresh, Mapping) else None)
    elif isinstance(saved, list | tuple | collections.deque):
        known = list(fresh) if isinstance(fresh, list | tuple | collections.deque) else []
        for number, item in enumerate(saved):
            yield from _pairs(item, known[number] if number < len(known) else None)


class OptimizerMatch:
    """An optimizer's saved state goes to its parameters by name, in the groups that it had.

    Making one refuses an optimizer that is now built with other parameter groups.
    """

    def __init__(self, name: str, checkpoint: Checkpoint, state: State, outline: Any) -> None:
        self._optimizer, self._about = state.optimizers[name], checkpoint.about(name)
        self._changed = list(changed_arguments(checkpoint, state, name))
        old_names, names = self._about["names"], entries.parameter_names(self._optimizer, state)
        known: dict[Any, Tensor] = entries.named_parameters(state)
        built = self._about.get("built groups")  # if hooks have changed the groups
        by_name = None not in names and (None not in old_names or built is not None)
        if not by_name:  # some are in no module, so only their order tells them apart
            old_names, names = range(len(old_names)), list(range(len(names)))
            known = dict(enumerate(parameters_of(self._optimizer)))
        saved = entries.in_groups(old_names, outline["param_groups"])
        fresh = entries.in_groups(names, self._optimizer.param_groups)

        if built is None or not by_name:
            built = saved[: len(self._about["built"])]
        moved = _members(built) ^ _members(fresh)
        moved |= {(label, 0) for label in old_names if label is not None and label not in known}
        if moved or len(built) != len(fresh):
            labels = some(sorted({str(label) for label, _ in moved}))
            raise refusal(checkpoint, f"{name} has other parameter groups ({labels})")

        self.groups = [[known[label] for label in group] for group in fresh]
        self._regroups = built != saved
        if self._regroups:
            # A parameter with no name has left the model, and so it trains nothing.
            self.groups = [[known[label] for label in group if label in known] for group in saved]
        indices = [index for group in outline["param_groups"] for index in group["params"]]
        pairs = zip(old_names, indices, strict=True)
        self._index = {id(known[label]): index for label, index in pairs if label in known}

    def state_of(self, parameter: Tensor, saved: Any) -> Any:
        return saved["state"].get(self._index[id(parameter)], {})

    def _regroup(self, saved: Any) -> None:
        """Do again what hooks did to the groups."""
        optimizer = self._optimizer
        if self._regroups:
            del optimizer.param_groups[len(self.groups) :]
            for group, parameters in zip(optimizer.param_groups, self.groups, strict=False):
                group["params"] = parameters
            for number in range(len(optimizer.param_groups), len(self.groups)):
                added = {**saved["param_groups"][number], "params": self.groups[number]}
                optimizer.param_groups.append(added)

    def load(self, saved: Any) -> None:
        optimizer = self._optimizer
        self._regroup(saved)
        groups = optimizer.state_dict()["param_groups"]
        fresh = [dict(group) for group in groups]
        for group, old in zip(groups, saved["param_groups"], strict=True):
            group.update({k: v for k, v in old.items() if k not in ("params", "param_names")})
        _take_new_arguments(groups, fresh, self._changed)

        parameters = parameters_of(optimizer)
        own = {n: values for n, p in enumerate(parameters) if (values := self.state_of(p, saved))}
        shared = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
        optimizer.load_state_dict({**saved, "state": own | shared, "param_groups": groups})

        # torch has moved and cast the state to suit each parameter, which a fresh run does not do.
        if sorted(self._about["dtypes"]) == sorted(str(each.dtype) for each in parameters):
            for number, values in own.items():
                optimizer.state[parameters[number]].update(values)


def has_torchs_format(saved: Any) -> bool:
    """Wrappers such as Lookahead have a `state_dict` of their own making."""
    return isinstance(saved, dict) and "state" in saved and "param_groups" in saved


def load_wrapper(optimizer: Optimizer, saved: Any, changed: list[tuple[int, str]]) -> None:
    fresh = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(saved)
    _take_new_arguments(optimizer.param_groups, fresh, changed)


def _take_new_arguments(groups: Any, fresh: Any, changed: list[tuple[int, str]]) -> None:
    """An argument that the user has changed wins over the saved one."""
    for number, key in changed:
        if number < len(groups):
            groups[number][key] = fresh[number][key]
            if key == "lr" and "initial_lr" in fresh[number]:
                groups[number]["initial_lr"] = fresh[number]["initial_lr"]


def _members(groups: list[list[Any]]) -> set[tuple[Any, int]]:
    return {(label, number) for number, group in enumerate(groups) for label in group}
