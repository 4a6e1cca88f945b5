"""Describe a State to the checkpoint code, which knows only plain values."""

import collections
import contextlib
import importlib.metadata
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop.backends.base import Backend
from tpuloop.checkpoint.manifest import Header, checksum
from tpuloop.checkpoint.slices import tensor_checksum
from tpuloop.checkpoint.snapshot import Item, state_of
from tpuloop.schedule import WarmupDecay
from tpuloop.state import Cursor, State, parameters_of

_SMALL = 2**16  # a buffer with more values is not a setting


def header(config: dict[str, Any], state: State, backend: Backend) -> Header:
    return Header(
        step=state.step,
        samples=state.samples,
        epoch=state.epoch,
        total_steps=state.total_steps,
        dataset_length=state.dataset_length,
        layout=backend.description,
        environment=environment(state, backend),
        seconds=state.seconds,
        config=config,
        progress=state.progress.model_copy(deep=True),
        differences=state.differences,
        rules=state.rules,
    )


def environment(state: State, backend: Backend) -> dict[str, str]:
    """What else decides the last bits of a result."""
    return versions(state) | {"threads": str(torch.get_num_threads())} | backend.device.settings()


def versions(state: State) -> dict[str, str]:
    """Of the libraries that compute, and of those that hold the code of the model."""
    classes = {type(obj) for obj in (*state.submodules, *state.entries().values())}
    packages = {base.__module__.partition(".")[0] for kind in classes for base in kind.__mro__}
    versions = {}
    for name in dict.fromkeys(["torch", "tpuloop", "numpy", "torch_xla", *sorted(packages)]):
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    if torch._C._get_privateuse1_backend_name() == "tpu":
        versions["torch_tpu"] = importlib.metadata.version("torch_tpu")
    if "libtpu" in sys.modules:  # a TPU's compiler is in there
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions["libtpu"] = importlib.metadata.version("libtpu")
    return versions


def items(state: State, device_type: str, with_frozen: bool) -> dict[str, Item]:
    found = {}
    for name, obj in state.entries().items():
        saved = _optimizer_state(obj) if isinstance(obj, Optimizer) else state_of(obj)
        about: dict[str, Any] = {"type": type_name(obj), "built": state.arguments.get(name)}
        if state.first_values.get(name):
            about["first values"] = state.first_values[name]
        if isinstance(obj, Optimizer):
            about["names"] = parameter_names(obj, state)
            about["dtypes"] = [str(parameter.dtype) for parameter in parameters_of(obj)]
            if state.groups[name] != in_groups(about["names"], obj.param_groups):
                about["built groups"] = state.groups[name]
        if isinstance(obj, WarmupDecay):
            about["rates"] = obj.get_lr()  # the optimizer has others if a hook has set them
        if name == "model" and state.setup_needs_weights:
            about["for setup"] = True
        if name == "model" and not with_frozen:
            about["frozen"] = {
                key: state.checksums[key] for key in state.unsaved_frozen if key in saved
            }
            for key in about["frozen"]:
                del saved[key]
        on_host = _host_test(obj, saved, device_type)
        found[name] = Item(
            saved, on_host, name in state.per_rank, about, _equality_test(obj, state)
        )
    return found


def named_parameters(state: State) -> dict[str, Tensor]:
    """The model's names as they are, and other modules' behind their tracked name."""
    found: dict[str, Tensor] = {}
    for owner, obj in state.entries().items():
        if isinstance(obj, nn.Module):
            for name, parameter in obj.named_parameters():
                found[name if owner == "model" else f"{owner}/{name}"] = parameter
    return found


def parameter_names(optimizer: Optimizer, state: State) -> list[Any]:
    """None stands for a parameter that is in no module."""
    names = {id(p): name for name, p in reversed(named_parameters(state).items())}
    return [names.get(id(parameter)) for parameter in parameters_of(optimizer)]


def in_groups(labels: Iterable[Any], groups: list[dict[str, Any]]) -> list[list[Any]]:
    """One label for each parameter, cut into an optimizer's groups."""
    remaining = iter(labels)
    return [[next(remaining) for _ in group["params"]] for group in groups]


def type_name(obj: Any) -> str:
    """Without the user's module, which may be __main__ in one launch and my_job in the next."""
    kind = type(obj)
    return ("torch " if kind.__module__.startswith("torch.") else "") + kind.__qualname__


def first_values(obj: Any, backend: Backend) -> dict[str, str]:
    """Checksums of the buffers and plain values that an object was built with.

    A restore overwrites these, so a resume must tell a user who has changed one.
    """
    if isinstance(obj, Optimizer | LRScheduler | Cursor):
        return {}
    sums, tensors = {}, {}
    for path, value in _leaves(state_of(obj), ""):
        if isinstance(value, int | float | str):
            sums[path] = checksum(repr(value).encode())
        elif type(value) is Tensor and _is_small(value) and not backend.layout.is_sharded(value):
            tensors[path] = value
    for path, copy in zip(tensors, backend.device.read(list(tensors.values())), strict=True):
        sums[path] = tensor_checksum(copy)
    return sums


def _is_small(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)
    return is_dense and tensor.numel() <= _SMALL


def _leaves(tree: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping) and depth < 3:
        for key, item in tree.items():
            yield from _leaves(item, f"{path}.{key}", depth + 1)
    elif isinstance(tree, list | tuple) and all(type(item) in (int, float) for item in tree):
        yield path, repr(tree)
    else:
        yield path, tree


def _optimizer_state(optimizer: Optimizer) -> Any:
    """torch's `state_dict` raises if a hook has taken a parameter with state out of its groups."""
    whole, trained = optimizer.state, set(parameters_of(optimizer))
    kept = {k: v for k, v in whole.items() if not isinstance(k, Tensor) or k in trained}
    if len(kept) == len(whole):
        return optimizer.state_dict()
    optimizer.state = collections.defaultdict(dict, kept)
    try:
        return optimizer.state_dict()
    finally:
        optimizer.state = whole


def _equality_test(obj: Any, state: State) -> Callable[[Tensor], bool]:
    """What the loop keeps equal on all ranks. Of anything else, rank 0's is the one that counts."""
    if isinstance(obj, Optimizer):
        trains_model = set(state.model.parameters()).issuperset(parameters_of(obj))
        return lambda _: trains_model
    return lambda tensor: obj is state.model and isinstance(tensor, nn.Parameter)


def _host_test(obj: Any, saved: Any, device_type: str) -> Callable[[Tensor], bool]:
    """Says whether a tensor should stay on the host when the run is on an accelerator."""
    if device_type != "cpu":
        # Under replay, train.skip keeps Adam's counts on the device. No other launch wants that.
        states = saved["state"].values() if type(obj) in (Adam, AdamW) else ()
        counts = {id(values.get("step")) for values in states}
        return lambda tensor: tensor.is_cpu or id(tensor) in counts
    if not isinstance(obj, Optimizer):
        return lambda tensor: False
    # Here all is on the CPU, so go by what torch does elsewhere: counters stay on the host.
    if "state" not in saved:  # a wrapper's own format
        return lambda tensor: not tensor.dim()
    parameters = parameters_of(obj)
    counters = {
        id(value)
        for index, values in saved["state"].items()
        if isinstance(index, int)
        for key, value in values.items()
        if isinstance(value, Tensor) and not value.dim()
        if key in ("step", "mu_product") or parameters[index].dim()
    }
    return lambda tensor: id(tensor) in counters
