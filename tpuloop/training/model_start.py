"""Give a model that has just been built its first weights, and move it to its devices."""

import functools
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from tpuloop import hf
from tpuloop.backends import Backend
from tpuloop.backends.layout import Place
from tpuloop.checkpoint.manifest import checksum
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.slices import raw
from tpuloop.config.schema import Config
from tpuloop.data.seeding import Purpose
from tpuloop.errors import some
from tpuloop.state import State
from tpuloop.weights.init_from import init_from
from tpuloop.weights.meta import Filler, on_meta


class ModelStart:
    def __init__(
        self,
        config: Config,
        state: State,
        backend: Backend,
        say: Callable[[str], None],
        saved: Checkpoint | None,
    ) -> None:
        self._config, self._state, self._backend, self._say = config, state, backend, say
        # A checkpoint without its frozen weights needs them from where they first came.
        about = saved.outline(saved.manifest.entries["model"].about) if saved else None
        partial = bool(about and about.get("frozen"))
        self._saved = saved
        self._all_is_saved = saved is not None and not partial
        self._needs_sums = partial or not config.checkpoint.frozen

    def load_and_place(self, place: Place, has_setup: bool) -> None:
        config, model, offered = self._config, self._state.model, {}
        if config.init_from and not self._all_is_saved:
            offered = init_from(model, config, self._say)
        elif config.init_from and self._saved:
            hf.recall_origin(model, self._saved)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if self._needs_sums and not parameter.is_meta:  # while whole, so any layout agrees
                self._state.checksums[name] = _checksum(parameter)
        if not on_meta(model):
            place(model)
            return
        # setup() may copy the weights, and then must find them as any other model's would be.
        zeros_will_do = self._all_is_saved and (bool(config.init_from) or not has_setup)
        seed = functools.partial(self._backend.seed, Purpose.INITIALIZE)
        filler = Filler(model, offered, seed, zeros_will_do)
        filler.fill_buffers()
        blanks: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        if drawn := [name for name in filler.initialized if name in blanks]:
            self._say(f"Drawn by the model's own initializers: {some(drawn, 2)}")
        values = filler.parameters()
        if self._needs_sums and not self._all_is_saved:
            values = self._summed(values, blanks)
        self._backend.layout.place_and_fill(model, values, place)
        self._state.awaits_weights = self._all_is_saved

    def _summed(
        self, values: Iterator[tuple[str, Tensor]], blanks: dict[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        for name, whole in values:
            tied = [each for each, blank in blanks.items() if blank is blanks[name]]
            self._state.checksums |= dict.fromkeys(tied, _checksum(whole.to(blanks[name].dtype)))
            yield name, whole


def place(module: nn.Module, state: State, backend: Backend) -> None:
    hf.prepare(module, backend.device.type)
    backend.layout.place(module)
    backend.sync()
    state.placed.append(module)


def _checksum(tensor: Tensor) -> str:
    return checksum(raw(tensor.detach().cpu().contiguous()))
