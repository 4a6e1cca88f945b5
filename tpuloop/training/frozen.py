"""`checkpoint.frozen: false` leaves out only the weights that are still as they were built."""

import torch
from torch import Tensor

from tpuloop.backends import Backend
from tpuloop.checkpoint.manifest import checksum
from tpuloop.checkpoint.slices import raw
from tpuloop.state import State


class FrozenWeights:
    def __init__(self, state: State, backend: Backend) -> None:
        self._state, self._backend = state, backend
        parameters = dict(state.model.named_parameters(remove_duplicate=False))
        state.left_out = [
            name
            for name in state.checksums
            if not getattr(parameters.get(name), "requires_grad", 1)
        ]
        self._built = self._fingerprints()

    def keep_changed(self) -> None:
        """Once a weight has changed on any rank, every later checkpoint holds it."""
        names = self._state.left_out
        if names:
            now = self._fingerprints()
            changed = self._backend.group.all_max([now.get(n) != self._built[n] for n in names])
            self._state.left_out = [n for n, flag in zip(names, changed, strict=True) if not flag]

    @torch.no_grad()
    def _fingerprints(self) -> dict[str, object]:
        """They are of the values, since a change through `.data` leaves no other trace."""
        parameters = dict(self._state.model.named_parameters(remove_duplicate=False))
        frozen = {
            name: getattr(parameters[name], "to_local", parameters[name].detach)()  # FSDP's shard
            for name in self._state.left_out
            if name in parameters and not parameters[name].requires_grad
        }
        if self._backend.device.type == "cpu" or not frozen:
            return {name: checksum(raw(tensor.contiguous())) for name, tensor in frozen.items()}
        sums = torch.stack([_digit_sums(tensor) for tensor in frozen.values()])
        self._backend.sync()
        return dict(zip(frozen, self._backend.device.read([sums])[0].tolist(), strict=True))


def _digit_sums(tensor: Tensor) -> Tensor:
    """Exact sums of the values' binary digits, 20 at a time, each weighted by its place.

    XLA cannot view floats as integers.
    """
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).float()
    places = torch.arange(values.numel(), device=values.device).view(values.shape)
    weights = places * places % (2**31 - 1) + 1
    digits = (torch.fmod(values * 2.0**shift, 2.0**20).long() for shift in range(-20, 61, 20))
    return torch.stack([(each * weights).sum() for each in digits])
