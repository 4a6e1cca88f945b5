"""The objects that hang on the engine and on State's modules, each with its fields."""

import collections
import enum
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop import values
from tpuloop.schedule import WarmupDecay
from tpuloop.state import State
from tpuloop.values import ABSENT

Fields = dict[Any, Any]
# What a checkpoint takes of an object:
#   fields: its attributes or items     contents: its values, its state or its state_dict()
#   loaded: its fields, as State has its contents     fixed: nothing, since it is data or code
#   foreign: nothing, since it cannot be stored
Kind = Literal["fields", "contents", "loaded", "fixed", "foreign"]

_HOOK_TABLES = {name for name in vars(nn.Module()) if name.endswith(("hooks", "kwargs", "called"))}
_ON_OPTIMIZERS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks", "step"
_ON_TENSORS = "_backward_hooks", "_post_accumulate_grad_hooks"
_ON_SCHEDULES = "base_lrs", "warmup_steps", "decay", "final_factor", "total_steps", "decay_steps"
_ON_STATE = {*vars(State()), *State.__annotations__}
_THE_LOOPS = "_tpuloop", "_compiled_call_impl"


class Node(NamedTuple):
    path: str  # by which it was first reached, such as self.weights['kl']
    owner: str  # the attribute of the engine, or the entry of State, that it belongs to
    value: Any
    kind: Kind
    fields: Fields


class Graph:
    """`roots` are by name. `fixed` has the ids of objects to leave alone, such as datasets."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        state: State,
        fixed: Collection[int],
        is_bulk: Callable[[Any], bool],
    ) -> None:
        self._engine, self._state, self._fixed, self._is_bulk = roots["self"], state, fixed, is_bulk
        self._entries = set(map(id, state.entries().values()))
        saved = [each for each in state.entries().values() if isinstance(each, nn.Module)]
        self.weights = {  # by their memory
            values.memory_of(tensor): tensor
            for module in (inner for each in saved for inner in each.modules())
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None and name not in module._non_persistent_buffers_set
        }
        self.nodes: dict[int, Node] = {}  # by id, each before what it holds
        self.by_path: dict[str, Node] = {}
        for name, root in roots.items():
            self.add(name, name, root)

    def add(self, path: str, owner: str, root: Any) -> None:
        queue = collections.deque([(path, owner, root)])
        while queue:
            path, owner, value = queue.popleft()
            if id(value) in self.nodes or values.is_scalar(value):
                continue
            while path in self.by_path:
                path += "'"
            kind = self._kind(value)
            fields = self._fields(value, kind) if kind in ("fields", "contents", "loaded") else {}
            self.nodes[id(value)] = self.by_path[path] = Node(path, owner, value, kind, fields)
            is_top = value is self._engine or isinstance(value, type | State)
            for number, (key, item) in enumerate(fields.items()):
                inner = path_to(path, value, key, number)
                queue.append((inner, inner if is_top else owner, item))
            if kind in ("fields", "contents") and has_attributes_too(value):
                queue.append((f"{path}.__dict__", owner, vars(value)))

    def is_weight(self, value: Any) -> bool:
        """Whether it is a tensor that State saves, or a view of one."""
        return isinstance(value, Tensor | np.ndarray) and values.memory_of(value) in self.weights

    def _kind(self, value: Any) -> Kind:
        kind = type(value)
        if value is self._state:
            return "fields"
        if value is self._engine or (
            isinstance(value, type) and value in type(self._engine).__mro__
        ):
            return "fields"
        if id(value) in self._fixed or isinstance(value, State | enum.Enum):
            return "fixed"
        if self.is_weight(value) or (
            id(value) in self._entries and not isinstance(value, nn.Module)
        ):
            return "loaded"
        if isinstance(value, np.ndarray):  # one that is read-only or in a file is data
            return "contents" if kind is np.ndarray and value.flags.writeable else "fixed"
        if isinstance(value, Tensor):
            return "contents" if values.is_dense(value) else "foreign"
        if values.is_generator(value) or isinstance(value, set | frozenset) or self._is_bulk(value):
            return "contents"
        is_module = isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule)
        if is_module or isinstance(value, values.CONTAINERS):
            return "fields"
        if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
            return "contents"
        package = type(self._engine).__module__.partition(".")[0]  # the user's may be installed
        is_beside_engine = package != "tpuloop" and kind.__module__.partition(".")[0] == package
        if not isinstance(value, type) and (values.is_record(kind) or is_beside_engine):
            return "fields"
        return "fixed" if callable(value) or kind is type(np) else "foreign"

    def _fields(self, value: Any, kind: Kind) -> Fields:
        if isinstance(value, Tensor):
            is_parameter = isinstance(value, nn.Parameter)
            hooks = {name: getattr(value, name) for name in _ON_TENSORS if getattr(value, name)}
            grad = {"grad": value.grad} if kind == "contents" and _has_grad(value) else {}
            own = {k: v for k, v in vars(value).items() if k[0] != "_"} if is_parameter else {}
            return {"requires_grad": value.is_leaf and value.requires_grad} | hooks | grad | own
        if isinstance(value, Optimizer):
            own = {k: v for k, v in vars(value).items() if k[0] != "_" and values.is_scalar(v)}
            return own | {
                k: vars(value)[k] for k in _ON_OPTIMIZERS if _is_users(vars(value).get(k))
            }
        if value is self._state:
            return {name: item for name, item in vars(value).items() if name not in _ON_STATE}
        if isinstance(value, WarmupDecay):
            return {name: getattr(value, name) for name in _ON_SCHEDULES}
        if kind != "fields":
            return {}
        if isinstance(value, values.CONTAINERS):
            return values.items_of(value)
        if isinstance(value, type):
            found = {k: v for k, v in vars(value).items() if k[:2] != "__" and k != "_abc_impl"}
            found = {k: v for k, v in found.items() if not hasattr(type(v), "__get__")}
        else:
            found = values.attributes_of(value)
        if value is self._engine or isinstance(value, type):
            left_out = {"config", "state", "eval_name", *self._state.ignored}
            found = {name: item for name, item in found.items() if name not in left_out}
        if isinstance(value, nn.Module):
            found = {k: v for k, v in found.items() if k not in _HOOK_TABLES or v}
            for name in value._parameters:  # weight_norm and the like compute `weight` from these
                found.pop(name.removesuffix("_orig").removesuffix("_v"), None)
        return {name: item for name, item in found.items() if name not in _THE_LOOPS}


def has_attributes_too(value: Any) -> bool:
    """Whether it is a container of a class of the user's, which may have more than its items."""
    is_users = isinstance(value, values.CONTAINERS) and values.is_users(type(value).__module__)
    return is_users and bool(type(value).__dictoffset__) and vars(value) is not value


def _has_grad(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.grad is not None


def _is_users(hook: Any) -> bool:
    """A scheduler wraps its optimizer's `step`, to count the calls."""
    return bool(hook) and not hasattr(hook, "_wrapped_by_lr_sched")


def path_to(path: str, holder: Any, key: Any, number: int) -> str:
    """A key that is not text may be an id or an object, so there the item's place stands for it."""
    if not isinstance(holder, values.CONTAINERS):
        return f"{path}.{key}"
    for table in ("._modules", "._parameters", "._buffers"):
        if path.endswith(table):
            return f"{path.removesuffix(table)}.{key}"
    return f"{path}[{key if isinstance(key, str) else number!r}]"


def set_fields(obj: Any, old: Fields, new: Fields) -> None:
    if isinstance(obj, values.CONTAINERS):
        values.set_items(obj, new)
        return
    for name in {**old, **new}:
        value = new.get(name, ABSENT)
        if value is old.get(name, ABSENT):
            continue
        if isinstance(obj, Tensor | type) or name in values.slots_of(obj):
            kind: Any = type if isinstance(obj, type) else object  # a dataclass may be frozen
            kind.__delattr__(obj, name) if value is ABSENT else kind.__setattr__(obj, name, value)
        elif value is not ABSENT:
            vars(obj)[name] = value
        elif name in _HOOK_TABLES:
            vars(obj)[name] = collections.OrderedDict()
        else:
            vars(obj).pop(name, None)
