"""What tpuloop takes from TorchTPU. A release is used if it has that, whatever its number."""

import functools
import importlib.metadata
import pkgutil
import warnings
from typing import Any

import torch

from tpuloop.errors import ConfigError
from tpuloop.process import warn_once

# TorchTPU calls its interface experimental or deprecated. Its users cannot act on our use of it.
warnings.filterwarnings("ignore", "<TorchTpu/ApiStage/", module=r"tpuloop\.")

tpu: Any = torch.get_device_module("tpu")  # torch.tpu


def find(name: str) -> Any:
    """A dotted name in `torch.tpu`, or None."""
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), tpu)


def hardware(name: str) -> Any:
    """A function that looks at the host's chips without opening them, or None."""
    try:
        return pkgutil.resolve_name(f"torch_tpu._internal.utils.hardware:{name}")
    except (ImportError, AttributeError):
        return None


def needed(name: str) -> Any:
    if (found := find(name)) is None:
        raise ConfigError(f'{_lacks(name)}, which tpuloop needs: pip install "torch-tpu==0.2.*"')
    return found


def optional(name: str, loss: str) -> Any:
    """None if it is not there, with one line about the `loss`."""
    if (found := find(name)) is None:
        warn_once(f"{_lacks(name)}, so {loss}")
    return found


def _lacks(name: str) -> str:
    return f"TorchTPU {importlib.metadata.version('torch-tpu')} lacks torch.tpu.{name}"
