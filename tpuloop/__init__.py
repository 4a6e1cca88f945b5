"""A PyTorch training loop for TPUs that resumes bit for bit after any kill.

Only the names in `__all__` are public.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_HOMES = {
    "Batches": "standalone",
    "Chats": "hf.chats",
    "CheckpointError": "errors",
    "Checkpoints": "standalone",
    "ConfigError": "errors",
    "Engine": "engine",
    "Error": "errors",
    "Mix": "data.mix",
    "Pack": "data.pack",
    "PadCollate": "data.padding",
    "State": "state",
    "WarmupDecay": "schedule",
    "generate": "hf.generation",
    "instantiate": "config.targets",
    "load": "checkpoint.load",
    "main": "script",
    "recompute": "backends.recompute",
}

if TYPE_CHECKING:  # `x as x` tells a type checker that x is exported
    from tpuloop.backends.recompute import recompute as recompute
    from tpuloop.checkpoint.load import load as load
    from tpuloop.config.targets import instantiate as instantiate
    from tpuloop.data.mix import Mix as Mix
    from tpuloop.data.pack import Pack as Pack
    from tpuloop.data.padding import PadCollate as PadCollate
    from tpuloop.engine import Engine as Engine
    from tpuloop.errors import CheckpointError as CheckpointError
    from tpuloop.errors import ConfigError as ConfigError
    from tpuloop.errors import Error as Error
    from tpuloop.hf.chats import Chats as Chats
    from tpuloop.hf.generation import generate as generate
    from tpuloop.schedule import WarmupDecay as WarmupDecay
    from tpuloop.script import main as main
    from tpuloop.standalone import Batches as Batches
    from tpuloop.standalone import Checkpoints as Checkpoints
    from tpuloop.state import State as State
else:
    __all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `tpuloop --help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'tpuloop' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tpuloop.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
