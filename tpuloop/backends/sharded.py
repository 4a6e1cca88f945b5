"""Parameters, gradients and optimizer state sharded over processes by FSDP2, on eager devices.

FSDP2 expects every pass to go through the model's own `forward`, while hooks here may call any part
of the model. So the root is a holder of ours, each submodule gathers its weights when it is called,
and the loss passes through the holder on its way to `backward`.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from tpuloop.backends.base import Device, Values, gradients, move, replace_tensors
from tpuloop.backends.replicated import Replicated, equalize
from tpuloop.checkpoint.slices import Box, HostSlice
from tpuloop.distributed.group import Group
from tpuloop.errors import ConfigError, Error


class _Root(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class _Gather:
    """A forward pre-hook that gathers the weights of the FSDP units around a module."""

    def __init__(self, units: Sequence[Any], lockstep: Any = None) -> None:
        self.units, self.lockstep = units, lockstep

    @torch.compiler.disable
    def __call__(self, *_: object) -> None:
        for unit in self.units:
            unit.unshard()

    def __deepcopy__(self, _memo: object) -> "_Gather":
        return _Gather([])


def on_all_ranks(module: nn.Module, flag: bool) -> bool:
    """Whether the flag is set on all the ranks that hold shards of a module."""
    hooks = module._forward_pre_hooks.values()
    lockstep = next((hook.lockstep for hook in hooks if isinstance(hook, _Gather)), None)
    return all(lockstep.all_gather(flag)) if lockstep else flag


class Sharded(Replicated):
    shards = True

    def __init__(self, device: Device, group: Group) -> None:
        super().__init__(device, group)
        self.description += ", sharded"
        self.precisions = ["fp32", "bf16"]  # fp16's scaler would judge each shard on its own
        members: Any = group.process_group if device.type == "cpu" else dist.group.WORLD
        self._mesh = DeviceMesh.from_group(members, device.type)
        self._roots: list[Any] = []
        self._units: list[Any] = []
        self._will_fill = False

    def place(self, module: nn.Module) -> None:
        if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise ConfigError(
                f"this {type(module).__name__} has sharded parameters already. With "
                "parallel.shard on this device, build a new module, place it, and then load the "
                "model's state_dict() into it."
            )
        equalize(module, self.group)
        if not self._will_fill:
            move(module, torch.device("cpu"))  # FSDP moves a block at a time, sharding as it goes
        blocks: list[Any] = list(_blocks(module, _uses(module), self.large_layer))
        for layer in (block for block in blocks if not any(block.children())):
            layer.register_forward_hook(_not_a_view)
        root: Any = _Root(module)
        names = {inner: name for name, inner in module.named_modules()}
        moved: dict[Tensor, Tensor] = {}
        for unit in [*blocks, root]:
            if self.device.type == "tpu":  # FSDP would move it through `.data`, which TPUs refuse
                _replace_host_tensors(unit, self.device.torch_device, moved)
            scalars = {parameter for parameter in module.parameters() if parameter.dim() == 0}
            fully_shard(unit, mesh=self._mesh, ignored_params=scalars)
            if self.device.type == "cpu" and torch.__version__ < "2.9":
                unit.set_force_sum_reduction_for_comms(True)  # its gloo sums when asked to average
            self.lockstep.add(names.get(unit, type(module).__name__), unit)
        for scalar in scalars:
            scalar.data = scalar.data.to(self.device.torch_device)

        block_of = {inner: block for block in blocks for inner in block.modules()}
        for inner in module.modules():
            inside = inner in block_of and inner is not block_of[inner]
            gather = _Gather([root, block_of[inner]] if inside else [root], self.lockstep)
            inner.register_forward_pre_hook(gather, prepend=True)
        if self._will_fill:
            device = self.device.torch_device
            root._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t)
            root._get_fsdp_state()._lazy_init()  # as a call would, without gathering any weights
        else:
            root(lambda: None)  # FSDP takes the first module that runs as its root
        self._roots.append(root)
        self._units += [*blocks, root]
        self.release()

    @torch.no_grad()
    def place_and_fill(
        self, module: nn.Module, values: Values, place: Callable[..., object]
    ) -> None:
        """FSDP shards parameters that have no values yet, so here the filling comes last."""
        scalars = [p for p in module.parameters() if p.is_meta and p.dim() == 0]  # not sharded
        real = (nn.Parameter(torch.zeros_like(p, device="cpu"), p.requires_grad) for p in scalars)
        replace_tensors(module, zip(scalars, real, strict=True))
        self._will_fill = True
        place(module)
        self._will_fill = False
        for name, whole in values:
            parameter = module.get_parameter(name)
            (box,) = self.boxes(whole.shape, parameter if self.is_sharded(parameter) else None)
            _local(parameter).copy_(whole[box.within(Box.whole(whole.shape))].to(parameter.dtype))

    def begin_micro_batch(self) -> None:
        for root in self._roots:
            root.unshard()

    def backward(self, loss: Tensor) -> None:
        for root in self._roots:
            loss = root(functools.partial(loss.mul, 1))  # a copy; TorchTPU's clone() would warn
        loss.backward()

    def leaves(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        return [p for p in parameters if not isinstance(p, DTensor)] + self.lockstep.gathered()

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        if any(whole.grad is not None for whole in self.lockstep.gathered()):
            raise Error(
                "with parallel.shard, loss.backward() leaves gradients that no shard gets: "
                "call self.backward(loss)"
            )
        super().reduce_gradients([p for p in parameters if not isinstance(p, DTensor)])

    def grad_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        squares = torch.zeros((), device=self.device.torch_device)
        for grad in gradients(parameters):
            copies = 1 if isinstance(grad, DTensor) else self.replicas
            squares += _local(grad).float().norm().square() / copies
        return (self.all_mean(squares) * self.replicas).sqrt()

    def clip(self, parameters: Sequence[Tensor], max_norm: float, norm: Tensor) -> None:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for grad in gradients(parameters):
            _local(grad).mul_(factor)

    def is_sharded(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor)

    def snapshot(self, tensors: Sequence[Tensor]) -> list[list[HostSlice]]:
        held = [self._own_slices(tensor) for tensor in tensors]
        copies = iter(self.device.snapshot([parts[0].data for parts in held if parts]))
        return [[HostSlice(parts[0].start, next(copies))] if parts else [] for parts in held]

    def _own_slices(self, tensor: Tensor) -> list[HostSlice]:
        """The one slice of a tensor that this rank writes, if any. It is still on the device."""
        if not isinstance(tensor, DTensor):
            return [HostSlice.whole(tensor)]
        (placement,) = tensor.placements
        if isinstance(placement, Shard):
            box = Box.chunk(tensor.shape, placement.dim, self.replica, self.replicas)
            return [] if 0 in box.shape else [HostSlice(box.start, _local(tensor))]
        whole = tensor.full_tensor()  # a collective, so every rank calls it
        return [HostSlice.whole(whole)] if self.replica == 0 else []

    def boxes(self, shape: Sequence[int], like: Tensor | None) -> list[Box]:
        if like is None or like.shape != tuple(shape):
            return [Box.whole(shape)]
        return [Box.chunk(shape, 0, self.replica, self.replicas)]

    def assemble(self, parts: list[Tensor], shape: Sequence[int], like: Tensor | None) -> Tensor:
        local = parts[0].to(self.device.torch_device)
        if like is None:
            return local
        if like.shape != tuple(shape):  # factored optimizer state
            return DTensor.from_local(local, self._mesh, [Replicate()])
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, self._mesh, [Shard(0)], shape=like.shape, stride=stride)


def _replace_host_tensors(
    unit: nn.Module, device: torch.device, buffers: dict[Tensor, Tensor]
) -> None:
    """`buffers` keeps those that several units share. Parameters are never shared by units."""
    parameters = {
        p: nn.Parameter(p.to(device), p.requires_grad) for p in unit.parameters() if p.is_cpu
    }
    own = {*parameters, *unit.buffers()}
    buffers |= {b: b.to(device) for b in unit.buffers() if b.is_cpu and b not in buffers}
    replace_tensors(unit, (pair for pair in (parameters | buffers).items() if pair[0] in own))


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def _uses(module: nn.Module) -> Counter[int]:
    """How often each parameter appears in a module, by its id."""
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module, all_uses: Counter[int], large: float) -> Iterator[nn.Module]:
    """The outermost members of lists of layers. Each is gathered only while it runs."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        uses = _uses(child)
        is_worth_it = any(child.children()) or sum(p.numel() for p in child.parameters()) >= large
        is_layer = type(child).forward is not nn.Module.forward and is_worth_it
        if is_list and is_layer and uses and all(uses[p] == all_uses[p] for p in uses):
            yield child
        else:
            yield from _blocks(child, all_uses, large)


def _not_a_view(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    """FSDP's hook on a view is lost if the next layer works in place."""
    return output.mul(1) if isinstance(output, Tensor) and output._base is not None else output
