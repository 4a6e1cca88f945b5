"""XLA, through torch_xla. A release that lacks what tpuloop needs is refused here, at the start."""

import torch
from torch.torch_version import TorchVersion

from tpuloop.errors import ConfigError


def _problem() -> str | None:
    try:
        import torch_xla

        if TorchVersion(torch_xla.__version__) < "2.8.0.dev0":
            return f"torch_xla {torch_xla.__version__} is older than 2.8"
        from tpuloop.backends.xla import private
    except ImportError as error:  # most often it was built for another torch
        return f"torch_xla does not load with torch {torch.__version__} ({error})"
    missing = private.lacking(private.FOR_TRAINING)
    return missing and f"torch_xla {torch_xla.__version__} lacks {missing}"


if _found := _problem():
    raise ConfigError(
        f"{_found}. Install a pair that fits: pip install torch==2.9.0 torch_xla==2.9.0"
    )
