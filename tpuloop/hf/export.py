"""What an export needs in order to open in Transformers and PEFT, and never as a random model."""

import copy
import functools
import importlib.util
import json
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from tpuloop.checkpoint.slices import cast, deferred, loaded
from tpuloop.errors import ConfigError, some
from tpuloop.hf import ADAPTER_CONFIG, ADAPTER_NAMES, CONFIG, has_adapters
from tpuloop.process import warn

Files = dict[str, bytes]

# Transformers looks for the weights under this name, finds none, and shows the name in its error.
_NOT_WHOLE = "this-export-is-not-a-whole-model--see-tpuloop-export---merge.safetensors"


def adapter_tensors(tensors: dict[str, Tensor], files: Files) -> dict[str, Tensor]:
    """The contents of PEFT's file, if the run had adapters. `files` loses what was only for us."""
    if ADAPTER_NAMES not in files:
        return {}
    facts, saved = json.loads(files.pop(ADAPTER_NAMES)), dict(files)
    names: dict[str, str] = facts["names"]
    if not facts["users_config"]:  # beside one, Transformers would not look for the base
        files.pop(CONFIG, None)
    if not names and (prompts := _computed_prompts(tensors, saved)):
        return prompts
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


def _computed_prompts(tensors: dict[str, Tensor], files: Files) -> dict[str, Tensor]:
    """For P-tuning and its like, PEFT's file holds what a trained encoder puts out."""
    own = {n.partition(".")[2]: t for n, t in tensors.items() if n.startswith("prompt_encoder.")}
    if not own or CONFIG not in files or (base := skeleton(json.loads(files[CONFIG]))) is None:
        return {}
    import peft

    adapter = next(iter(own)).partition(".")[0]
    config = peft.get_peft_config({**json.loads(files[ADAPTER_CONFIG]), "inference_mode": False})
    config.base_model_name_or_path = None
    model = peft.get_peft_model(base, config, adapter).eval()
    model.prompt_encoder.load_state_dict({n: loaded(t) for n, t in own.items()}, assign=True)
    head = f".modules_to_save.{adapter}"
    heads = {name.replace(head, ""): t for name, t in tensors.items() if f"{head}." in name}
    return {"prompt_embeddings": model.get_prompt_embedding_to_save(adapter), **heads}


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


def skeleton(config: dict[str, Any]) -> Any:
    """The model of a config.json, on the meta device. None without a Transformers that knows it."""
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
    # The outermost of each: a layer of experts has one adapter around another, for each weight.
    layers = {m.get_base_layer(): m for m in reversed(paths) if isinstance(m, BaseTunerLayer)}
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
    for each in [each for each in layer.modules() if hasattr(type(each), "get_base_layer")]:
        each.merge()
    return getattr(layer.get_base_layer(), leaf).detach()


def _widened(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
