"""Read the tensors in weight files that other tools wrote. No code in them is ever run."""

import collections
import contextlib
import json
import pickle
import re
import tempfile
import types
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from tpuloop.checkpoint.run_folder import open_storage
from tpuloop.checkpoint.storage import Storage
from tpuloop.errors import ConfigError
from tpuloop.hf import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_WINDOW = 32 * 2**20

Values = list[tuple[str, Any]]  # by dotted path; two paths may be spelt alike


class NoWeights(ConfigError):
    """There is no model's file at a location."""


def read(location: str) -> Values:
    """Every value in a file or a Transformers folder. Tensors are mapped, where they can be."""
    storage, name = _locate(location)
    return _read_file(storage, name) if name else _read_folder(storage)


def read_adapter(location: str) -> tuple[Values, dict[str, Any]] | None:
    """The tensors and the settings of the PEFT adapter in a folder, if it has one."""
    storage, name = _locate(location)
    found = [] if name else storage.list("")
    names = [each for each in (ADAPTER_WEIGHTS, "adapter_model.bin") if each in found]
    if not names or ADAPTER_CONFIG not in found:
        return None
    return _read_file(storage, names[0]), _read_json(storage, ADAPTER_CONFIG)


def _locate(location: str) -> tuple[Storage, str | None]:
    """A folder, and the file in it, if `location` is one."""
    parent, _, name = location.rstrip("/").rpartition("/")
    storage = open_storage(parent or ("/" if location.startswith("/") else "."))
    if storage.list("").get(name) is not None:
        return storage, name
    storage = open_storage(location)
    found = storage.list("")
    steps = [int(match[1]) for name in found if (match := re.fullmatch(r"checkpoint-(\d+)", name))]
    if steps and not any(name.startswith((*_WEIGHT_FILES, ADAPTER_WEIGHTS)) for name in found):
        return open_storage(storage.url(f"checkpoint-{max(steps)}")), None  # a Trainer's output
    return storage, None


def _read_folder(storage: Storage) -> Values:
    found = storage.list("")
    for name in _WEIGHT_FILES:
        if name in found:
            return _read_file(storage, name)
        if (index := f"{name}.index.json") in found:
            shards = set(_read_json(storage, index)["weight_map"].values())
            if not shards <= found.keys():
                raise ConfigError(f"init_from: {storage.url(index)} names files that are not there")
            return [value for shard in sorted(shards) for value in _read_file(storage, shard)]
    raise NoWeights(
        f"init_from: {storage.root} is missing, or is not a weight file, a tpuloop run with a "
        f"checkpoint, or a folder with {' or '.join(_WEIGHT_FILES)}. A model on the hub is named "
        "hf://org/name."
    )


def _read_json(storage: Storage, name: str) -> Any:
    try:
        return json.loads(storage.read(name, 2**26))
    except ValueError as error:
        raise ConfigError(f"init_from: cannot read {storage.url(name)}: {error}") from None


def _read_file(storage: Storage, name: str) -> Values:
    with _open(storage, name) as file:
        try:
            values = list(named_leaves(_load(file)))
        except Exception as error:  # whatever a damaged file makes the readers raise
            why = str(error).partition("\n")[0][:200]
            raise ConfigError(f"init_from: cannot read {storage.url(name)}: {why}") from None
    if not any(isinstance(value, Tensor) for _, value in values):
        raise ConfigError(
            f"init_from: {storage.url(name)} holds no state dict. A whole pickled module cannot "
            "be read without running its code: save its state_dict()."
        )
    return values


@contextlib.contextmanager
def _open(storage: Storage, name: str) -> Iterator[IO[bytes]]:
    """A bucket's file is copied to the disk, from where it can be mapped."""
    if storage.local:
        with open(storage.url(name), "rb") as file:
            yield file
        return
    size, window = storage.list("")[name] or 0, memoryview(bytearray(_WINDOW))
    with tempfile.NamedTemporaryFile() as copy:  # a mapping outlasts the file's name
        for offset in range(0, size, _WINDOW):
            copy.write(window[: storage.read_into(name, offset, window[: size - offset])])
        copy.seek(0)
        yield copy


def named_leaves(
    state: Any, path: str = "", inside: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Each value that is not a plain container, under a name such as `layers[0].weight`."""
    if id(state) in inside:  # a container that holds itself
        return
    if isinstance(state, Mapping):
        for key, value in state.items():
            yield from named_leaves(
                value, f"{path}.{key}" if path else str(key), (*inside, id(state))
            )
    elif isinstance(state, list | tuple | collections.deque):
        for number, value in enumerate(state):
            yield from named_leaves(value, f"{path}[{number}]", (*inside, id(state)))
    else:
        yield path, state


def holds_tensors(value: Any) -> bool:
    """Whether it is a tensor, or stands for an object that had some and could not be read."""
    return isinstance(value, Tensor) or (isinstance(value, _Blank) and value.had_tensors)


def _load(file: IO[bytes]) -> Any:
    head = file.read(9)
    file.seek(0)
    if head[8:] == b"{":  # safetensors: an 8-byte length, and then JSON
        return safetensors.torch.load_file(file.name)
    if not head.startswith(b"PK"):  # torch's format before it was a zip file
        return torch.load(file, map_location="cpu", weights_only=True)
    if any(name.endswith("/constants.pkl") for name in zipfile.ZipFile(file).namelist()):
        raise ValueError("it is a TorchScript program, not a state dict")
    # Even with blanks allowed for every class, weights_only=True refuses a whole file for one
    # defaultdict, deque or subclass of dict, or for pickle protocol 4. Ours skips over those.
    module: Any = types.SimpleNamespace(__name__="tensors_only", Unpickler=_TensorsOnly)
    return torch.load(file.name, "cpu", pickle_module=module, weights_only=False, mmap=True)


class _Blank:
    """Stands for any class or function that a pickle names, and does nothing."""

    had_tensors = False

    def __new__(cls, *parts: Any, **named: Any) -> "_Blank":
        return super().__new__(cls)(parts, named)

    def __call__(self, *parts: Any) -> "_Blank":
        self.had_tensors |= any(holds_tensors(value) for _, value in named_leaves(parts))
        return self

    __setitem__ = __setstate__ = append = add = __call__


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        # Fresh functions, since a pickle can set attributes on whatever it is given.
        known = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch.storage.UntypedStorage": torch.UntypedStorage,
            "torch._utils._rebuild_tensor_v2": lambda *a: torch._utils._rebuild_tensor(*a[:4]),
            "torch._utils._rebuild_tensor_v3": lambda *a: torch._utils._rebuild_tensor_v3(*a[:7]),
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            # An XLA tensor is saved as a CPU tensor, with the device to move it to.
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, t, *_: data.to(t),
        }
        return known.get(f"{module}.{name}") or type("Blank", (_Blank,), {})
