"""A whole copy of the model in each process.

This is not DistributedDataParallel, which rebuilds its buckets after the first step, so that a
resumed run would sum in another order. These buckets depend on the model alone.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tpuloop.backends.base import Device, Layout
from tpuloop.checkpoint.slices import tensor_checksum
from tpuloop.distributed.group import Group, host_group
from tpuloop.errors import ConfigError, Error, OutOfStep
from tpuloop.state import saved_buffers

_BUCKET_BYTES = 32 * 2**20
_DONE, _ALL_GATHER = 0, 1  # places, the first being that of a rank that has ended its passes


class Replicated(Layout):
    def __init__(self, device: Device, group: Group) -> None:
        super().__init__(device, group)
        self.replica = group.rank
        self.replicas = self.chips = group.size
        self.description = f", {group.size} processes"
        self.lockstep = Lockstep()

    def place(self, module: nn.Module) -> None:
        equalize(module, self.group)
        super().place(module)

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        """A parameter that only some ranks used counts as zero on the others."""
        if any(p.grad is not None and p.grad.is_sparse for p in parameters):
            raise Error(
                "sparse gradients work in one process only: build the layer with sparse=False"
            )
        for bucket in _buckets(p for p in parameters if p.requires_grad):
            used_here = [p.grad is not None for p in bucket]
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in bucket]
            flags = torch.tensor(used_here).to(grads[0], non_blocking=True)
            *means, flags = _as_one_message(self.all_mean, [*grads, flags])
            used = used_here if all(used_here) else flags.cpu().tolist()  # a read waits
            for parameter, grad, mean, is_used in zip(bucket, grads, means, used, strict=True):
                if is_used:
                    parameter.grad = grad.copy_(mean)

    def end_passes(self) -> None:
        self.lockstep.finish()

    def all_mean(self, tensor: Tensor) -> Tensor:
        return self._all_sum(tensor).div_(self.replicas)

    @torch.compiler.disable
    def all_gather(self, tensor: Tensor, rows: int) -> Tensor:
        """As a sum with zeros, which is exact, takes any counts, and is its own derivative."""
        kind = list(tensor.shape[1:]), tensor.dtype
        counts, kinds = zip(*self.lockstep.all_gather((rows, kind)), strict=True)
        if other := next((each for each in kinds if each != kind), None):
            raise Error(f"all_gather() needs rows of one shape and type, not {kind} and {other}")
        first, is_uneven = sum(counts[: self.replica]), len(set(counts)) > 1
        own = tensor[:rows] if tensor.is_floating_point() else tensor[:rows].long()
        whole = own.new_zeros(sum(counts), *own.shape[1:])
        whole = whole.index_copy(0, torch.arange(first, first + rows).to(own.device), own)
        if is_uneven:
            self.device.sync()  # XLA's replicas must all run the same graph
        whole = _Sum.apply(whole, self._all_sum)
        if is_uneven:
            self.device.sync()
        return whole.to(tensor.dtype)

    def _all_sum(self, tensor: Tensor) -> Tensor:
        """It may overwrite `tensor`."""
        dist.all_reduce(tensor, group=self._group_for(tensor))
        return tensor

    @torch.no_grad()
    def share_buffers(self, modules: Sequence[nn.Module]) -> None:
        saved = {
            id(t[name]): t[name] for t, name in saved_buffers(nn.ModuleList(modules).modules())
        }
        for bucket in _buckets(saved.values()):
            shared = _as_one_message(self._broadcast, bucket)
            for buffer, values in zip(bucket, shared, strict=True):
                buffer.copy_(values)

    def _broadcast(self, tensor: Tensor) -> Tensor:
        sent = tensor.view(torch.uint8) if tensor.is_cpu else tensor  # gloo lacks some types
        dist.broadcast(sent, 0, group=self._group_for(tensor))
        return tensor

    def _group_for(self, tensor: Tensor) -> "dist.ProcessGroup | None":
        """The default group has the accelerator's back end, NCCL or tpu_dist."""
        return self.group.process_group if tensor.is_cpu else None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, all_sum: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.all_sum = all_sum
        return all_sum(tensor.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.all_sum(grad.clone(memory_format=torch.contiguous_format)), None


def equalize(module: nn.Module, group: Group) -> None:
    """Give every rank rank 0's values. Only the tensors that seeding left unequal are sent."""
    tensors = {
        name: tensor.detach()
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]
        if tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter)
    }
    shapes = group.all_gather({name: tensor.shape for name, tensor in tensors.items()})
    if any(each != shapes[0] for each in shapes):
        raise ConfigError(f"the ranks built {type(module).__name__} with different tensors")
    sums = group.all_gather({name: tensor_checksum(t) for name, t in tensors.items()})
    for name, tensor in tensors.items():
        if any(each[name] != sums[0][name] for each in sums):
            values = tensor.contiguous()
            dist.broadcast(values.view(-1).view(torch.uint8), 0, group=group.process_group)
            tensor.copy_(values)


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        bucket, size = filling.pop(kind, ([], 0))
        bucket.append(tensor)
        size += tensor.numel() * tensor.element_size()
        if size >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[kind] = bucket, size
    yield from (bucket for bucket, _ in filling.values())


def _as_one_message(collective: Callable[[Tensor], Tensor], tensors: list[Tensor]) -> list[Tensor]:
    """Run a collective on the tensors' concatenation, and split its result into their shapes."""
    flat = collective(torch.cat([tensor.reshape(-1) for tensor in tensors]))
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


class Lockstep:
    """Before each collective inside a pass, the ranks tell each other which one it is.

    FSDP2 takes for granted that all ranks run the same layers. If they do not, it pairs one layer's
    shards with another's wherever their sizes agree, and hangs elsewhere. It has no hook before
    its collectives, so `add` reaches into its parameter groups.
    """

    def __init__(self) -> None:
        self._group = host_group("lockstep")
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
