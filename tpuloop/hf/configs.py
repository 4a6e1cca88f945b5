"""The files of Transformers and PEFT: those that checkpoints carry, and those `init_from` reads."""

import contextlib
import copy
import functools
import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.checkpoint.manifest import Damaged
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.slices import deferred, loaded
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.errors import ConfigError
from tpuloop.hf import (
    ADAPTER_CONFIG,
    ADAPTER_NAMES,
    CONFIG,
    GENERATION,
    HUB,
    NEEDS_BASE,
    download,
    has_adapters,
    models_in,
    recorded_base,
    unwrapped,
)

_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")
Values = list[tuple[str, Any]]

# These change what an adapter's weights mean, and not their shapes.
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
Pieces = list[tuple[str, str, Tensor]]  # each one's name, the pattern that it fits, and itself


def write_configs(model: Any, init_from: str | None, folder: Path) -> None:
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
        trained = [name for name, each in model.named_parameters() if each.requires_grad]
        facts = {"names": file_names(model), "trained": trained, "users_config": CONFIG in users}
        (folder / ADAPTER_NAMES).write_text(json.dumps(facts), encoding="utf-8")
        if ADAPTER_CONFIG not in users:
            _write_adapter_config(model, init_from, folder)


def take_generation_config(model: Any, location: str) -> None:
    """Use the one beside the weights of init_from, which may have more tokens at which to stop."""
    file = f"{location}/{GENERATION}"

    def read() -> bytes:
        return Path(download(file) if file.startswith(HUB) else file).expanduser().read_bytes()

    with contextlib.suppress(ConfigError, OSError):  # there need be none
        _set_generation(model, read)


def recall_configs(model: Any, checkpoint: Checkpoint) -> None:
    """Take from a checkpoint what init_from told an earlier launch. This one does not read it."""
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


def file_names(model: Any) -> dict[str, str]:
    """For each tensor that `save_pretrained` would write, its name in the model."""
    import peft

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
    import transformers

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


def as_saved_by_transformers(
    model: nn.Module, values: Values, prefix: str
) -> tuple[Values, dict[str, str]] | None:
    """The values in the model's own pieces, and the name among them of each tensor of the base."""
    models = models_in(model)
    if has_adapters(model):
        aliases = base_names(model)
    elif models:
        aliases = {name: name for name, t in model.state_dict().items() if isinstance(t, Tensor)}
    else:
        return None
    if not models or prefix:
        return values, aliases
    tensors = {name: value for name, value in values if isinstance(value, Tensor)}
    ties = getattr(models[0], "all_tied_weights_keys", {})
    for name, alias in aliases.items():  # a file has a tied head once, and PEFT trains a copy of it
        if ".modules_to_save." in name and alias not in tensors:
            aliases[name] = ties.get(alias, alias)
    own = aliases.values() if has_adapters(model) else models[0].state_dict()
    return list(converted(models[0], tensors, own).items()), aliases


def adapter_aliases(model: nn.Module) -> dict[str, str]:
    if not (names := file_names(model)):
        raise ConfigError(
            "init_from cannot load this kind of adapter: use PeftModel.from_pretrained"
        )
    return {own: saved for saved, own in names.items()}


def check_adapter_settings(model: Any, saved: dict[str, Any], location: str) -> None:
    for key in _SCALING:
        here = getattr(model.active_peft_config, key, None)
        if key in saved and (saved[key] or None) != (here or None):
            raise ConfigError(
                f"init_from: the adapter in {location} has {key}={saved[key]}, and the model has "
                f"{here}, so its weights would act with another strength. Make them equal."
            )


def check_adapter_start(model: Any, saved: dict[str, Any], location: str) -> None:
    """Some ways to start an adapter take its first values out of the base."""
    starts = (
        saved.get("init_lora_weights"),
        getattr(model.active_peft_config, "init_lora_weights", None),
    )
    if starts[0] != starts[1] and any(
        str(s).startswith(("pissa", "olora", "corda")) for s in starts
    ):
        raise ConfigError(
            f"init_from: the adapter in {location} has init_lora_weights={starts[0]}, and the "
            f"model has {starts[1]}, so their bases differ. Make them equal."
        )


def base_of(saved: dict[str, Any], location: str) -> str:
    """Where an adapter's base is. Only an adapter from the hub leads to a download."""
    if not saved.get("base_model_name_or_path"):
        raise ConfigError(f"init_from: the base is on the meta device, and {location} names none")
    return recorded_base(saved, cached_only=not location.startswith(HUB))


def note_base(model: Any, location: str, revision: str | None = None) -> None:
    """The config that a model was built from may name other weights than it has been given."""
    if location.startswith(HUB):
        location, _, revision = location.removeprefix(HUB).partition("@")
    config = model.active_peft_config
    config.base_model_name_or_path, config.revision = location, revision or None


def check_base_can_come_later(model: Any) -> None:
    config = model.active_peft_config
    start = getattr(config, "init_lora_weights", True)
    copies = any(getattr(config, name, None) for name in ("use_dora", "trainable_token_indices"))
    if copies or config.peft_type == "TRAINABLE_TOKENS" or start not in (True, False, "gaussian"):
        raise ConfigError(f"init_from: {NEEDS_BASE}")


def adapters_own(model: Any) -> set[str]:
    """The tensors that no base has, such as a grown vocabulary, or that PEFT's file holds."""
    if not has_adapters(model):
        return set()
    return {*file_names(model).values(), *state_of(model).keys() - base_names(model).keys()}


def converted(model: Any, source: Mapping[str, Tensor], own: Collection[str]) -> dict[str, Tensor]:
    """A file's tensors as `from_pretrained` would hand them to a model with the names `own`.

    `save_pretrained` writes some models under other names, or in other pieces, than they have.
    """
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    known = dict.fromkeys(own, True)
    result: dict[str, Tensor] = {}
    groups: dict[str, Pieces] = {}
    for name in sorted(source, key=loading.dot_natural_key):  # so that expert 10 follows expert 9
        new, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, known
        )
        if new not in known and name in known:
            new, pattern = name, None
        if pattern is None:
            result[new] = source[name]
        else:
            groups.setdefault(new, []).append((name, pattern, source[name]))
    for target, pieces in groups.items():
        rule = next(each for each in reversed(converters) if pieces[0][1] in each.source_patterns)
        convert = functools.partial(_convert, model, rule, target, pieces)
        for name, outline in convert(_outline).items():
            load = functools.partial(_one, convert, name)
            result[name] = deferred(outline.shape, outline.dtype, load)
    return result


def _convert(model: Any, rule: Any, target: str, pieces: Pieces, get: Any) -> dict[str, Tensor]:
    rule = copy.deepcopy(rule)  # it keeps what it is given
    for name, pattern, tensor in pieces:
        rule.add_tensor(target, name, pattern, functools.partial(get, tensor))
    results = rule.convert(target, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


def _one(convert: Any, name: str) -> Tensor:
    return convert(loaded)[name]


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
