"""All that tpuloop changes in Transformers, so that its models suit a TPU."""

import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    GenerationMixin,
    masking_utils,
    modeling_utils,
)
from transformers.loss.loss_utils import ForCausalLMLoss

from tpuloop.backends.recompute import recompute
from tpuloop.data.batches import UNSCORED
from tpuloop.process import warn, warn_once
from tpuloop.values import tensors_in

TPUS = ("xla", "tpu")  # the types of device on which a read stalls the step
_ALL_EXPERTS = "all_experts"
_FEW_COMPILES = 4
BLOCK = 512  # positions
_IN_BLOCKS = "tpuloop_sdpa"
_balanced = threading.local()  # the batch that a mixture of experts is computing


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Transformers hides a layer's keyword arguments in a partial, and some need gradients."""
    if isinstance(function, functools.partial):
        return recompute(function.func, *function.args, *args, **function.keywords, **kwargs)
    return recompute(function, *args, **kwargs)


@functools.cache
def patch_library() -> None:
    """For the whole process. Tensors on other devices take Transformers' own path."""
    for name in ("sdpa", "eager"):
        build = AttentionMaskInterface()[name]
        AttentionMaskInterface.register(name, functools.partial(_mask, build))
    # These have no extension point.
    GenerationMixin.generate = _noting_compiles(GenerationMixin.generate)
    find = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = functools.partial(_documents, find)
    modeling_utils.checkpoint = functools.partial(_checkpoint_anywhere, modeling_utils.checkpoint)


def _noting_compiles(generate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(generate)
    def watched(model: Any, *args: Any, **options: Any) -> Any:
        kind = model.device.type
        # TorchTPU compiles each new operation once, and with a static cache no more than that.
        if kind not in TPUS or (kind == "tpu" and options.get("cache_implementation") == "static"):
            return generate(model, *args, **options)
        home = "xla.private" if kind == "xla" else "torchtpu.device"
        compiles = importlib.import_module(f"tpuloop.backends.{home}").compiles
        before, result = compiles(), generate(model, *args, **options)
        if compiles() - before > _FEW_COMPILES:
            warn_once(
                "model.generate compiles again and again, since its shapes change with each token. "
                "For a causal language model, tpuloop.generate keeps them fixed."
            )
        return result

    return watched


def _mask(build: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Transformers looks at a padding mask's values, to leave it out if nothing is padded."""
    padding, offset = options.get("attention_mask"), options.get("q_offset")
    if any(isinstance(each, Tensor) and each.device.type in TPUS for each in (padding, offset)):
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return build(*args, **options)


def _documents(find: Callable[..., Any], positions: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The number of each token's document. Transformers looks whether there is only one."""
    if positions.device.type not in TPUS:
        return find(positions, *args, **kwargs)
    starts = positions[:, 1:] != positions[:, :-1] + 1
    places = torch.arange(positions.shape[1], device=positions.device)
    # A cumulative sum that costs no more than the mask, and needs no loop on the device.
    return (starts[:, None] & (places[1:] <= places[:, None])).sum(-1)


def _checkpoint_anywhere(torchs: Callable[..., Any], function: Any, *args: Any, **how: Any) -> Any:
    """For `gradient_checkpointing_enable()` in a later hook."""
    if any(tensor.device.type in TPUS for tensor in tensors_in(args)):
        return checkpoint(function, *args)
    return torchs(function, *args, **how)


def fix_experts_shapes(model: nn.Module) -> None:
    """Transformers' default for a mixture of experts sorts tokens in a way that TPUs lack."""
    for module in model.modules():
        config: Any = getattr(module, "config", None) if hasattr(module, "has_gate") else None
        if getattr(config, "_experts_implementation", None) in ("auto", "grouped_mm"):
            from transformers.integrations.moe import ExpertsInterface  # as new as that setting

            ExpertsInterface.register(_ALL_EXPERTS, _all_experts)
            config._experts_implementation_internal = _ALL_EXPERTS
            warn(
                f"on a TPU, each of the {module.num_experts} experts runs on every token, so that "
                "the step has one shape. Results are the same, for more arithmetic. For few tokens "
                'and small experts, give the model experts_implementation="batched_mm".'
            )


def _all_experts(experts: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    def project(name: str, rows: Tensor) -> Tensor:
        matrices = getattr(experts, name)
        rows = rows @ (matrices if experts.is_transposed else matrices.mT)
        return rows + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else rows

    numbers = torch.arange(experts.num_experts, device=tokens.device)
    hidden = project("gate_up_proj" if experts.has_gate else "up_proj", tokens)
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    outputs = project("down_proj", activate(hidden.flatten(0, 1)).unflatten(0, (len(numbers), -1)))
    if getattr(experts, "has_post_expert_norm", False):
        owners = numbers[:, None].expand(-1, len(tokens)).flatten()
        outputs = experts._apply_post_expert_norm(outputs.flatten(0, 1), owners).view_as(outputs)
    shares = ((chosen == numbers[:, None, None]) * weights).sum(-1, keepdim=True)
    return (outputs * shares).sum(0).to(tokens.dtype)


def balance_without_padding(model: Any) -> None:
    """Without a mask, the experts' balancing loss counts padding, and uses an op that XLA lacks."""
    home = sys.modules.get(type(model).forward.__module__)
    balance = getattr(home, "load_balancing_loss_func", None)
    if balance is None or not model.can_generate():
        return
    if not isinstance(balance, functools.partial):
        vars(home)["load_balancing_loss_func"] = functools.partial(_balance, balance)
    model.register_forward_pre_hook(_note_batch, with_kwargs=True)
    model.register_forward_hook(_forget_batch, always_call=True)


def _note_batch(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    padding = getattr(model.config, "pad_token_id", None) or 0
    _balanced.batch = (
        kwargs.get("input_ids", args[0] if args else None),
        kwargs.get("labels"),
        padding,
    )


def _forget_batch(*_: Any) -> None:
    _balanced.batch = None


def _balance(balance: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Padding is the run of unscored padding tokens at the end of a row."""
    call = inspect.signature(balance).bind(*args, **kwargs)
    ids, labels, padding = getattr(_balanced, "batch", None) or (None, None, 0)
    if ids is not None and call.arguments.get("attention_mask") is None:
        real = torch.ones_like(ids, dtype=torch.bool)
        if labels is not None:
            real = (labels != UNSCORED) | ((ids != 0) & (ids != padding))
        places = torch.arange(ids.shape[1], device=ids.device)
        call.arguments["attention_mask"] = places <= (real * places).amax(1, keepdim=True)
    return balance(*call.args, **call.kwargs)


def work_in_blocks(model: Any) -> None:
    """XLA has no fused attention, and would hold all scores of a layer, and all logits, at once."""
    patch_library()  # first, since the mask below is the patched one
    AttentionInterface.register(_IN_BLOCKS, _attention)
    AttentionMaskInterface.register(_IN_BLOCKS, AttentionMaskInterface()["sdpa"])
    config = model.config
    if config._attn_implementation == "sdpa" and model.is_backend_compatible():
        config._attn_implementation_internal = _IN_BLOCKS  # the setter would reach inner models
    is_causal = model.can_generate() and not config.is_encoder_decoder
    head = model.get_output_embeddings() if is_causal else None
    if head is not None and model.loss_function is ForCausalLMLoss:
        head.register_forward_hook(_note_source)
        model.loss_function = _causal_loss


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Transformers' sdpa, for a block of queries at a time. No block's scores are kept."""
    whole, length = AttentionInterface()["sdpa"], query.shape[2]
    if length <= BLOCK:
        return whole(module, query, key, value, attention_mask, **options)
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    outputs = []
    for start in range(0, length, BLOCK):
        rows = slice(start, min(start + BLOCK, length))
        columns, mask = slice(None), _part(attention_mask, rows, slice(None))
        if mask is None and is_causal:
            columns, places = slice(rows.stop), torch.arange(rows.stop, device=query.device)
            mask = (places[rows, None] >= places)[None, None]
        own = {**options, "is_causal": False}
        if options.get("position_bias") is not None:
            own["position_bias"] = _part(options["position_bias"], rows, columns)
        inputs = query[:, :, rows], key[:, :, columns], value[:, :, columns], mask
        outputs.append(recompute(whole, module, *inputs, **own)[0])
    return torch.cat(outputs, 1), None


def _part(scores: Tensor | None, rows: slice, columns: slice) -> Tensor | None:
    if scores is None:
        return None
    return scores[..., rows if scores.shape[-2] > 1 else slice(None), columns]


def _note_source(head: nn.Module, args: tuple[Tensor, ...], logits: Any) -> None:
    """Logits that the model goes on to scale or cap are another tensor, without this note."""
    logits.computed_from = head, args[0]


def _causal_loss(logits: Any, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
    """Transformers' loss, from a block of logits at a time. XLA drops the unused whole."""
    if logits.shape[1] <= BLOCK or not hasattr(logits, "computed_from"):
        return ForCausalLMLoss(logits, labels, vocab_size, **options)
    head, hidden = logits.computed_from
    unscored, targets = options.get("ignore_index", -100), options.get("shift_labels")
    if targets is None:
        targets = F.pad(labels[:, 1:], (0, 1), value=unscored)
    summed = functools.partial(_summed_loss, head, unscored)
    blocks = zip(hidden.split(BLOCK, 1), targets.split(BLOCK, 1), strict=True)
    total = torch.stack([recompute(summed, *block) for block in blocks]).sum()
    count = options.get("num_items_in_batch")
    return total / ((targets != unscored).sum() if count is None else count)


def _summed_loss(head: nn.Module, unscored: int, hidden: Tensor, targets: Tensor) -> Tensor:
    logits = head(hidden).float().flatten(0, 1)
    return F.cross_entropy(logits, targets.flatten(), ignore_index=unscored, reduction="sum")
