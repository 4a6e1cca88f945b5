"""What launchers and schedulers tell a process through its environment."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from tpuloop.errors import ConfigError

Environment = Mapping[str, str]

SUPERVISOR = "TPULOOP_SUPERVISOR"  # the variable with its process id
_DEFAULT_PORT = 29500  # as torchrun's


class RankInfo(NamedTuple):
    """Where a process stands among those that were started with it."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    has_own_chip: bool = False  # if not, it may stand for its whole host


class Hosts(NamedTuple):
    """The machines of a job, and where they meet."""

    size: int
    rank: int
    address: str
    port: int
    serves: bool  # whether this process is to run the store at that address


def rank_info(env: Environment) -> RankInfo:
    """torchrun sets all four numbers. Schedulers and their scripts set only some."""
    size = _number(env, "WORLD_SIZE", default=1) if "RANK" in env else 1
    ranks = ["LOCAL_RANK", "PJRT_LOCAL_PROCESS_RANK"]
    sizes = ["LOCAL_WORLD_SIZE", "PJRT_LOCAL_PROCESS_COUNT"]
    if size > 1:  # without RANK, a scheduler's tasks are separate runs
        ranks += ["SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"]
        sizes += ["SLURM_STEP_TASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"]
    local_rank = _number(env, *ranks, default=0)
    local_size = _number(env, *sizes, default=local_rank + 1)
    rank = _number(env, "RANK", default=0) if size > 1 else 0
    if size > 1 and not 0 <= rank < size:
        raise ConfigError(f"with WORLD_SIZE={size}, RANK goes from 0 to {size - 1}, not to {rank}")
    has_own_chip = size > 1 and ("LOCAL_RANK" in env or local_size > 1)
    return RankInfo(rank, size, local_rank, local_size, has_own_chip)


def is_supervised() -> bool:
    """Whether this process is one of the ranks that `parallel.processes` has started."""
    return os.environ.get(SUPERVISOR) == str(os.getppid())


def scheduled_hosts(env: Environment) -> Hosts | None:
    """The hosts of a job that has one process on each, numbered by RANK."""
    own = rank_info(env)
    # Kubeflow's WORLD_SIZE also counts the processes that it expects each host to start.
    size = _number(env, "PET_NNODES", default=own.size) if not own.has_own_chip else own.size
    if own.size == 1 or size == 1:
        return None
    if not env.get("MASTER_ADDR"):
        raise ConfigError(
            f"RANK and WORLD_SIZE say that this is one of {size} hosts, but MASTER_ADDR is not "
            "set. Set it to the address of the host whose RANK is 0."
        )
    serves = own.rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return Hosts(size, own.rank, env["MASTER_ADDR"], port(env), serves)


def pod_hosts(env: Environment) -> Hosts | None:
    """The hosts of a TPU pod, or of several slices, as GKE describes them."""
    names = pod_names(env)
    in_slice = max(len(names), 1)
    size = in_slice * slices(env)
    if size == 1:
        return None
    first = env.get("MEGASCALE_COORDINATOR_ADDRESS") if slices(env) > 1 else names[0]
    worker = _number(env, "TPU_WORKER_ID", "JOB_COMPLETION_INDEX", "NODE_RANK", default=-1)
    if not first or (worker < 0 and in_slice > 1):
        return None
    rank = in_slice * _number(env, "MEGASCALE_SLICE_ID", default=0) + max(worker, 0)
    return Hosts(size, rank, re.sub(r":\d+$", "", first), port(env), serves=rank == 0)


def supervised_hosts(env: Environment, by_pod: bool) -> Hosts | None:
    """The hosts on which `parallel.processes` starts ranks, if there are several.

    `by_pod` is for TorchTPU, which has ranks on every host of a pod, in the order of NODE_RANK.
    """
    if by_pod and (hosts := pod_hosts(env)):
        return hosts._replace(rank=_number(env, "NODE_RANK", default=hosts.rank))
    hosts = scheduled_hosts(env)
    if by_pod and hosts is None and len(pod_names(env)) > 1:
        raise ConfigError(
            "TPU_WORKER_HOSTNAMES names several hosts, but nothing says which of them this is. "
            "Set TPU_WORKER_ID to its place in that list, from 0."
        )
    return hosts


def slices(env: Environment) -> int:
    return _number(env, "MEGASCALE_NUM_SLICES", default=1)


def port(env: Environment) -> int:
    return _number(env, "MASTER_PORT", default=_DEFAULT_PORT)


def pod_names(env: Environment) -> list[str]:
    return [name for name in env.get("TPU_WORKER_HOSTNAMES", "").split(",") if name]


def _number(env: Environment, *names: str, default: int) -> int:
    """The first of these variables that is set. Slurm writes 4 tasks on 2 nodes as `4(x2)`."""
    for name in names:
        if text := env.get(name, "").strip():
            if match := re.fullmatch(r"(-?\d+)([(,:].*)?", text):
                return int(match[1])
            raise ConfigError(f"the environment variable {name} should be a number, not {text!r}")
    return default
