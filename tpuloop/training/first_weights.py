"""Give a built model its first weights, and move it to the device.

They are the model's own, those of `init_from`, or on the meta device its initializers'. A resume
overwrites them, so it loads them only if the checkpoint lacks some, or `setup` depends on them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tpuloop.backends.base import Backend, tensors_on_meta
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.slices import tensor_checksum
from tpuloop.config.schema import Config
from tpuloop.data.seeding import Purpose
from tpuloop.errors import ConfigError
from tpuloop.process import warn_once
from tpuloop.state import State, is_overridden
from tpuloop.values import tensors_in

# These tell nothing about the values, unless they return another tensor, as `.data` does.
_ABOUT = {"__get__", "__set__", "__hash__", "__len__", "size", "dim", "numel", "nelement"}
_ABOUT |= {"element_size", "is_floating_point", "is_complex", "requires_grad_", "register_hook"}
_TO_PYTHON = {"item", "tolist", "numpy", "equal", "allclose", "__array__"}
_TO_PYTHON |= {"__float__", "__int__", "__index__", "__bool__", "__format__", "__repr__"}


class FirstWeights:
    """`saved` is the checkpoint that will be restored over them."""

    def __init__(
        self, engine: Any, config: Config, backend: Backend, saved: Checkpoint | None
    ) -> None:
        self._engine, self._config, self._backend, self._saved = engine, config, backend, saved
        self._state: State = engine.state
        self._has_setup = is_overridden(engine, "setup")
        entry = saved.manifest.entries.get("model") if saved else None
        about = (entry and Checkpoint.outline(entry.about)) or {}
        self._left_out = about.get("frozen")  # the frozen weights that the checkpoint lacks
        self._setup_needed_them = bool(about.get("for setup"))
        self._all_are_saved = saved is not None and not self._left_out

    def load_and_place(self, model: nn.Module) -> None:
        config, state = self._config, self._state
        unread = self._load(model) if config.init_from else {}
        needs_checksums = self._left_out or not config.checkpoint.frozen
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if needs_checksums and not parameter.is_meta:  # while whole, so that any layout agrees
                state.checksums[name] = tensor_checksum(parameter)
        if not tensors_on_meta(model):
            self._engine.place(model)
            return

        from tpuloop.weights.meta import Filler

        # setup() may copy the weights, and then must find them as any other model's would be.
        is_unused = not unread if config.init_from else not self._has_setup
        seed = functools.partial(self._backend.seed, Purpose.INITIALIZE)
        filler = Filler(model, unread, seed, restored=self._all_are_saved and is_unused)
        checksums = state.checksums if needs_checksums and not self._all_are_saved else None
        self._backend.layout.place_and_fill(model, filler.fill(checksums), self._engine.place)
        state.awaits_weights = self._all_are_saved

    def _load(self, model: nn.Module) -> dict[str, Tensor]:
        """From `init_from`. Returns the values for tensors on the meta device, not read yet."""
        if self._saved and self._all_are_saved and not self._setup_needed_them:
            from tpuloop.hf.configs import recall_configs

            recall_configs(model, self._saved)
            return {}

        from tpuloop.weights.init_from import init_from

        if not self._all_are_saved:
            # setup() may copy any weight. Without it, what the checkpoint holds need not be read.
            wanted = None if self._has_setup else self._left_out
            return init_from(model, self._config, is_new=self._saved is None, wanted=wanted)
        try:
            return init_from(model, self._config, is_new=False, wanted=None)
        except ConfigError as error:
            raise ConfigError(
                f"{error}\nThis resume needs those weights, since setup() reads them. If it makes "
                "no number and no ignored copy from them, set init_from to null."
            ) from None

    @contextlib.contextmanager
    def watching_setup(self) -> Iterator[None]:
        """Goes around `setup`, and notes whether a resume will have to load these weights."""
        init_from, state = self._config.init_from, self._state
        if not (self._has_setup and (init_from or self._setup_needed_them)):
            yield
            return
        with _WeightReads(state.model) as reads:
            yield
        # A resume restores setup's tensors, unless they are ignored.
        if reads.seen and (reads.made_numbers or state.ignored):
            are_loaded = bool(init_from) and (self._setup_needed_them or not self._all_are_saved)
            state.setup_needs_weights = are_loaded
            if not are_loaded:
                warn_once(
                    "setup() reads the model's weights, and this resume has not loaded those of "
                    "init_from. Its tensors are restored, but not its numbers, or what it ignores."
                )


class _WeightReads(TorchFunctionMode):
    """Notices whether the code that runs inside reads the values of a model's tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._weights = {id(each): each for each in (*model.parameters(), *model.buffers())}
        self.seen = False
        self.made_numbers = False  # whether a tensor's values went to Python after that

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        is_new = isinstance(result, Tensor) and id(result) not in self._weights
        if not self.seen and (is_new or name not in _ABOUT):
            self.seen = any(id(each) in self._weights for each in tensors_in((args, kwargs)))
        self.made_numbers |= self.seen and name in _TO_PYTHON
        return result
