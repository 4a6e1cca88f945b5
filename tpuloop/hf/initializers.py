"""How Transformers and PEFT give a new tensor its first values."""

import functools
from collections.abc import Callable
from typing import Any

from tpuloop.errors import ConfigError


def for_adapter(around: list[Any]) -> list[Callable[[], object]] | None:
    """For the last of these nested modules. None unless it is part of one of PEFT's adapters."""
    layer = next((m for m in around if hasattr(type(m), "get_base_layer")), None)
    if layer is None or around[-1] in layer.get_base_layer().modules():
        return None
    configs = next(module.peft_config for module in around if hasattr(module, "peft_config"))
    starts = {name: getattr(each, "init_lora_weights", None) for name, each in configs.items()}
    uses_dora = any(getattr(each, "use_dora", False) for each in configs.values())
    if uses_dora or any(start not in (True, "gaussian") for start in starts.values()):
        raise ConfigError(
            "of PEFT's adapters, only plain LoRA can start on the meta device. Load the base with "
            "from_pretrained, and then wrap it."
        )
    reset = layer.reset_lora_parameters
    return [functools.partial(reset, name, start) for name, start in starts.items()]
