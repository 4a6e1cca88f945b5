"""`train.recompute`: choose the blocks whose activations are computed again, and not kept."""

from torch import nn

from tpuloop import hf
from tpuloop.backends.recompute import recompute_calls
from tpuloop.errors import ConfigError, did_you_mean


def recompute_blocks(model: nn.Module, setting: bool | list[str], device_type: str) -> None:
    if isinstance(setting, list):
        blocks = [block for name in dict.fromkeys(setting) for block in _of_class(model, name)]
    elif setting and not hf.recompute_blocks(model, device_type):
        blocks = _longest_list(model)
    else:
        return
    for block in blocks:
        recompute_calls(block)
    if blocks:
        hf.turn_off_cache(model)


def _of_class(model: nn.Module, name: str) -> list[nn.Module]:
    if found := [module for module in model.modules() if type(module).__name__ == name]:
        return found
    hint = did_you_mean(name, {type(module).__name__ for module in model.modules()})
    raise ConfigError(f"train.recompute: the model has no module of the class {name}.{hint}")


def _longest_list(model: nn.Module) -> list[nn.Module]:
    """Layers without weights are left alone: they may work in place, on their input."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    layers = [[m for m in each.children() if any(True for _ in m.parameters())] for each in lists]
    if longest := max(layers, key=len, default=[]):
        return [part for layer in longest for part in _callable_parts(layer)]
    raise ConfigError(
        "train.recompute: the model has no ModuleList or Sequential of layers. Name the classes "
        "of its blocks, as in train.recompute=[Block]."
    )


def _callable_parts(layer: nn.Module) -> list[nn.Module]:
    """A layer may itself be a list, as of attention and an MLP, which is never called."""
    if isinstance(layer, nn.ModuleList | nn.ModuleDict):
        return [part for child in layer.children() for part in _callable_parts(child)]
    return [layer]
