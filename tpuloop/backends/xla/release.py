"""Refuse a torch_xla that tpuloop does not fit, at the start and not at the first save."""

import importlib
import operator

import torch

from tpuloop.errors import ConfigError

SUPPORTED = "2.8.", "2.9."

# All that the two private.py files use. A test holds this list to them.
_NATIVE = """
_check_tensor_need_materialization _get_graph_hash _get_local_shard_replica_and_indices
_get_local_shards _get_seed_info_id _get_tensors_handle _get_tensors_xla_device_data_node
_get_xla_op_sharding _get_xla_sharding_spec _get_xla_tensor_debug_info
_global_tensor_from_cpu_shards _replace_xla_tensor _run_cached_graph _set_buffer_donation
_xla_computation_cache_is_initialized _xla_get_cpu_tensors
_xla_get_enable_alias_with_buffer_donor_config _xla_get_runtime_devices
_xla_get_spmd_config_is_locked _xla_get_tensor_id _xla_mark_sharding _xla_runtime_is_initialized
_xla_set_enable_alias_with_buffer_donor_config _xla_tensors_from_aten _xla_wait_device_ops
_xla_warm_up_cache
"""
PRIVATE_NAMES = [
    *(f"_XLAC.{name}" for name in _NATIVE.split()),
    "core.xla_model._get_device_context",
    "_internal.tpu.discover_master_worker_ip",
    "_internal.pjrt.initialize_multiprocess",
    "_internal.tpu.num_available_chips",
]


def check() -> None:
    try:
        torch_xla = importlib.import_module("torch_xla")
    except ImportError as error:  # most often it was built for another torch
        raise _refusal(
            f"the one here does not load with torch {torch.__version__} ({error})"
        ) from error
    version = torch_xla.__version__
    if not version.startswith(SUPPORTED):
        raise _refusal(f"this is {version}")
    for name in PRIVATE_NAMES:
        try:
            operator.attrgetter(name)(torch_xla)
        except AttributeError:
            raise _refusal(f"this build of {version} lacks {name}") from None


def _refusal(problem: str) -> ConfigError:
    return ConfigError(
        f"tpuloop needs torch_xla 2.8 or 2.9, with the torch of the same number, but {problem}. "
        "Install a pair that fits: pip install torch==2.9.0 torch_xla==2.9.0"
    )
