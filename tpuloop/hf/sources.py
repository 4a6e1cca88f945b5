"""What `init_from` must know about the files of Transformers and PEFT."""

from typing import Any

from torch import Tensor, nn

from tpuloop.errors import ConfigError
from tpuloop.hf import hub
from tpuloop.hf.models import has_adapters, models_in

Values = list[tuple[str, Any]]

# These change what an adapter's weights mean, and not their shapes.
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")


def as_saved_by_transformers(
    model: nn.Module, values: Values, prefix: str
) -> tuple[Values, dict[str, str]] | None:
    """The values in the model's own pieces, and the name among them of each tensor of the base."""
    models = models_in(model)
    if has_adapters(model):
        from tpuloop.hf.adapters import base_names

        aliases = base_names(model)
    elif models:
        aliases = {name: name for name, t in model.state_dict().items() if isinstance(t, Tensor)}
    else:
        return None
    if not models or prefix:
        return values, aliases
    from tpuloop.hf.renaming import converted

    tensors = {name: value for name, value in values if isinstance(value, Tensor)}
    ties = getattr(models[0], "all_tied_weights_keys", {})
    for name, alias in aliases.items():  # a file has a tied head once, and PEFT trains a copy of it
        if ".modules_to_save." in name and alias not in tensors:
            aliases[name] = ties.get(alias, alias)
    own = aliases.values() if has_adapters(model) else models[0].state_dict()
    return list(converted(models[0], tensors, own).items()), aliases


def adapter_aliases(model: nn.Module) -> dict[str, str]:
    from tpuloop.hf.adapters import file_names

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


def base_of(saved: dict[str, Any], location: str) -> str:
    """Where an adapter's base is. Only an adapter from the hub leads to a download."""
    if not saved.get("base_model_name_or_path"):
        raise ConfigError(f"init_from: the base is on the meta device, and {location} names none")
    return hub.recorded_base(saved, cached_only=not location.startswith(hub.HUB))


def note_base(model: Any, location: str, revision: str | None = None) -> None:
    """The config that a model was built from may name other weights than it has been given."""
    if location.startswith(hub.HUB):
        location, _, revision = location.removeprefix(hub.HUB).partition("@")
    config = model.active_peft_config
    config.base_model_name_or_path, config.revision = location, revision or None


def check_base_can_come_later(model: Any) -> None:
    config = model.active_peft_config
    start = getattr(config, "init_lora_weights", True)
    if getattr(config, "use_dora", False) or start not in (True, False, "gaussian"):
        raise ConfigError(
            "init_from: these adapters (DoRA, PiSSA or the like) start from the base's weights, "
            "which come too late from here. Load the base with from_pretrained, and then wrap it."
        )
