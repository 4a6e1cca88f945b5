"""A PyTorch training loop for TPUs that resumes bit for bit after any kill.

Only the names in `__all__` are public.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpuloop.backends.recompute import recompute
    from tpuloop.checkpoint.load import load
    from tpuloop.config.targets import instantiate
    from tpuloop.data.padding import PadCollate
    from tpuloop.engine import Engine
    from tpuloop.errors import CheckpointError, ConfigError
    from tpuloop.schedule import WarmupDecay
    from tpuloop.standalone import Batches, Checkpoints
    from tpuloop.state import State

__version__ = "0.2.0"

__all__ = [
    "Batches",
    "CheckpointError",
    "Checkpoints",
    "ConfigError",
    "Engine",
    "PadCollate",
    "State",
    "WarmupDecay",
    "instantiate",
    "load",
    "recompute",
]

_HOMES = {
    "Batches": "standalone",
    "CheckpointError": "errors",
    "Checkpoints": "standalone",
    "ConfigError": "errors",
    "Engine": "engine",
    "PadCollate": "data.padding",
    "State": "state",
    "WarmupDecay": "schedule",
    "instantiate": "config.targets",
    "load": "checkpoint.load",
    "recompute": "backends.recompute",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `tpuloop --help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'tpuloop' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tpuloop.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
