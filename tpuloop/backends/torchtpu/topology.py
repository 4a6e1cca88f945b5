"""The shape of a pod's slice, in TorchTPU's notation, from what its hosts are told."""

import math
import re
from collections.abc import Mapping

from tpuloop.errors import ConfigError


def pod_topology(environment: Mapping[str, str], ranks: int) -> str:
    """The first shape that has a device for each rank. TorchTPU's own guess is one host's."""

    def bounds(name: str) -> list[int]:
        sizes = [int(size) for size in re.findall(r"\d+", environment.get(name, ""))]
        return sizes + [1] * (3 - len(sizes))

    hosts, on_each = bounds("TPU_HOST_BOUNDS"), bounds("TPU_CHIPS_PER_HOST_BOUNDS")
    shapes = [
        bounds("TORCH_TPU_TOPOLOGY"),
        bounds("TPU_TOPOLOGY"),  # on Kubernetes
        [count * chips for count, chips in zip(hosts, on_each, strict=False)],
    ]
    if environment.get("TPU_ACCELERATOR_TYPE", "").startswith("tpu7"):  # two devices on a chip
        shapes += [[*shape, 2] for shape in shapes]
    for shape in shapes:
        if math.prod(shape) == ranks:
            return ",".join(map(str, shape))
    raise ConfigError(
        f"TorchTPU needs the shape of this pod, and no variable here gives one of {ranks} chips. "
        "Start one process for each chip of the pod, and set TORCH_TPU_TOPOLOGY to its shape, "
        "such as 4,4,1 for a v5e-16."
    )
