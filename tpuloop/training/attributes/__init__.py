"""Save and restore what hooks leave on the engine and on State's modules.

A resume builds the job afresh, so a checkpoint needs only what differs from the job as it was
built. The tensors that `setup` makes are saved in any case, since they may be copies of weights
that a resume has not loaded by then.
"""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from tpuloop import values
from tpuloop.backends.base import Backend
from tpuloop.checkpoint.encoding import encode
from tpuloop.checkpoint.snapshot import Item, state_of
from tpuloop.data.seeding import search_data
from tpuloop.errors import some
from tpuloop.process import in_bytes, say, warn_once
from tpuloop.state import ATTRIBUTES, State
from tpuloop.training.attributes.graph import Graph, Node, set_fields
from tpuloop.training.attributes.records import Changes, Rebuild, Record
from tpuloop.values import ABSENT

_LARGE = 2**24  # bytes, by which a value may grow before that is said
_RECORD = 200  # bytes that each object takes in a manifest, at a guess
_SMALL = 2**18  # bytes of a tensor that may be a setting


class Attributes:
    """Make it before `setup`, and call `finish_building` after. `data` has the datasets and the
    collate functions.
    """

    def __init__(self, engine: Any, state: State, backend: Backend, data: Iterable[Any]) -> None:
        self._engine, self._state, self._backend = engine, state, backend
        self._data = {str(number): each for number, each in enumerate(data)}
        self._placed: list[nn.Module] = []
        self._fixed = self._data_ids()
        self._bulk: dict[int, Any] | None = None  # the long containers from before `setup`
        self._early: Graph | None = self._graph()
        self._said: set[str] = set()
        self._left: Graph | None = None

    def finish_building(self) -> None:
        assert self._early is not None
        early, self._early = self._early.nodes, None
        self._bulk = {key: node.value for key, node in early.items() if values.is_rows(node.value)}
        self._fixed = self._data_ids()
        self._built = self._graph()
        if unheld := [each for each in self._state.placed if id(each) not in self._built.nodes]:
            self._placed = [each for each in unheld if id(each) not in self._ignored()]
            self._built = self._graph()
        self._checksums: dict[str, str] = {}  # of the contents that are saved only if they change
        first_values: dict[str, str] = {}  # and of small ones that always are
        self._state.first_values[ATTRIBUTES] = first_values
        self._sizes = collections.Counter[str]()
        for key, node in self._built.nodes.items():
            if node.kind != "contents":
                continue
            value = node.value
            is_sharded = isinstance(value, Tensor) and self._backend.layout.is_sharded(value)
            may_be_weights = key not in early and _size(_contents_of(value), only_arrays=True)
            # A generator may have had no seed, and a sharded tensor cannot be read on one rank.
            if not (may_be_weights or is_sharded or values.is_generator(value)):
                self._checksums[node.path] = self._digest(_contents_of(value))
                continue
            self._sizes[node.owner] += _size(_contents_of(value))
            if type(value) in (Tensor, np.ndarray) and not is_sharded and _size(value) <= _SMALL:
                first_values[node.path] = self._digest(value)

    def item(self) -> Item | None:
        """What to save, if any rank has anything. Every rank must ask."""
        now = self._graph()
        changes = Changes(self._built, now, self._is_as_built)
        self._report(changes, now)
        records, group = changes.records, self._backend.group
        if not any(group.all_max([bool(records)])):
            return None
        tensors: dict[str, Tensor] = {}
        if group.size > 1:
            encode(records, "", lambda path, tensor: str(id(tensors.setdefault(path, tensor))))
        own = {path: self._digest(tensor) for path, tensor in tensors.items()}
        ranks = group.all_gather(own)
        differing = {
            id(t) for path, t in tensors.items() if any(r.get(path) != own[path] for r in ranks)
        }
        shared = set(map(id, tensors.values())) - differing
        names = [f"self.{field[0]}" for field in records.get("self", {}).get("fields", [])]
        names += changes.owners.values()
        on_accelerator = self._backend.device.type != "cpu"
        return Item(
            records,
            on_host=lambda tensor: on_accelerator and tensor.is_cpu,
            per_rank=True,
            about={
                "first values": self._state.first_values[ATTRIBUTES],
                "names": [
                    name for name in dict.fromkeys(names) if name not in ("self", "self.state")
                ],
            },
            is_shared=lambda tensor: id(tensor) in shared,
        )

    def state_dict(self) -> dict[str, Record]:
        """The built tensors where a checkpoint has them, for a restore to place its own alike."""
        nodes = self._built.nodes.values()
        return {
            node.path: {"value": node.value} for node in nodes if isinstance(node.value, Tensor)
        }

    def load_state_dict(self, records: dict[str, Record]) -> None:
        rebuild = Rebuild(self._built, records)
        for path in records:  # they stay saved, also if this launch was built with these values
            self._checksums.pop(path, None)
        if rebuild.kept:
            say(
                f"{some(rebuild.kept)} is now built with another value, which replaces the "
                "checkpoint's."
            )
        if rebuild.missing:
            warn_once(
                f"{some(rebuild.missing)} cannot be restored, since the job has not imported its "
                "class. Import that before the run starts, or build the object in setup()."
            )

    def close(self) -> None:
        """Note how the launch has left the engine."""
        self._left = self._graph()

    def undo(self) -> None:
        """Take back what the last launch did to the engine, but not what the user did since."""
        left, now = self._left, self._graph().nodes
        for key, built in self._built.nodes.items():
            if left is None or key not in now or key not in left.nodes or built.kind != "fields":
                continue
            fields, at_end = now[key].fields, left.nodes[key].fields
            names = {**built.fields, **fields}
            own = {k for k in names if fields.get(k, ABSENT) is at_end.get(k, ABSENT)}
            new = {k: (built.fields if k in own else fields).get(k, ABSENT) for k in names}
            is_states = built.owner in self._state.entries() or built.value is self._state
            if not is_states and not isinstance(built.value, tuple):
                set_fields(built.value, fields, {k: v for k, v in new.items() if v is not ABSENT})

    def _graph(self) -> Graph:
        engine = self._engine
        classes = [
            kind for kind in type(engine).__mro__[:-1] if kind.__module__ != "tpuloop.engine"
        ]
        roots = self._state.entries() | {"self.state": self._state, "self": engine}
        roots["self.config.params"] = engine.config.params
        roots |= {f"class {kind.__name__}": kind for kind in reversed(classes)}
        roots |= {f"placed module {number}": each for number, each in enumerate(self._placed)}
        return Graph(roots, self._state, self._fixed, self._is_bulk)

    def _is_bulk(self, value: Any) -> bool:
        """Whether a container is compared and saved as one value."""
        if not values.is_rows(value):
            return False
        return self._bulk is None or id(value) in self._bulk or _is_plain(value)

    def _data_ids(self) -> set[int]:
        """Those of the datasets and the collate functions, and of the datasets inside them."""
        found = (each.value for each in search_data(self._data).found.values())
        inner = [each for each in found if isinstance(each, Dataset | DataLoader)]
        self._held = inner  # so that no id is used again
        return set(map(id, [*self._data.values(), *inner])) - set(
            map(id, self._state.entries().values())
        )

    def _ignored(self) -> set[int]:
        names = {name: getattr(self._engine, name, None) for name in self._state.ignored}
        return set(search_data(names).found)

    def _is_as_built(self, node: Node) -> bool:
        return node.path in self._checksums and self._checksums[node.path] == self._digest(
            _contents_of(node.value)
        )

    def _digest(self, value: Any) -> str:
        backend = self._backend

        def read(tensor: Tensor) -> Tensor | None:
            return None if backend.layout.is_sharded(tensor) else backend.device.read([tensor])[0]

        return values.digest(value, read)

    def _report(self, changes: Changes, now: Graph) -> None:
        """Each name once a launch."""
        lost = self._unsaid(path for path, value in changes.lost.items() if _is_users_code(value))
        if lost:
            warn_once(
                f"a hook has changed {some(lost)}, which holds code, so a resume finds it as it "
                "was built. Build it from the start, and have the hook only turn it on or off."
            )
        entries = self._state.entries()
        foreign = [
            n.path
            for n in now.nodes.values()
            if n.kind == "foreign"
            and n.owner not in entries
            and (n.path == n.owner or hasattr(type(n.value), "__next__"))
        ]
        if names := self._unsaid([*foreign, *changes.lost]):
            say(
                f"Checkpoints cannot hold {some(names, 10)}, so a resume finds "
                f"{'them as they were' if len(names) > 1 else 'it as it was'} built. If training "
                "depends on what changes there, keep that in numbers, arrays or an object with a "
                "state_dict, made in setup(). If not, state.ignore() drops this line."
            )
        sizes = collections.Counter[str]()
        for path, record in changes.records.items():
            sizes[changes.owners[path]] += _size(record) + _RECORD
        for name in self._unsaid(k for k, size in sizes.items() if size > self._sizes[k] + _LARGE):
            say(
                f"{name} has grown to {in_bytes(sizes[name])}, and every checkpoint holds it. If "
                "it is a cache on the engine, name it in state.ignore() in setup()."
            )

    def _unsaid(self, names: Iterable[str]) -> list[str]:
        new = [name for name in dict.fromkeys(names) if name not in self._said]
        self._said.update(new)
        return new


def _contents_of(value: Any) -> Any:
    has_state = hasattr(type(value), "state_dict") and not isinstance(value, values.CONTAINERS)
    return state_of(value) if has_state else value


def _is_users_code(value: Any) -> bool:
    function = getattr(value, "func", value)
    return callable(function) and values.is_users(getattr(function, "__module__", "builtins"))


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it is nothing but scalars and Python's own containers of them."""
    if (type(value) not in values.CONTAINERS and depth) or depth > 8:
        return values.is_scalar(value)
    if not isinstance(value, values.CONTAINERS):
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return all(values.is_scalar(item) or _is_plain(item, depth + 1) for item in items)


def _size(value: Any, only_arrays: bool = False, depth: int = 0) -> int:
    """Roughly, in bytes."""
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, values.CONTAINERS) and depth < 8:
        return sum(_size(item, only_arrays, depth + 1) for item in values.items_of(value).values())
    return 0 if only_arrays else len(value) if isinstance(value, str | bytes) else 8
