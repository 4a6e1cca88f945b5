"""A stand-in for TorchTPU's `tpu_dist` back end, which carries its tensors through gloo."""

import os

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, ProcessGroupGloo, _create_work_from_future


def connect(store, rank, size, timeout):
    """Asks for what the real one needs to find its peers."""
    addresses = os.environ["TORCH_TPU_SLICEBUILDER_ADDRESSES"]
    topology = torch.tensor([int(each) for each in os.environ["TORCH_TPU_TOPOLOGY"].split(",")])
    assert len(set(addresses.split(","))) == topology.prod() == size, (addresses, topology, size)
    assert store.compare_set("addresses", "", addresses).decode() == addresses, "the ranks differ"
    torch.accelerator.synchronize()  # and like the real one, it starts the runtime
    return Wire(ProcessGroupGloo(store, rank, size, timeout))


class Wire(Backend):
    def __init__(self, gloo):
        super().__init__(gloo.rank(), gloo.size())
        self.gloo = gloo

    def getBackendName(self):
        return "tpu_dist"

    def allreduce(self, tensors, opts):
        (tensor,) = tensors
        return _deliver(tensor, self._reduce(tensor, opts.reduceOp))

    def broadcast(self, tensors, opts):
        (tensor,) = tensors
        return _deliver(tensor, self._gather(tensor)[opts.rootRank])

    def all_gather_single(self, output, tensor, _opts):
        return _deliver(output, self._gather(tensor))

    def all_gather_single_coalesced(self, outputs, tensors, opts):
        (output,), (tensor,) = outputs, tensors
        return self.all_gather_single(output, tensor, opts)

    def reduce_scatter_single(self, output, tensor, opts):
        whole = self._reduce(tensor, opts.reduceOp)
        return _deliver(output, whole.reshape(self.size(), -1)[self.rank()])

    def _gather(self, tensor):
        assert tensor.device.type == "tpu", "tpu_dist serves only tpu tensors"
        own = tensor.detach().cpu().contiguous()
        everyones = [torch.empty_like(own) for _ in range(self.size())]
        self.gloo.allgather([everyones], [own]).wait()
        return torch.stack(everyones)

    def _reduce(self, tensor, operation):
        everyones = self._gather(tensor)
        if operation == dist.ReduceOp.AVG:
            return everyones.mean(0)
        assert operation == dist.ReduceOp.SUM, f"the stand-in lacks {operation}"
        return everyones.sum(0, dtype=tensor.dtype)


def _deliver(tensor, values):
    tensor.detach().copy_(values.reshape(tensor.shape))
    done = torch.futures.Future()
    done.set_result([tensor])
    return _create_work_from_future(done)
