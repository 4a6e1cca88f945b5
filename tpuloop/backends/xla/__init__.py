"""XLA, through torch_xla. A release that tpuloop does not fit is refused here, at the start."""

import torch

from tpuloop.errors import ConfigError

try:
    import torch_xla

    _found = torch_xla.__version__
except ImportError as error:  # most often it was built for another torch
    _found = f"one that does not load with torch {torch.__version__} ({error})"
if not _found.startswith(("2.8.", "2.9.")):
    raise ConfigError(
        "tpuloop needs torch_xla 2.8 or 2.9, with the torch of the same number, but this is "
        f"{_found}. Install a pair that fits: pip install torch==2.9.0 torch_xla==2.9.0"
    )
