"""`export --merge`: fold adapters into their base with PEFT's own code, a layer at a time."""

import copy
import functools
import importlib.util
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpuloop.checkpoint.deferred import cast, deferred, loaded
from tpuloop.errors import ConfigError, some
from tpuloop.hf.configs import ADAPTER_CONFIG, ADAPTER_NAMES, CONFIG
from tpuloop.hf.models import has_adapters
from tpuloop.hf.skeleton import skeleton


def trained_model(files: dict[str, bytes], names: list[str]) -> Any:
    """The run's model on the meta device, with its adapters, whose tensors have these names."""
    if CONFIG not in files:
        raise ConfigError(f"--merge is for a Transformers model, and the run has no {CONFIG}")
    model = skeleton(json.loads(files[CONFIG]))
    if model is None:
        raise ConfigError(f"--merge needs a Transformers that knows the model in {CONFIG}")
    if ADAPTER_CONFIG in files:
        if importlib.util.find_spec("peft") is None:
            raise ConfigError("--merge needs: pip install peft")
        model = _with_adapters(model, json.loads(files[ADAPTER_CONFIG]), names)
    if others := sorted(set(names) - set(model.state_dict())):
        raise ConfigError(
            f"--merge: the run has {some(others)}, and the model that its config files describe "
            "does not. A run from release 0.1 gets those files at its next save."
        )
    return model


def _with_adapters(base: Any, settings: dict[str, Any], names: list[str]) -> Any:
    import peft

    config = peft.get_peft_config(settings)
    if config.is_prompt_learning:
        raise ConfigError("--merge: learned prompts are not weights of the base, so cannot merge")
    if hasattr(config, "init_lora_weights"):  # other ways read the base, which is not there
        config.init_lora_weights = False
    config.base_model_name_or_path = None
    parts = (name.split(".") for name in names if ".lora_A." in name)
    adapter = next((each[each.index("lora_A") + 1] for each in parts), "default")
    with torch.device("meta"):
        return peft.get_peft_model(base, config, adapter, low_cpu_mem_usage=True)


def merged(
    model: Any, get: Callable[[str], Tensor], files: dict[str, bytes], dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """The tensors of the plain model. `get` gives the trained one's. `files` loses PEFT's."""
    files.pop(ADAPTER_NAMES, None)
    files.pop(ADAPTER_CONFIG, None)
    if not has_adapters(model):
        return {name: get(name) for name in model.state_dict()}
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    paths = {module: path for path, module in model.named_modules()}
    layers = {m.get_base_layer(): m for m in paths if isinstance(m, BaseTunerLayer)}
    for module in list(paths):  # unload() would bring back the untrained one
        if isinstance(module, ModulesToSaveWrapper) and module.active_adapters:
            module.original_module = module.modules_to_save[module.active_adapters[0]]
    plain, tensors = model.unload(), {}
    for name in plain.state_dict():
        path, _, leaf = name.rpartition(".")
        owner = plain.get_submodule(path)
        tensor = tensors[name] = get(f"{paths[owner]}.{leaf}")
        if owner in layers:
            fold = functools.partial(_fold, layers[owner], paths[layers[owner]], leaf, get)
            wide = deferred(tensor.shape, torch.promote_types(tensor.dtype, torch.float32), fold)
            tensors[name] = wide if dtype else cast(wide, tensor.dtype)

    ties = getattr(plain, "all_tied_weights_keys", {}).items()
    if any(tensors.get(one) is not tensors.get(other) for one, other in ties):
        config = {**json.loads(files[CONFIG]), "tie_word_embeddings": False}  # trained apart
        files[CONFIG] = json.dumps(config, indent=2).encode()
    return tensors


def _fold(layer: Any, path: str, leaf: str, get: Callable[[str], Tensor]) -> Tensor:
    """In fp32, so that a 16-bit weight is rounded once."""
    layer = copy.deepcopy(layer)
    state = {name: loaded(get(f"{path}.{name}")) for name in layer.state_dict()}
    layer.load_state_dict({name: _widened(t) for name, t in state.items()}, assign=True)
    layer.merge()
    return getattr(layer.get_base_layer(), leaf).detach()


def _widened(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
