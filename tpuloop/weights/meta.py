"""Give values, one tensor at a time, to a model that was built on the meta device."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.backends.layout import replace_tensors
from tpuloop.checkpoint.deferred import loaded
from tpuloop.errors import ConfigError, some
from tpuloop.hf.initializers import for_adapter

Named = dict[str, Tensor]


def on_meta(module: nn.Module) -> Named:
    """Its parameters and buffers that have no values. A tied one has its first name."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return {name: t for name, t in tensors if t.is_meta and not nn.parameter.is_lazy(t)}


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
        self._model, self._seed, self._wanted = model, seed, on_meta(model)
        state = model.state_dict(keep_vars=True)
        self._sources = {id(state[name]): tensor for name, tensor in offered.items()}
        for tensor in state.values() if restored else ():
            if isinstance(tensor, Tensor) and tensor.is_meta:
                self._sources[id(tensor)] = torch.zeros((), device="cpu").expand(tensor.shape)
        self.initialized = [n for n, t in self._wanted.items() if id(t) not in self._sources]
        self._numbers = {path: number for number, (path, _) in enumerate(model.named_modules())}
        self._skeleton: Any = _skeleton(model) if self.initialized else None

    def fill_buffers(self) -> None:
        """On the host, since every device has the whole of each."""
        buffers = {n: t for n, t in self._wanted.items() if not isinstance(t, nn.Parameter)}
        made = (
            (t, torch.empty_like(t, device="cpu").copy_(v)) for _, t, v in self._values(buffers)
        )
        replace_tensors(self._model, made)

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Each one's name, and its whole value on the host, which may be of another dtype."""
        wanted = {n: t for n, t in self._wanted.items() if isinstance(t, nn.Parameter)}
        return ((name, value) for name, _, value in self._values(wanted))

    def _values(self, wanted: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
        for name, tensor in wanted.items():
            source = self._sources.get(id(tensor))
            yield name, tensor, self._initialize(name) if source is None else loaded(source)

    @torch.no_grad()
    def _initialize(self, name: str) -> Tensor:
        """Run the initializers that may touch a tensor, on a model in which only it is real."""
        path, _, leaf = name.rpartition(".")
        parts = path.split(".") if path else []
        around = [self._skeleton.get_submodule(".".join(parts[:n])) for n in range(len(parts) + 1)]
        owner, blank = around[-1], getattr(around[-1], leaf)
        table = owner._parameters if leaf in owner._parameters else owner._buffers
        real = torch.empty_like(blank, device="cpu")
        real.fill_(torch.nan if real.is_floating_point() else 0)
        table[leaf] = nn.Parameter(real, False) if table is owner._parameters else real
        version = table[leaf]._version
        self._seed(self._numbers[path] * 2**16 + [*owner._parameters, *owner._buffers].index(leaf))
        for initializer in for_adapter(around) or _initializers(around):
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
