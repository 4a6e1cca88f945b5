"""XLA with one process for each chip."""

from collections.abc import Sequence

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor

from tpuloop.backends.replicated import Replicated
from tpuloop.backends.xla import counters


class ReplicasInGraph(Replicated):
    """Processes that XLA knows as its replicas, so that they meet inside the graph."""

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        """All must reduce the same tensors. Which ones have a gradient is known on the host."""
        used = self.group.all_max([parameter.grad is not None for parameter in parameters])
        for parameter, is_used in zip(parameters, used, strict=True):
            if is_used and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if grads:
            xm.all_reduce(xm.REDUCE_SUM, grads, scale=1 / self.replicas)

    def all_mean(self, tensor: Tensor) -> Tensor:
        return xm.all_reduce(xm.REDUCE_SUM, tensor, scale=1 / self.replicas)

    def _all_sum(self, tensor: Tensor) -> Tensor:
        return xm.all_reduce(xm.REDUCE_SUM, tensor)

    def _broadcast(self, tensor: Tensor) -> Tensor:
        device = self.device.torch_device
        # Every replica must run the same graph, so which one is first is data, not a branch.
        (first,) = xm.send_cpu_data_to_device([torch.tensor(self.replica == 0)], device)
        mine = torch.where(first, tensor, torch.zeros_like(tensor))
        summable = mine.int() if mine.dtype is torch.bool else mine
        return xm.all_reduce(xm.REDUCE_SUM, summable).to(tensor.dtype)


class ReplicasOverHost(Replicated):
    """Processes that XLA sees as unrelated, as on its CPU device. They meet over the host group."""

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        self.device.sync()
        with counters.our_own_reads():
            super().reduce_gradients(parameters)

    def all_mean(self, tensor: Tensor) -> Tensor:
        return super().all_mean(self._on_host(tensor)).to(tensor.device)

    def _all_sum(self, tensor: Tensor) -> Tensor:
        on_host = tensor if tensor.is_cpu else self._on_host(tensor)
        return super()._all_sum(on_host).to(tensor.device)

    def _broadcast(self, tensor: Tensor) -> Tensor:
        return super()._broadcast(self._on_host(tensor)).to(tensor.device)

    def _on_host(self, tensor: Tensor) -> Tensor:
        self.device.sync()
        with counters.our_own_reads():
            return tensor.cpu()
