"""Have a Transformers model's forward pass read nothing back from a TPU, and recompute rightly."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface, masking_utils, modeling_utils

from tpuloop.backends.recompute import recompute
from tpuloop.errors import Error
from tpuloop.hf.experts import fix_shapes
from tpuloop.hf.models import is_unmodified
from tpuloop.trees import tensors_in

_TPUS = ("xla", "tpu")  # the types of device on which a read stalls the step


def prepare_all(models: list[Any], device_type: str) -> None:
    for model in models:
        model.register_forward_pre_hook(_check_inputs, with_kwargs=True)
    if device_type not in _TPUS:
        return
    _adapt_library()
    for model in models:
        fix_shapes(model)
        model.warn_if_padding_and_no_attention_mask = _do_nothing  # it looks at the tokens
        if getattr(model, "loss_type", "") is None:  # the default, which it would log in mid-graph
            model.loss_type = "ForCausalLM"
    for module in nn.ModuleList(models).modules():
        if hasattr(module, "_gradient_checkpointing_func"):
            module._gradient_checkpointing_func = checkpoint  # type: ignore[assignment]
        if device_type == "xla" and getattr(module, "use_kernels", False) is True:
            # On by default. The hub has none for XLA, and looking for them there raises.
            module.use_kernels = False  # type: ignore[assignment]


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Transformers hides a layer's keyword arguments in a partial, and some need gradients."""
    if isinstance(function, functools.partial):
        return recompute(function.func, *function.args, *args, **function.keywords, **kwargs)
    return recompute(function, *args, **kwargs)


def _check_inputs(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Turn off a cache that nobody asked for, where it does harm."""
    if isinstance(kwargs.get("input_ids"), list) and is_unmodified(model):
        raise Error(
            "input_ids is a list, and the model needs a tensor. An engine with its own loss() gets "
            "batches as they were collated: set data.collate, as to tpuloop.PadCollate."
        )
    asked = any(kwargs.get(name) is not None for name in ("use_cache", "cache", "past_key_values"))
    if asked or not getattr(model.config, "use_cache", False):
        return None
    flags = "gradient_checkpointing", "recomputes_blocks"
    recomputes = model.training and any(getattr(model, flag, False) for flag in flags)
    if recomputes or _may_be_packed(kwargs):  # with a cache, packed documents see each other
        return args, {**kwargs, "use_cache": False}
    return None


def _may_be_packed(inputs: dict[str, Any]) -> bool:
    positions = inputs.get("position_ids")
    if positions is None or inputs.get("attention_mask") is not None:
        return False
    return positions.device.type in _TPUS or bool((positions.diff() != 1).any())


@functools.cache
def _adapt_library() -> None:
    """For the whole process. Tensors on other devices take Transformers' own path."""
    for name in ("sdpa", "eager"):
        build = AttentionMaskInterface()[name]
        AttentionMaskInterface.register(name, functools.partial(_mask, build))
    # These two have no extension point.
    find = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = functools.partial(_documents, find)
    modeling_utils.checkpoint = functools.partial(_checkpoint_anywhere, modeling_utils.checkpoint)


def _mask(build: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Transformers looks at a padding mask's values, to leave it out if nothing is padded."""
    padding, offset = options.get("attention_mask"), options.get("q_offset")
    if any(isinstance(each, Tensor) and each.device.type in _TPUS for each in (padding, offset)):
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return build(*args, **options)


def _documents(find: Callable[..., Any], positions: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The number of each token's document. Transformers looks whether there is only one."""
    if positions.device.type not in _TPUS:
        return find(positions, *args, **kwargs)
    starts = positions[:, 1:] != positions[:, :-1] + 1
    places = torch.arange(positions.shape[1], device=positions.device)
    # A cumulative sum that costs no more than the mask, and needs no loop on the device.
    return (starts[:, None] & (places[1:] <= places[:, None])).sum(-1)


def _checkpoint_anywhere(torchs: Callable[..., Any], function: Any, *args: Any, **how: Any) -> Any:
    """For `gradient_checkpointing_enable()` in a later hook."""
    if any(tensor.device.type in _TPUS for tensor in tensors_in(args)):
        return checkpoint(function, *args)
    return torchs(function, *args, **how)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass
