"""Find Transformers and PEFT models, without importing either library."""

import sys
from typing import Any

from torch import nn


def models_in(module: nn.Module) -> list[Any]:
    """The Transformers models in a module, the outermost first."""
    library = sys.modules.get("transformers.modeling_utils")
    return (
        [m for m in module.modules() if isinstance(m, library.PreTrainedModel)] if library else []
    )


def has_adapters(model: nn.Module) -> bool:
    library = sys.modules.get("peft.peft_model")
    return library is not None and isinstance(model, library.PeftModel)


def unwrapped(model: Any) -> Any:
    """The Transformers model that `model` is, or that PEFT has wrapped in it. Else None."""
    inner = model.get_base_model() if has_adapters(model) else model
    return inner if models_in(inner)[:1] == [inner] else None


def is_unmodified(model: nn.Module) -> bool:
    """Whether its `forward` is Transformers' own, so that what it takes is known."""
    return type(model).forward.__module__.startswith("transformers.")
