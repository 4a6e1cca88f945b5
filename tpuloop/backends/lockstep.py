"""Keep the collectives inside a pass matched across ranks: FSDP2's, and `Engine.all_gather`.

FSDP2 takes for granted that all ranks run the same layers. If they do not, it pairs one layer's
shards with another's wherever their sizes agree, and hangs elsewhere. It has no hook before its
collectives, so this file, alone, reaches into its parameter groups.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

from tpuloop.backends.layout import OutOfStep
from tpuloop.distributed.group import join

_TIMEOUT_S = 7 * 24 * 3600  # the watchdog times these waits
_DONE, _ALL_GATHER = 0, 1  # places, the first being that of a rank that has ended its passes


class Lockstep:
    """Before each collective, the ranks tell each other which one it is."""

    def __init__(self) -> None:
        self._group = join(_TIMEOUT_S, purpose="lockstep")
        self._places = ["is done with the model", "calls all_gather()"]
        self._is_used = False
        self._held: list[Any] = []  # FSDP's record of each parameter

    def add(self, name: str, unit: Any) -> None:
        """Check the gathers and the reductions of a module that `fully_shard` has taken."""
        group = unit._get_fsdp_state()._fsdp_param_group
        if group is None:  # it has no parameters of its own
            return
        gathers, reduces = len(self._places), len(self._places) + 1
        self._places += [f"gathers the weights of {name}", f"reduces the gradients of {name}"]
        self._held += group.fsdp_params
        self._is_used = True
        unshard, post_backward = group.unshard, group.post_backward

        def checked_unshard(*args: Any, **kwargs: Any) -> None:
            if not group.is_unsharded:
                self._meet(gathers)
            unshard(*args, **kwargs)

        def checked_post_backward(*args: Any) -> None:
            self._match_gradients(reduces, _gathered(group.fsdp_params))
            post_backward(*args)

        group.unshard = torch.compiler.disable(checked_unshard)
        group.post_backward = torch.compiler.disable(checked_post_backward)

    def all_gather(self, value: Any) -> list[Any]:
        self._is_used = True
        self._meet(_ALL_GATHER)
        return self._group.all_gather(value)

    def gathered(self) -> list[Tensor]:
        """The whole parameters that passes use in place of the shards."""
        return _gathered(self._held)

    def finish(self) -> None:
        """Wait for all ranks to end their passes. Any that goes on with one raises OutOfStep."""
        while self._is_used and self._group.all_max([_DONE, -_DONE, 0, 0])[0] != _DONE:
            pass

    def _match_gradients(self, place: int, parameters: list[Tensor]) -> None:
        """A parameter that only some ranks used counts as zero on the others."""
        used_here = [int(parameter.grad is not None) for parameter in parameters]
        if not self._meet(place, detail=zlib.crc32(bytes(used_here)) >> 1):
            for parameter, used in zip(parameters, self._group.all_max(used_here), strict=True):
                if used and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

    def _meet(self, place: int, detail: int = 0) -> bool:
        """Whether `detail` is equal on all ranks. Their `place` has to be."""
        last, minus_first, most, minus_least = self._group.all_max([place, -place, detail, -detail])
        if last != -minus_first:
            rule = (
                "All must call all_gather() equally often."
                if last == _ALL_GATHER
                else "With parallel.shard, all ranks must run the same blocks in the same order, "
                "and call backward() equally often. Make the choice alike on all ranks (from "
                "state.step, say), or turn parallel.shard off."
            )
            raise OutOfStep(
                f"one rank {self._places[last]} while another {self._places[-minus_first]}. {rule}"
            )
        return most == -minus_least


def _gathered(held: list[Any]) -> list[Tensor]:
    return [each._unsharded_param for each in held if hasattr(each, "_unsharded_param")]
