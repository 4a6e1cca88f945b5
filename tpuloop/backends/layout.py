"""How the model and the batch are spread over devices. This, the base, has a single device."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.backends.device import Device
from tpuloop.checkpoint.slices import Box, HostSlice
from tpuloop.distributed.group import Group
from tpuloop.errors import ConfigError, Error
from tpuloop.trees import Packed

Values = Iterable[tuple[str, Tensor]]  # of parameters, by name, whole and on the host
Place = Callable[[nn.Module], object]


class OutOfStep(Error):
    """The ranks did not run the same parts of a model that they compute together."""


class Layout:
    description = ""  # appended to the device's name
    shards = False
    large_layer: float = 2**16  # values, from which a layer in a list is sharded on its own
    replicas, replica = 1, 0  # replicas are processes that each compute gradients of their own
    chips = 1  # the devices that a batch is split over

    def __init__(self, device: Device, group: Group) -> None:
        self.device, self.group = device, group
        self.precisions = device.traits.precisions

    # Placing the model and the batch

    def place(self, module: nn.Module) -> None:
        """Move a module to the device, equal on all ranks and with its ties intact."""
        move(module, self.device.torch_device)

    def place_and_fill(self, module: nn.Module, values: Values, place: Place) -> None:
        """Call `place`, and give each parameter on the meta device its value, one at a time."""

        def filled(name: str, whole: Tensor) -> tuple[Tensor, Tensor]:
            blank = module.get_parameter(name)
            parameter = nn.Parameter(self.on_device(whole, blank), blank.requires_grad)
            vars(parameter).update(vars(blank))
            return blank, parameter

        replace_tensors(module, itertools.starmap(filled, values))
        place(module)

    def on_device(self, whole: Tensor, blank: Tensor) -> Tensor:
        """A copy of a parameter's values, where `place` would put it."""
        return torch.empty_like(blank, device="cpu").copy_(whole).to(self.device.torch_device)

    def input_sharding(self, rows: int) -> Any:
        """How the device should split a batch of which this process has `rows` samples."""
        return None

    def check_batch(self, batch: Packed) -> None:
        """Refuse a batch that the ranks cannot run together. All ranks call this."""

    def own_rows(self, rows: Tensor) -> Tensor:
        """Of a result with a row for each sample, the rows that this process fed."""
        return rows

    def quick_reads(self) -> contextlib.AbstractContextManager[object]:
        """Goes around user code that may read a batch's rows."""
        return contextlib.nullcontext()

    # A step

    def begin_micro_batch(self) -> None:
        """Get the weights ready for a forward pass."""

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def leaves(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """The tensors to which a backward pass gives these parameters' gradients."""
        return parameters

    def end_passes(self) -> None:
        """All ranks call this after their passes, even failed ones, and before any other talk."""

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Leave each gradient as its mean over the replicas."""

    def all_mean(self, tensor: Tensor) -> Tensor:
        """A tensor's mean over the replicas. It may overwrite `tensor`."""
        return tensor

    def all_gather(self, tensor: Tensor, rows: int) -> Tensor:
        """The first `rows` of each replica's tensor, one after another, with gradients."""
        return tensor

    def grad_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        if not (grads := gradients(parameters)):
            return torch.zeros((), device=self.device.torch_device)
        return nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in grads])

    def clip(self, parameters: Sequence[Tensor], max_norm: float, norm: Tensor) -> None:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)

    def share_buffers(self, modules: Sequence[nn.Module]) -> None:
        """Give every replica rank 0's buffers, so that one saved copy restores them all."""

    def release(self) -> None:
        """Free the weights that were gathered for a pass."""

    # Saving and restoring slices

    def on_one_rank(self, hook: str) -> contextlib.AbstractContextManager[object]:
        """Goes around a hook that other ranks do not run. Refuses what would wait for them."""
        return contextlib.nullcontext()

    def is_sharded(self, tensor: Tensor) -> bool:
        return False

    def sharding_of(self, tensor: Tensor) -> str:
        """A note for a checkpoint, by which the same layout can shard a tensor as it was."""
        return ""

    def snapshot(self, tensors: Sequence[Tensor]) -> list[list[HostSlice]]:
        """Host copies of what this process holds of each tensor, good until the next snapshot."""
        return [[HostSlice.whole(copy)] for copy in self.device.snapshot(tensors)]

    def boxes(self, shape: Sequence[int], like: Any) -> list[Box]:
        """The parts of a stored tensor that this process needs, to be `like` a tensor or a note."""
        return [Box.whole(shape)]

    def assemble(self, parts: list[Tensor], shape: Sequence[int], like: Any) -> Tensor:
        """The device tensor that those parts belong to."""
        return parts[0].to(self.device.torch_device)


def gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def move(module: nn.Module, device: torch.device) -> None:
    """`Module.to` gives each use of a shared tensor a copy of its own, so tie them again."""
    _check_movable(module, device)
    uses: list[tuple[dict[str, Any], str, Tensor]] = []
    for owner in module.modules():
        for table in (owner._parameters, owner._buffers):
            uses += [(table, name, old) for name, old in table.items() if old is not None]
    module.to(device)
    moved: dict[int, Tensor] = {}
    for slots, name, old in uses:
        slots[name] = moved.setdefault(id(old), slots[name])


def replace_tensors(module: nn.Module, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Put each new parameter or buffer in all the places of its old one."""
    places: dict[int, list[tuple[dict[str, Any], str]]] = {}
    for owner in module.modules():
        for table in (owner._parameters, owner._buffers):
            for name, old in table.items():
                places.setdefault(id(old), []).append((table, name))
    for old, new in pairs:
        for slots, name in places[id(old)]:
            slots[name] = new


def _check_movable(module: nn.Module, device: torch.device) -> None:
    owners: dict[int, str] = {}
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ConfigError(
                f"the parameter {name} has no values yet. Initialize it when the model is built "
                "(for a lazy module, by one forward pass)."
            )
        if device.type != "cpu" and parameter.device.type == "cpu" and parameter.numel():
            first = owners.setdefault(parameter.data_ptr(), name)
            if first != name:
                raise ConfigError(
                    f"{name} and {first} are two Parameters on the same memory, and would come "
                    f"apart on {device.type}. Tie them as one Parameter: b.weight = a.weight."
                )
