"""`train.recompute` for Transformers. On XLA, long sequences also go in blocks of positions.

XLA has no fused attention, and would hold all scores of a layer, and all logits, at once.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.loss.loss_utils import ForCausalLMLoss

from tpuloop.backends.recompute import recompute
from tpuloop.hf.forward import checkpoint

BLOCK = 512  # positions
_IN_BLOCKS = "tpuloop_sdpa"


def recompute_layers(models: list[Any], device_type: str) -> bool:
    modules = nn.ModuleList(models).modules()
    switches: list[Any] = [m for m in modules if hasattr(m, "gradient_checkpointing")]
    if not any(model.supports_gradient_checkpointing for model in models):
        return False
    for module in switches:  # as gradient_checkpointing_enable(), which a wrapper may lack
        module.gradient_checkpointing, module._gradient_checkpointing_func = True, checkpoint
    if device_type == "xla":
        for model in models:
            work_in_blocks(model)
    return bool(switches)


def work_in_blocks(model: Any) -> None:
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
