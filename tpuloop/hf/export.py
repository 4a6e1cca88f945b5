"""What an export needs in order to open in Transformers and PEFT, and never as a random model."""

import json
from collections.abc import Collection

import torch
from torch import Tensor

from tpuloop.errors import some
from tpuloop.hf.configs import ADAPTER_CONFIG, ADAPTER_NAMES, CONFIG
from tpuloop.hf.skeleton import skeleton
from tpuloop.process import warn

Files = dict[str, bytes]

# Transformers looks for the weights under this name, finds none, and shows the name in its error.
_NOT_WHOLE = "this-export-is-not-a-whole-model--see-tpuloop-export---merge.safetensors"


def adapter(tensors: dict[str, Tensor], files: Files) -> dict[str, Tensor]:
    """The contents of PEFT's file, if the run had adapters. `files` loses what was only for us."""
    if ADAPTER_NAMES not in files:
        return {}
    facts = json.loads(files.pop(ADAPTER_NAMES))
    names: dict[str, str] = facts["names"]
    if not facts["users_config"]:  # beside one, Transformers would not look for the base
        files.pop(CONFIG, None)
    absent = [name for name in names.values() if name not in tensors]
    if absent or not names:
        why = f"the weights lack {some(absent)}" if absent else "PEFT computes it from the model"
        warn(f"no adapter file is written, since {why}")
        files.pop(ADAPTER_CONFIG, None)
        return {}
    trained = [name for name in facts["trained"] if name in tensors]
    held = {id(tensors[name]) for name in names.values()}
    if others := [name for name in trained if id(tensors[name]) not in held]:
        warn(
            f"the run also trained {some(others)}, which an adapter does not hold. Export with "
            "--merge, or list their modules under modules_to_save."
        )
    return {saved: tensors[own] for saved, own in names.items()}


def fit_config(names: Collection[str], files: Files, dtype: torch.dtype | None) -> list[str]:
    """Make config.json true of the weights with these names. Returns what to say about that."""
    try:
        config = json.loads(files.get(CONFIG, b"{}"))
    except ValueError:  # the user's own file of that name
        return []
    if not (isinstance(config, dict) and "model_type" in config):
        return []
    before, notes = json.dumps(config), []
    if dtype is not None:
        _set_dtype(config, str(dtype).removeprefix("torch."))
    if missing := _missing(config, names):
        config["transformers_weights"] = _NOT_WHOLE
        notes.append(
            f"Not a whole model for Transformers, which would draw {some(missing, 2)} at random. "
            "So config.json makes AutoModel.from_pretrained refuse this folder."
        )
    if json.dumps(config) != before:
        files[CONFIG] = json.dumps(config, indent=2).encode()
    return notes


def _set_dtype(config: dict[str, object], name: str) -> None:
    config.pop("torch_dtype", None)
    config["dtype"] = name
    for inner in config.values():
        if isinstance(inner, dict) and inner.get("dtype"):
            _set_dtype(inner, name)


def _missing(config: dict[str, object], names: Collection[str]) -> list[str]:
    """The body's weights that `names` lack. A config may name another head than was trained."""
    model = skeleton(config)
    if model is None:  # all that can be told without the architecture
        wrapped = any(name.startswith("base_model.model.") for name in names)
        return ["the base's weights"] if wrapped else []
    own = model.state_dict(keep_vars=True)
    offered = {*names, *(f"{model.base_model_prefix}.{name}" for name in names)}
    offered |= {name.removeprefix(f"{model.base_model_prefix}.") for name in names}
    body = {id(p) for name, p in model.base_model.named_parameters() if "pooler" not in name}
    found = {id(tensor) for name, tensor in own.items() if name in offered}
    return [name for name, tensor in own.items() if id(tensor) in body - found]
