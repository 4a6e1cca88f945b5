"""Keep replicas equal. Buckets depend on the model alone, so a resume sums in the same order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tpuloop.checkpoint.manifest import checksum
from tpuloop.checkpoint.slices import raw
from tpuloop.errors import ConfigError, Error

_BUCKET_BYTES = 32 * 2**20


def equalize(module: nn.Module, group: "dist.ProcessGroup") -> None:
    """Give every rank rank 0's values. Only those that seeding left unequal travel."""
    named = [*module.named_parameters(), *module.named_buffers()]
    tensors = {
        name: tensor.detach()
        for name, tensor in named
        if tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter)
    }
    mine = {name: (t.shape, checksum(raw(t.contiguous()))) for name, t in tensors.items()}
    everyone: list[Any] = [None] * group.size()
    dist.all_gather_object(everyone, mine, group=group)
    shapes = [{name: shape for name, (shape, _) in each.items()} for each in everyone]
    if any(each != shapes[0] for each in shapes):
        raise ConfigError(f"the ranks built {type(module).__name__} with different tensors")
    for name, tensor in tensors.items():
        if any(each[name] != everyone[0][name] for each in everyone):
            values = tensor.contiguous()
            dist.broadcast(values.view(-1).view(torch.uint8), 0, group=group)
            tensor.copy_(values)


def average_gradients(parameters: Sequence[Tensor], average: Callable[[Tensor], Tensor]) -> None:
    """A parameter that only some ranks used counts as zero on the others."""
    if any(p.grad is not None and p.grad.is_sparse for p in parameters):
        raise Error("sparse gradients work in one process only: build the layer with sparse=False")
    for bucket in _buckets(p for p in parameters if p.requires_grad):
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in bucket]
        used = torch.tensor([p.grad is not None for p in bucket]).to(grads[0], non_blocking=True)
        flat = average(torch.cat([*(grad.reshape(-1) for grad in grads), used]))
        *means, used = flat.split([*(p.numel() for p in bucket), len(bucket)])
        anywhere = used.cpu().tolist() if any(p.grad is None for p in bucket) else None
        for number, (parameter, grad, mean) in enumerate(zip(bucket, grads, means, strict=True)):
            if anywhere is None or anywhere[number]:
                parameter.grad = grad.copy_(mean.view(grad.shape))


@torch.no_grad()
def broadcast(tensors: Iterable[Tensor], first_replicas: Callable[[Tensor], Tensor]) -> None:
    for bucket in _buckets(tensors):
        flat = first_replicas(torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, values in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(values.view(tensor.shape))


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
