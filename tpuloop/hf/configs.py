"""The files that describe a model, which every checkpoint carries."""

import contextlib
import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tpuloop.checkpoint.manifest import Damaged
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.errors import ConfigError
from tpuloop.hf.hub import HUB, download
from tpuloop.hf.models import has_adapters, unwrapped

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
GENERATION = "generation_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# For each tensor of PEFT's file, its name in the checkpoint. An export does not copy this file.
ADAPTER_NAMES = "adapter_names.json"


def write(model: Any, init_from: str | None, folder: Path) -> None:
    """Files that `save_extras` has put in `folder` stay as they are."""
    users = {path.name for path in folder.iterdir()}
    if (inner := unwrapped(model)) is not None:
        config = copy.deepcopy(inner.config)
        config.architectures, config.dtype = [_architecture(inner)], inner.dtype
        generation = inner.generation_config if inner.can_generate() else None
        for name, each in {CONFIG: config, GENERATION: generation}.items():
            if each is not None and name not in users:
                each.to_json_file(folder / name)
    if has_adapters(model):
        from tpuloop.hf.adapters import file_names

        trained = [name for name, each in model.named_parameters() if each.requires_grad]
        facts = {"names": file_names(model), "trained": trained, "users_config": CONFIG in users}
        (folder / ADAPTER_NAMES).write_text(json.dumps(facts), encoding="utf-8")
        if ADAPTER_CONFIG not in users:
            _write_adapter_config(model, init_from, folder)


def take_generation_config(model: Any, location: str) -> None:
    """That beside the weights of init_from. It may have further tokens at which to stop."""
    file = f"{location}/{GENERATION}"

    def read() -> bytes:
        return Path(download(file) if file.startswith(HUB) else file).expanduser().read_bytes()

    with contextlib.suppress(ConfigError, OSError):  # there need be none
        _set_generation(model, read)


def recall(model: Any, checkpoint: Checkpoint) -> None:
    files = checkpoint.manifest.files
    with contextlib.suppress(Damaged):  # the restore will say so
        if GENERATION in files:
            _set_generation(model, lambda: checkpoint.file(GENERATION))
        if ADAPTER_CONFIG in files and has_adapters(model):
            saved = json.loads(checkpoint.file(ADAPTER_CONFIG))
            for key in ("base_model_name_or_path", "revision"):
                setattr(model.active_peft_config, key, saved.get(key))


def _set_generation(model: Any, read: Callable[[], bytes]) -> None:
    """Only for a model that has none of its own, as when it was built from a bare config."""
    if (inner := unwrapped(model)) is not None and inner.can_generate():
        kind = type(inner.generation_config)
        if inner.generation_config == kind.from_model_config(inner.config):
            inner.generation_config = kind.from_dict(json.loads(read()))


def _write_adapter_config(model: Any, init_from: str | None, folder: Path) -> None:
    config = copy.deepcopy(model.active_peft_config)
    config.inference_mode = True
    if not config.base_model_name_or_path and init_from:  # it was built from a bare config
        config.base_model_name_or_path = init_from.removeprefix(HUB).partition("@")[0]
    for name, value in vars(config).items():
        if isinstance(value, set):  # so that each launch writes the same bytes
            setattr(config, name, sorted(value))
    base = model.get_base_model()
    classes = {"base_model_class": _architecture(base), "parent_library": "transformers"}
    is_known = config.task_type or unwrapped(model) is None
    config.save_pretrained(folder, auto_mapping_dict=None if is_known else classes)


def _architecture(model: Any) -> str:
    """FSDP gives a module a class of its own."""
    return type(model).__name__.removeprefix("FSDP")
