"""The three names of a tensor under PEFT: in the model, in an adapter's file, and in the base."""

import re
from typing import Any

import peft
import torch
import transformers

from tpuloop.checkpoint.snapshot import state_of
from tpuloop.hf.models import unwrapped

_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def file_names(model: Any) -> dict[str, str]:
    """For each tensor that `save_pretrained` would write, its name in the model."""
    adapter, state = model.active_adapter, state_of(model)
    if model.active_peft_config.is_prompt_learning:  # PEFT would run the encoder to get them
        table = f"prompt_encoder.{adapter}.embedding.weight"
        encoder = [name for name in state if name.startswith("prompt_encoder.")]
        heads = {n: _WRAPPED.sub("", n) for n in state if f".modules_to_save.{adapter}." in n}
        names = {"prompt_embeddings": table, **{saved: own for own, saved in heads.items()}}
        return names if encoder == [table] else {}
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    marks = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    own = {id(mark): name for name, mark in marks.items()}
    resized = _has_own_embeddings(model)
    saved = peft.get_peft_model_state_dict(model, marks, adapter, save_embedding_layers=resized)
    if not all(id(mark) in own for mark in saved.values()):  # this method computes what it saves
        return {}
    return {name: own[id(mark)] for name, mark in saved.items()}


def base_names(model: Any) -> dict[str, str]:
    """For each tensor that comes from the base, its name there. The others are the adapters'."""
    base = model.get_base_model()
    path = next(name for name, module in model.named_modules() if module is base) + "."
    added = tuple(
        f"{name}.{part}"
        for name, module in model.named_modules()
        for attribute in ("adapter_layer_names", "other_param_names")
        for part in getattr(module, attribute, ())
        if part != "modules_to_save"
    )
    names = (name for name in state_of(model) if name.startswith(path))
    return {
        name: _WRAPPED.sub("", name.removeprefix(path))
        for name in names
        if not any(f"{name}.".startswith(f"{each}.") for each in added)
    }


def _has_own_embeddings(model: Any) -> bool:
    """Whether they were resized, so that the base lacks rows. PEFT would ask the hub."""
    inner, base = unwrapped(model), model.active_peft_config.base_model_name_or_path
    if inner is None or not base:
        return False
    try:
        original = transformers.AutoConfig.from_pretrained(
            base, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):  # the base is not a folder or a cached model
        return False
    sizes = (getattr(c.get_text_config(), "vocab_size", None) for c in (original, inner.config))
    return len(set(sizes)) > 1
