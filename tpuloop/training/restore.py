"""Put a checkpoint's state back, each tensor where a fresh run on this layout would have it."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop.backends import Backend
from tpuloop.checkpoint.manifest import Header
from tpuloop.checkpoint.read import Checkpoint, Ref
from tpuloop.checkpoint.slices import Box
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.config.schema import Eval
from tpuloop.errors import ConfigError, some
from tpuloop.state import State, parameters_of
from tpuloop.training import compatibility, entries, policy


class _Place(NamedTuple):
    on_device: bool
    like: Tensor | None = None  # a sharded tensor whose layout to take


_HOST = _Place(on_device=False)


class Restore:
    """Making one reads and verifies the checkpoint, on all ranks. `apply` then loads it."""

    def __init__(
        self, checkpoint: Checkpoint, state: State, backend: Backend, training: bool
    ) -> None:
        self._checkpoint, self._tensors = checkpoint, checkpoint.manifest.tensors
        self._state, self._objects = state, state.entries()
        self._backend, self._layout, group = backend, backend.layout, backend.group
        self._trees = self._choose_trees(training)
        self._places: dict[str, dict[str, _Place]] = {}
        for name, tree in self._trees.items():
            planned = dict(self._plan(name, checkpoint.outline(tree)))
            self._places[name] = {key: planned.get(key, _HOST) for key in checkpoint.keys(tree)}

        # Each rank reads what it needs, and then verifies its share of what no rank needed.
        self._parts = group.all_or_none(lambda: {name: self._read(name) for name in self._trees})
        verified = set().union(*group.all_gather(checkpoint.verified))
        rest = [piece for piece in checkpoint.manifest.pieces() if piece not in verified]
        group.all_or_none(lambda: checkpoint.verify(rest[group.rank :: group.size]))

    def apply(self) -> None:
        # A scheduler comes after its optimizer, since it may set the rate.
        for name in sorted(self._trees, key=lambda n: isinstance(self._objects[n], LRScheduler)):
            obj, saved = self._objects[name], self._decode(name)
            if isinstance(obj, Optimizer):
                self._load_optimizer(name, obj, saved)
            elif self._checkpoint.about(name).get("frozen"):
                obj.load_state_dict(saved, strict=False)
            else:
                obj.load_state_dict(saved)
            del saved
            self._backend.sync()

    def _choose_trees(self, training: bool) -> dict[str, Any]:
        saved, group = self._checkpoint.manifest.entries, self._backend.group
        trees = {}
        for name in self._objects:
            if name not in saved:
                continue
            count = len(saved[name].trees)
            if training and saved[name].per_rank and count != group.size:
                raise ConfigError(
                    f"cannot resume from {self._checkpoint.url}: {name} was saved for each of "
                    f"{count} ranks, and there are now {group.size}. Use as many as "
                    "before: per-rank state and per-rank streams cannot follow a new layout."
                )
            trees[name] = saved[name].trees[group.rank % count]
        return trees

    def _plan(self, name: str, saved: Any) -> Iterator[tuple[str, _Place]]:
        obj = self._objects[name]
        if isinstance(obj, Optimizer):
            for parameter, group, values in self._match(name, obj, saved):
                counts_on_device = group.get("capturable") or group.get("fused")
                for ref, _ in _pairs(values, None):
                    on_device = counts_on_device or not self._tensors[ref.key].host
                    yield ref.key, self._like(parameter) if on_device else _HOST
            return
        for ref, fresh in _pairs(saved, state_of(obj)):
            if obj is self._state.cursor:
                yield ref.key, _HOST
            elif isinstance(obj, nn.Module) and fresh is not None:
                place = self._like(fresh)  # load_state_dict copies it to the device itself
                yield ref.key, place if place.like is not None else _HOST
            else:
                yield ref.key, self._place_of(ref, fresh)

    def _place_of(self, ref: Ref, fresh: Tensor | None) -> _Place:
        """For a tracked object's tensor. It may have made or moved that since it was built."""
        stored = self._tensors[ref.key]
        same_layout = self._checkpoint.manifest.layout == self._backend.description
        if not same_layout and fresh is not None:
            return self._like(fresh) if fresh.device.type == self._backend.device.type else _HOST
        if stored.host:
            return _HOST
        if same_layout and not stored.sharded:
            return _Place(on_device=True)
        candidates = [*([] if fresh is None else [fresh]), *self._state.model.parameters()]
        alike = [tensor for tensor in candidates if list(tensor.shape) == stored.shape]
        return next((self._like(t) for t in alike if self._layout.is_sharded(t)), _Place(True))

    def _like(self, tensor: Tensor) -> _Place:
        return _Place(on_device=True, like=tensor if self._layout.is_sharded(tensor) else None)

    def _read(self, name: str) -> dict[str, list[Tensor]]:
        boxes = {}
        for key, place in self._places[name].items():
            shape = self._tensors[key].shape
            whole = [Box.whole(shape)]
            boxes[key] = self._layout.boxes(shape, place.like) if place.on_device else whole
        return self._checkpoint.read(boxes)

    def _decode(self, name: str) -> Any:
        parts, tensors = self._parts.pop(name), {}
        for key, place in self._places[name].items():
            held = parts.pop(key)  # so that the host's copy goes as soon as the device has one
            shape = self._tensors[key].shape
            if place.on_device:
                held = [self._layout.assemble(held, shape, place.like)]
            tensors[key] = held[0]
        return self._checkpoint.decode(self._trees[name], tensors.__getitem__, tensors.__getitem__)

    def _match(self, name: str, optimizer: Optimizer, saved: Any) -> list[tuple[Tensor, Any, Any]]:
        """Each parameter, its group and its saved state. They go by name: the order may change."""
        old_names = self._checkpoint.about(name)["names"]
        new_names: Any = entries.parameter_names(optimizer, self._state)
        if None in old_names or None in new_names:
            old_names, new_names = range(len(old_names)), range(len(new_names))
        old_groups = dict(zip(old_names, _group_numbers(saved["param_groups"]), strict=True))
        new_groups = dict(zip(new_names, _group_numbers(optimizer.param_groups), strict=True))
        moved = {str(label) for label, _ in old_groups.items() ^ new_groups.items()}
        if moved or len(saved["param_groups"]) != len(optimizer.param_groups):
            problem = f"{name} has other parameter groups ({some(sorted(moved))})"
            raise compatibility.refusal(self._checkpoint, problem)

        indices = [index for group in saved["param_groups"] for index in group["params"]]
        index_of = dict(zip(old_names, indices, strict=True))
        matches = []
        for parameter, label in zip(parameters_of(optimizer), new_names, strict=True):
            group = optimizer.param_groups[new_groups[label]]
            matches.append((parameter, group, saved["state"].get(index_of[label], {})))
        return matches

    def _load_optimizer(self, name: str, optimizer: Optimizer, saved: Any) -> None:
        matched = self._match(name, optimizer, saved)
        groups = optimizer.state_dict()["param_groups"]
        fresh = [dict(group) for group in groups]
        for group, old in zip(groups, saved["param_groups"], strict=True):
            group.update({k: v for k, v in old.items() if k not in ("params", "param_names")})
        for number, key in compatibility.changed_arguments(self._checkpoint, self._state, name):
            groups[number][key] = fresh[number][key]
            if key == "lr" and "initial_lr" in fresh[number]:
                groups[number]["initial_lr"] = fresh[number]["initial_lr"]

        shared = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
        state = {index: values for index, (_, _, values) in enumerate(matched) if values}
        optimizer.load_state_dict({**saved, "state": state | shared, "param_groups": groups})

        # torch has moved and cast the state to suit each parameter, which a fresh run does not do.
        dtypes = [str(parameter.dtype) for parameter in parameters_of(optimizer)]
        if sorted(self._checkpoint.about(name)["dtypes"]) == sorted(dtypes):
            for parameter, _, values in matched:
                if values:
                    optimizer.state[parameter].update(values)


def restore_counters(state: State, saved: Header, config: Eval, own: bool) -> None:
    """`own` says that the checkpoint is in this run's folder, and not in resume_from."""
    state.step = saved.step
    state.cursor.samples = saved.samples
    state.cursor.stream_epoch = state.epoch_before = saved.epoch
    state.progress = policy.after_resume(
        config,
        saved.progress,
        unfinished=saved.step < state.total_steps,
        lengthened=state.total_steps > max(saved.step, saved.total_steps or 0),
    )
    if not own:
        state.progress.best = None  # that checkpoint is in the other run's folder
    state.metrics = dict(saved.progress.metrics)
    if "eval/examples" in state.metrics:
        state.metrics["eval/examples"] = int(state.metrics["eval/examples"])


def _group_numbers(groups: list[dict[str, Any]]) -> list[int]:
    return [number for number, group in enumerate(groups) for _ in group["params"]]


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
