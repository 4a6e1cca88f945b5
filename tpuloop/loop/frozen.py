"""`checkpoint.frozen: false`: leave out the weights that are still as the model was built."""

from typing import Any

from torch import nn

from tpuloop.checkpoint.manifest import checksum
from tpuloop.checkpoint.slices import raw


class Frozen:
    def __init__(self, model: nn.Module) -> None:
        """Call this while `model` is whole and on the CPU, so any layout gets the same sums."""
        named = model.named_parameters(remove_duplicate=False)
        self.checksums = {name: checksum(raw(p.detach().cpu().contiguous())) for name, p in named}
        self._versions: dict[str, int] = {}

    def note_versions(self, model: nn.Module) -> None:
        """From here on, any change in place marks a parameter as one to save."""
        named = model.named_parameters(remove_duplicate=False)
        self._versions = {name: p._version for name, p in named if name in self.checksums}

    def left_out(self, state: dict[str, Any]) -> dict[str, str]:
        """The checksum of each parameter in `state` that a resume can build again."""
        return {
            name: self.checksums[name]
            for name, version in self._versions.items()
            if name in state and not state[name].requires_grad and state[name]._version == version
        }
