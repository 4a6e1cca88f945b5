"""Activation checkpointing on any device."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from tpuloop.errors import ConfigError, did_you_mean
from tpuloop.values import FlatTree, Outline, flatten, tensors_in

T = TypeVar("T")


def recompute(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function`, keep none of its activations, and call it again in the backward pass.

    Dropout repeats itself, and parameters get their gradients even if no argument needs one.
    """
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    devices = [tensor.device.type for tensor in tensors_in((args, kwargs))]
    # Only on XLA: flatten() reads ids, and Dynamo compiles again for each new one.
    if "xla" in devices:
        return _recompute_on_xla(function, flatten((args, kwargs)))
    options: dict[str, Any] = {"use_reentrant": False}
    if "tpu" in devices:
        options["context_fn"] = _same_draws
    return torch.utils.checkpoint.checkpoint(
        lambda *positional: function(*positional, **kwargs), *args, **options
    )


def recompute_calls(module: nn.Module) -> None:
    """Have every call of a module go through `recompute`. Its name and its type stay."""
    module.forward = functools.partial(_recomputed, module, module.forward)


def _recomputed(module: nn.Module, forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    if torch.compiler.is_compiling() or not module.training:  # a graph updates buffers once
        return recompute(forward, *args, **kwargs)
    calls = itertools.count()

    def call(*args: Any, **kwargs: Any) -> T:
        with _spare_buffers(module) if next(calls) else contextlib.nullcontext():
            return forward(*args, **kwargs)

    return recompute(call, *args, **kwargs)


@contextlib.contextmanager
def _spare_buffers(module: nn.Module) -> Iterator[None]:
    """Or BatchNorm would count each batch twice."""
    tables = [(inner._buffers, dict(inner._buffers)) for inner in module.modules()]
    for table, own in tables:
        table.update({name: each.clone() for name, each in own.items() if each is not None})
    try:
        yield
    finally:
        for table, own in tables:
            table.update(own)


def _same_draws() -> tuple[Any, Any]:
    """Chosen this late because a function with a graph break in it runs eagerly after all."""
    return _keep_draws() if torch.compiler.is_compiling() else _repeat_draws()


def _keep_draws() -> tuple[Any, Any]:
    """A compiled backward pass on TorchTPU would draw other masks than the forward pass did."""

    def policy(_context: Any, operation: Any, *_: Any, **__: Any) -> CheckpointPolicy:
        draws = torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())
        return CheckpointPolicy.MUST_SAVE if draws else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _repeat_draws() -> tuple[Any, Any]:
    """In an eager backward pass, torch would not rewind TorchTPU's generator, so this does."""
    generator = torch.get_device_module("tpu").default_generators[0]
    first = generator.get_state()

    class Rewound:
        def __enter__(self) -> None:
            self.latest = generator.get_state()
            generator.set_state(first)

        def __exit__(self, *_: object) -> None:
            generator.set_state(self.latest)

    return contextlib.nullcontext(), Rewound()


def _recompute_on_xla(function: Callable[..., Any], arguments: FlatTree) -> Any:
    from torch_xla.utils.checkpoint import checkpoint  # torch's own raises on XLA

    outlines: list[Outline] = []

    def flat(anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = arguments.outline.fill(tensors)
        results = flatten(function(*args, **kwargs))
        outlines.append(results.outline)
        return (*results.tensors, anchor.clone())

    # It runs a backward pass only if an argument needs a gradient, which under adapters none may.
    # And it writes to its arguments, which may be the batch.
    anchor = torch.zeros((), device=arguments.tensors[0].device, requires_grad=True)
    *results, _ = checkpoint(flat, anchor.clone(), *(each.clone() for each in arguments.tensors))
    return outlines[0].fill(results)


def find_blocks(model: nn.Module, setting: bool | list[str]) -> list[nn.Module]:
    """The modules that `train.recompute` means."""
    if isinstance(setting, list):
        return [block for name in dict.fromkeys(setting) for block in _of_class(model, name)]
    return _longest_list(model)


def _of_class(model: nn.Module, name: str) -> list[nn.Module]:
    if found := [module for module in model.modules() if type(module).__name__ == name]:
        return found
    hint = did_you_mean(name, {type(module).__name__ for module in model.modules()})
    raise ConfigError(f"train.recompute: the model has no module of the class {name}.{hint}")


def _longest_list(model: nn.Module) -> list[nn.Module]:
    """Layers without weights are left alone: they may work in place, on their input."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    layers = [[m for m in each.children() if any(True for _ in m.parameters())] for each in lists]
    if longest := max(layers, key=len, default=[]):
        return [part for layer in longest for part in _callable_parts(layer)]
    raise ConfigError(
        "train.recompute: the model has no ModuleList or Sequential of layers. Name the classes "
        "of its blocks, as in train.recompute=[Block]."
    )


def _callable_parts(layer: nn.Module) -> list[nn.Module]:
    """A layer may itself be a list, as of attention and an MLP, which is never called."""
    if isinstance(layer, nn.ModuleList | nn.ModuleDict):
        return [part for child in layer.children() for part in _callable_parts(child)]
    return [layer]
