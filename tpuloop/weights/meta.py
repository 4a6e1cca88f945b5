"""Give values, one tensor at a time, to a model that was built on the meta device."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.backends.base import replace_tensors, tensors_on_meta
from tpuloop.checkpoint.slices import loaded, tensor_checksum
from tpuloop.errors import ConfigError, some
from tpuloop.process import say


class Filler:
    """`offered` has values by any of a tensor's names. The model's initializers make the rest.

    With `restored`, a checkpoint is about to be loaded, so what it holds may stay zero.
    """

    def __init__(
        self,
        model: nn.Module,
        offered: Mapping[str, Tensor],
        seed: Callable[[int], None],
        restored: bool,
    ) -> None:
        _check_attributes(model)
        self._model, self._seed, self._wanted = model, seed, tensors_on_meta(model)
        state = model.state_dict(keep_vars=True)
        self._sources = {id(state[name]): tensor for name, tensor in offered.items()}
        for tensor in state.values() if restored else ():
            if isinstance(tensor, Tensor) and tensor.is_meta:
                self._sources[id(tensor)] = torch.zeros((), device="cpu").expand(tensor.shape)
        self._drawn = [n for n, t in self._wanted.items() if id(t) not in self._sources]
        self._numbers = {path: number for number, (path, _) in enumerate(model.named_modules())}
        _check_adapters(model, self._drawn)
        self._skeleton: Any = _skeleton(model) if self._drawn else None

    def fill(self, checksums: dict[str, str] | None) -> Iterator[tuple[str, Tensor]]:
        """Fill the buffers now. The result makes each parameter's whole value, on the host."""
        blanks = {n: t for n, t in self._wanted.items() if isinstance(t, nn.Parameter)}
        buffers = [(n, t) for n, t in self._wanted.items() if n not in blanks]
        made = ((t, torch.empty_like(t, device="cpu").copy_(self._value(n))) for n, t in buffers)
        replace_tensors(self._model, made)
        if drawn := [name for name in self._drawn if name in blanks]:
            say(f"Drawn by the model's own initializers: {some(drawn, 2)}")
        tied = list(self._model.named_parameters(remove_duplicate=False))

        def made_whole(name: str) -> tuple[str, Tensor]:
            whole = self._value(name)
            if checksums is not None:
                own = tensor_checksum(whole.to(blanks[name].dtype))
                checksums.update({each: own for each, blank in tied if blank is blanks[name]})
            return name, whole

        return map(made_whole, blanks)

    def _value(self, name: str) -> Tensor:
        source = self._sources.get(id(self._wanted[name]))
        return self._initialize(name) if source is None else loaded(source)

    @torch.no_grad()
    def _initialize(self, name: str) -> Tensor:
        """Run the initializers that may touch a tensor, on a model in which only it is real."""
        path, _, leaf = name.rpartition(".")
        around = _around(self._skeleton, name)
        owner, blank = around[-1], getattr(around[-1], leaf)
        table = owner._parameters if leaf in owner._parameters else owner._buffers
        real = torch.empty_like(blank, device="cpu")
        real.fill_(torch.nan if real.is_floating_point() else 0)
        table[leaf] = nn.Parameter(real, False) if table is owner._parameters else real
        version = table[leaf]._version
        self._seed(self._numbers[path] * 2**16 + [*owner._parameters, *owner._buffers].index(leaf))
        for initializer in _for_adapter(around) or _initializers(around):
            initializer()
        value, table[leaf] = table[leaf].detach(), blank
        untouched = value.data_ptr() == real.data_ptr() and value._version == version
        if value.is_meta or (value.isnan().any() if value.is_floating_point() else untouched):
            raise ConfigError(
                f"{name} is on the meta device, no file has it, and no initializer sets it. Set it "
                f"in {type(owner).__name__}.reset_parameters(), or build it on the CPU."
            )
        return value


def _initializers(around: list[Any]) -> Iterator[Callable[[], object]]:
    """For the last of these nested modules, in the order in which constructors would run them."""
    for depth, module in reversed(list(enumerate(around))):
        resets = ("reset_parameters", "_reset_parameters")
        yield from [getattr(module, name) for name in resets if hasattr(type(module), name)][:1]
        if hasattr(type(module), "_init_weights"):  # Transformers' and nanoGPT's, for one module
            for inner in reversed(around[depth:]):
                yield functools.partial(module._init_weights, inner)
            return
        if hasattr(type(module), "init_weights"):
            yield module.init_weights


def _skeleton(model: nn.Module) -> nn.Module:
    """A copy with all its tensors on the meta device, so that an initializer spoils nothing."""
    twins: dict[int, Any] = {id(b): torch.empty_like(b, device="meta") for b in model.buffers()}
    twins |= {
        id(p): nn.Parameter(torch.empty_like(p, device="meta"), False) for p in model.parameters()
    }
    return copy.deepcopy(model, twins)


def _check_attributes(model: nn.Module) -> None:
    plain = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta
    ]
    if plain:
        raise ConfigError(
            f"{some(plain)} is on the meta device, and is neither a parameter nor a buffer, so "
            "nothing can fill it. Build the model with `_meta_: true`, which leaves it real."
        )


def _adapted_layer(around: list[Any]) -> Any:
    """The layer of PEFT's whose adapter the last of these nested modules is part of, or None."""
    layer = next((m for m in reversed(around) if hasattr(type(m), "get_base_layer")), None)
    return None if layer is None or around[-1] in layer.get_base_layer().modules() else layer


def _check_adapters(model: nn.Module, drawn: list[str]) -> None:
    layers = filter(None, (_adapted_layer(_around(model, name)) for name in drawn))
    if next(layers, None) is None:
        return
    for each in (c for m in model.modules() for c in getattr(m, "peft_config", {}).values()):
        is_plain = each.peft_type == "LORA" and each.init_lora_weights in (True, "gaussian")
        if not is_plain or each.use_dora or getattr(each, "target_modules_to_tie", None):
            raise ConfigError(
                "of PEFT's adapters, only plain LoRA can start on the meta device. Load the base "
                "with from_pretrained, and then wrap it."
            )


def _for_adapter(around: list[Any]) -> list[Callable[[], object]]:
    if (layer := _adapted_layer(around)) is None:
        return []
    configs = next(module.peft_config for module in around if hasattr(module, "peft_config"))
    reset = layer.reset_lora_parameters
    return [functools.partial(reset, name, c.init_lora_weights) for name, c in configs.items()]


def _around(model: nn.Module, name: str) -> list[Any]:
    """The modules that a tensor is in, the outermost first."""
    parts = name.split(".")[:-1]
    return [model.get_submodule(".".join(parts[:n])) for n in range(len(parts) + 1)]
