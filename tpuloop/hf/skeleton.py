"""Build the model that a config.json describes, with no memory behind its tensors."""

import importlib.util
from typing import Any

import torch


def skeleton(config: dict[str, Any]) -> Any:
    """None if Transformers is not installed, or does not know this type of model."""
    if importlib.util.find_spec("transformers") is None:
        return None
    import transformers

    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    built = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
    kind = getattr(transformers, (config.get("architectures") or [""])[0], None)
    if kind is None and type(built) not in transformers.MODEL_MAPPING:
        return None
    with torch.device("meta"):
        return kind(built) if kind else transformers.AutoModel.from_config(built)
