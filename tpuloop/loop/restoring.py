"""Put a checkpoint's state back, each tensor where a fresh run on this layout would have it."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop.checkpoint.manifest import Damaged
from tpuloop.checkpoint.reading import Checkpoint, Ref
from tpuloop.checkpoint.slices import Box
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.errors import ConfigError, some
from tpuloop.loop import capture, changes
from tpuloop.loop.gradients import parameters_of
from tpuloop.loop.run import Run


class _Place(NamedTuple):
    on_device: bool
    like: Tensor | None = None  # a sharded tensor whose layout to take


_HOST = _Place(on_device=False)


class Restore:
    """Planning may refuse and fetching may find damage. Only `apply` changes the run."""

    def __init__(self, run: Run, checkpoint: Checkpoint, training: bool) -> None:
        self._run, self._checkpoint, self._backend = run, checkpoint, run.backend
        self._tensors = checkpoint.manifest.tensors
        self._objects = run.state._objects()
        self._trees = self._choose_trees(training)
        self._places: dict[str, dict[str, _Place]] = {}
        for name, tree in self._trees.items():
            planned = dict(self._plan(name, checkpoint.outline(tree)))
            self._places[name] = {key: planned.get(key, _HOST) for key in checkpoint.keys(tree)}
        self._parts: dict[str, dict[str, list[Tensor]]] = {}

    def fetch(self) -> None:
        """Read what this rank needs, and verify its share of the rest. All ranks raise, or none."""
        checkpoint, ranks = self._checkpoint, self._run.ranks
        checkpoint.on_progress = self._run.watchdog.beat

        def read() -> None:
            for name, places in self._places.items():
                boxes = {key: self._boxes(key, place) for key, place in places.items()}
                self._parts[name] = checkpoint.read(boxes)

        def verify_the_rest() -> None:
            done = set().union(*ranks.gather(checkpoint.verified))
            rest = [piece for piece in checkpoint.manifest.pieces() if piece not in done]
            checkpoint.verify(rest[ranks.rank :: ranks.size])

        for work in (read, verify_the_rest):
            problem = None
            try:
                work()
            except Damaged as error:
                problem = str(error)
            if problems := [each for each in ranks.gather(problem) if each]:
                raise Damaged(problems[0])

    def apply(self) -> None:
        # A scheduler comes after its optimizer, since it may set the rate.
        for name in sorted(self._trees, key=lambda n: isinstance(self._objects[n], LRScheduler)):
            obj, saved = self._objects[name], self._decode(name)
            if isinstance(obj, Optimizer):
                self._load_optimizer(name, obj, saved)
            elif changes.about(self._checkpoint, name).get("frozen"):
                obj.load_state_dict(saved, strict=False)
            else:
                obj.load_state_dict(saved)
            del saved
            self._backend.cut()

    def _choose_trees(self, training: bool) -> dict[str, Any]:
        entries, ranks = self._checkpoint.manifest.entries, self._run.ranks
        trees = {}
        for name in self._objects:
            if name not in entries:
                continue
            entry = entries[name]
            if training and entry.per_rank and len(entry.trees) != ranks.size:
                raise ConfigError(
                    f"cannot resume from {self._checkpoint.url}: {name} was saved for each of "
                    f"{len(entry.trees)} ranks, and there are now {ranks.size}. Use as many as "
                    "before: per-rank state and per-rank streams cannot follow a new layout."
                )
            trees[name] = entry.trees[ranks.rank % len(entry.trees)]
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
            if obj is self._run.stream:
                yield ref.key, _HOST
            elif isinstance(obj, nn.Module) and fresh is not None:
                place = self._like(fresh)  # load_state_dict copies it to the device itself
                yield ref.key, place if place.like is not None else _HOST
            else:
                yield ref.key, self._place_of(ref, fresh)

    def _place_of(self, ref: Ref, fresh: Tensor | None) -> _Place:
        """For a tracked object's tensor. It may have made or moved that since it was built."""
        stored = self._tensors[ref.key]
        same_layout = self._checkpoint.manifest.layout == self._backend.layout
        if not same_layout and fresh is not None:
            return self._like(fresh) if fresh.device.type == self._backend.device.type else _HOST
        if stored.host:
            return _HOST
        if same_layout and not stored.sharded:
            return _Place(on_device=True)
        candidates = [*([] if fresh is None else [fresh]), *self._run.state.model.parameters()]
        alike = [tensor for tensor in candidates if list(tensor.shape) == stored.shape]
        return next((self._like(t) for t in alike if self._backend.is_sharded(t)), _Place(True))

    def _like(self, tensor: Tensor) -> _Place:
        return _Place(on_device=True, like=tensor if self._backend.is_sharded(tensor) else None)

    def _boxes(self, key: str, place: _Place) -> list[Box]:
        shape = self._tensors[key].shape
        return self._backend.boxes(shape, place.like) if place.on_device else [Box.whole(shape)]

    def _decode(self, name: str) -> Any:
        parts, tensors = self._parts.pop(name), {}
        for key, place in self._places[name].items():
            held = parts.pop(key)  # so that the host's copy goes as soon as the device has one
            shape = self._tensors[key].shape
            tensors[key] = (
                self._backend.assemble(held, shape, place.like) if place.on_device else held[0]
            )
        return self._checkpoint.decode(self._trees[name], tensors.__getitem__, tensors.__getitem__)

    def _match(self, name: str, optimizer: Optimizer, saved: Any) -> list[tuple[Tensor, Any, Any]]:
        """Each parameter, its group and its saved state. They go by name: the order may change."""
        facts = changes.about(self._checkpoint, name)
        before, now = facts["names"], capture.about(name, optimizer, self._run)["names"]
        if None in before or None in now:
            before, now = range(len(before)), range(len(now))
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        old_groups = [n for n, group in enumerate(saved["param_groups"]) for _ in group["params"]]
        new_groups = [n for n, group in enumerate(optimizer.param_groups) for _ in group["params"]]
        moved = {*zip(before, old_groups, strict=True)} ^ {*zip(now, new_groups, strict=True)}
        if moved or len(saved["param_groups"]) != len(optimizer.param_groups):
            names = some(sorted({str(parameter) for parameter, _ in moved}))
            raise changes.refusal(self._checkpoint, f"{name} has other parameter groups ({names})")
        index_of = dict(zip(before, indices, strict=True))
        return [
            (parameter, optimizer.param_groups[group], saved["state"].get(index_of[label], {}))
            for parameter, label, group in zip(
                parameters_of(optimizer), now, new_groups, strict=True
            )
        ]

    def _load_optimizer(self, name: str, optimizer: Optimizer, saved: Any) -> None:
        matched = self._match(name, optimizer, saved)
        groups = optimizer.state_dict()["param_groups"]
        fresh = [dict(group) for group in groups]
        for group, old in zip(groups, saved["param_groups"], strict=True):
            group.update({k: v for k, v in old.items() if k not in ("params", "param_names")})
        for number, key in changes.changed_arguments(self._run, self._checkpoint, name):
            groups[number][key] = fresh[number][key]
            if key == "lr" and "initial_lr" in fresh[number]:
                groups[number]["initial_lr"] = fresh[number]["initial_lr"]

        shared = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
        state = {index: values for index, (_, _, values) in enumerate(matched) if values}
        optimizer.load_state_dict({**saved, "state": state | shared, "param_groups": groups})

        # torch has moved and cast the state to suit each parameter, which a fresh run does not do.
        facts = changes.about(self._checkpoint, name)
        if sorted(facts["dtypes"]) == sorted(str(p.dtype) for p, _, _ in matched):
            for parameter, _, values in matched:
                if values:
                    optimizer.state[parameter].update(values)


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
