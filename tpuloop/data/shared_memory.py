"""Workers hand their batches over in /dev/shm, of which a container gets 64 MB by default."""

import contextlib
import re
import shutil
from collections.abc import Iterator

import torch

from tpuloop.data.source import DataError, failure
from tpuloop.errors import Error
from tpuloop.trees import Packed

_FOLDER = "/dev/shm"
_SIGNS = re.compile(r"out of shared memory|file </torch_.*No space left")


def share(batch: Packed) -> Packed:
    """For a worker. DataLoader would do this on a thread that drops the batch if it fails."""
    try:
        for tensor in batch.tensors:
            if tensor.is_cpu and tensor.layout is torch.strided:
                tensor.share_memory_()
    except RuntimeError:
        raise failure("a worker could not hand its batch over") from None
    return batch


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """torch has several errors for a full /dev/shm, and none says what to do."""
    try:
        yield
    except (RuntimeError, DataError) as error:
        if not _SIGNS.search(f"{error}\n{error.__cause__}"):
            raise
        size = shutil.disk_usage(_FOLDER).total / 2**20
        raise Error(
            f"the data workers seem to have filled {_FOLDER}, which holds {size:,.0f} MB. Each "
            "keeps a few batches there. Lower data.workers (0 needs none), or enlarge it: with "
            "--shm-size in Docker, or an emptyDir with `medium: Memory` in Kubernetes. The error "
            f"was: {str(error.__cause__ or error).strip().splitlines()[-1]}"
        ) from None
