"""State as JSON that keeps its types, with the tensors set apart. Decoding never runs code.

None, bools, text, lists, and numbers that JSON holds exactly stand for themselves. Anything else
is an object with one key, which names its type.
"""

import base64
import collections
import math
import pathlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpuloop.errors import CheckpointError

MAX_DEPTH = 40

DTYPES: dict[str, torch.dtype] = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype) and not re.match(r"torch\.(q|bits)", str(value))
}
_SEQUENCES = {kind.__name__.lower(): kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {"dict": dict, "counter": collections.Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float, str)}
_NUMPY_DTYPE = re.compile(r"[<>|][biufcmMSU]\d{1,6}(\[\w{1,8}\])?")


def encode(value: Any, path: str, store: Callable[[str, Tensor], str], depth: int = 0) -> Any:
    """`store(path, tensor)` keeps a tensor and returns its key."""
    kind = type(value)
    if value is None or kind is bool or kind is str:
        return value
    if kind is int:
        return value if abs(value) < 2**63 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_quantized or value.is_meta:
            raise _refusal(path, "it is a sparse, quantized or meta tensor")
        return {"tensor": store(path, value)}
    if depth >= MAX_DEPTH:
        raise _refusal(path, f"it nests more than {MAX_DEPTH} deep, or contains itself")

    def inner(item: Any, name: object) -> Any:
        return encode(item, f"{path}/{name}", store, depth + 1)

    def items() -> list[Any]:
        return [inner(item, number) for number, item in enumerate(value)]

    def pairs() -> list[Any]:
        if any(isinstance(key, Tensor) for key in value):
            raise _refusal(path, "it has a tensor as a key")
        return [[inner(key, key), inner(item, key)] for key, item in value.items()]

    if kind is list:
        return items()
    if kind in _TAGS:
        return {_TAGS[kind]: pairs() if isinstance(value, dict) else items()}
    if kind is collections.OrderedDict:  # a module's state_dict() keeps its versions in _metadata
        return {"ordered": [pairs(), inner(getattr(value, "_metadata", None), "_metadata")]}
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return {"defaultdict": [pairs(), value.default_factory.__name__]}
    if kind is collections.deque:
        return {"deque": [items(), value.maxlen]}
    if kind is np.ndarray and _NUMPY_DTYPE.fullmatch(value.dtype.str):
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {"ndarray": [value.dtype.str, list(value.shape), store(path, data)]}
    if isinstance(value, np.generic) and _NUMPY_DTYPE.fullmatch(value.dtype.str):
        return {"numpy": [value.dtype.str, value.tobytes()[: value.dtype.itemsize].hex()]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is complex:
        return {"complex": [repr(value.real), repr(value.imag)]}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind is torch.dtype and value in DTYPES.values():
        return {"dtype": str(value).removeprefix("torch.")}
    if kind is torch.device:
        return {"device": str(value)}
    if isinstance(value, pathlib.Path):
        return {"path": str(value)}
    raise _refusal(path, f"it is a {kind.__module__}.{kind.__qualname__}")


def decode(
    tree: Any,
    tensor: Callable[[str], Any],
    array: Callable[[str, np.dtype[Any], list[int]], Any],
    depth: int = 0,
) -> Any:
    """The reverse of `encode`. `tensor` and `array` give what was stored under a key."""
    if not isinstance(tree, list | dict):
        return tree
    if depth > MAX_DEPTH:
        raise ValueError(f"state nests more than {MAX_DEPTH} deep")

    def inner(item: Any) -> Any:
        return decode(item, tensor, array, depth + 1)

    def mapping(pairs: Any) -> dict[Any, Any]:
        return {inner(key): inner(item) for key, item in pairs}

    if isinstance(tree, list):
        return [inner(item) for item in tree]
    ((tag, body),) = tree.items()
    if tag == "tensor":
        return tensor(body)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([inner(item) for item in body])
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](mapping(body))
    if tag == "ordered":
        ordered: Any = collections.OrderedDict(mapping(body[0]))
        if body[1] is not None:
            ordered._metadata = inner(body[1])
        return ordered
    if tag == "defaultdict":
        return collections.defaultdict(_FACTORIES[body[1]], mapping(body[0]))
    if tag == "deque":
        return collections.deque([inner(item) for item in body[0]], body[1])
    if tag == "ndarray":
        return array(body[2], _numpy_dtype(body[0]), body[1])
    return _LEAVES[tag](body)


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if not _NUMPY_DTYPE.fullmatch(name):
        raise ValueError(f"{name!r} is not a plain NumPy dtype")
    return np.dtype(name)


def _numpy_scalar(body: list[str]) -> Any:
    dtype = _numpy_dtype(body[0])
    return np.frombuffer(bytes.fromhex(body[1]), dtype)[0] if dtype.itemsize else dtype.type()


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "int": lambda body: int(body, 16),
    "float": float,
    "complex": lambda body: complex(*map(float, body)),
    "bytes": base64.b64decode,
    "range": lambda body: range(*body),
    "numpy": _numpy_scalar,
    "dtype": DTYPES.__getitem__,
    "device": lambda body: torch.device(str(body)),
    "path": pathlib.Path,
}


def _refusal(path: str, why: str) -> CheckpointError:
    return CheckpointError(
        f"cannot save {path}: {why}. Checkpoints hold no pickles, so state_dict() must return "
        "tensors, NumPy arrays, numbers, text, and plain containers of them."
    )
