"""All that knows about Transformers and PEFT. This file, which finds their models and files,
imports neither.
"""

import json
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from tpuloop.errors import ConfigError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
GENERATION = "generation_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# For each tensor of PEFT's file, its name in the checkpoint. An export does not copy this file.
ADAPTER_NAMES = "adapter_names.json"
HUB = "hf://"
NEEDS_BASE = (
    "these adapters (DoRA, PiSSA, trainable tokens or the like) start from the base's weights, "
    "which are not there yet. Load the base with from_pretrained, and then wrap it."
)
_CHOICES = (
    ["model.safetensors"],
    ["model.safetensors.index.json"],
    ["adapter_model.safetensors", "adapter_config.json"],
    ["pytorch_model.bin"],
    ["pytorch_model.bin.index.json"],
)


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


def failed_without_base(error: BaseException) -> bool:
    """Whether PEFT raised it, in a layer whose weights are on the meta device."""
    library = sys.modules.get("peft.tuners.tuners_utils")
    frames = [frame for frame, _ in traceback.walk_tb((error.__cause__ or error).__traceback__)]
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name != "__init__")
    layers: list[Any] = [o for o in owners if library and isinstance(o, library.BaseTunerLayer)]
    return any(each.is_meta for layer in layers for each in layer.get_base_layer().parameters())


def download(location: str, cached_only: bool = False) -> str:
    """The local folder or file for `hf://org/name[@revision][/folder or file]`."""
    try:
        import huggingface_hub as hub
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise ConfigError(f"init_from: {location} needs: pip install huggingface_hub") from None
    parts = location.removeprefix(HUB).strip("/").split("/")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    inside = "/".join(parts[2:])

    def fetch(name: str) -> str:
        path = f"{inside}/{name}".strip("/")
        options = {"revision": revision or None, "local_files_only": cached_only}
        return hub.hf_hub_download(repository, path, **options)

    why = ""
    for names in [[""]] if os.path.splitext(inside)[1] else _CHOICES:
        try:
            first, *_ = map(fetch, names)
            if first.endswith(".index.json"):
                for shard in set(json.loads(Path(first).read_bytes())["weight_map"].values()):
                    fetch(shard)
            return os.path.dirname(first) if names[0] else first
        except EntryNotFoundError as error:  # or, with no connection, not in the cache
            why = why or _brief(error)
        except Exception as error:  # the client's errors share no base class
            raise ConfigError(f"init_from: cannot get {location}: {_brief(error)}") from None
    raise ConfigError(f"init_from: found no weights at {location}: {why}")


def recorded_base(adapter: Mapping[str, Any], cached_only: bool) -> str:
    """Where the weights are that an adapter's config names: a folder, or a model on the hub."""
    name, revision = adapter["base_model_name_or_path"], adapter.get("revision")
    if os.path.exists(name) or name.startswith(("/", ".")) or "://" in name:
        return name
    return download(HUB + name + (f"@{revision}" if revision else ""), cached_only)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
