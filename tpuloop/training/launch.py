"""Start a run's processes, have them meet, and open their devices."""

import os
from collections.abc import Callable
from pathlib import Path

from tpuloop.backends import Backend, check_can_launch, open_layout, resolve
from tpuloop.checkpoint.manifest import jsonable
from tpuloop.config.schema import Config, settings
from tpuloop.distributed.group import Group, join, launched
from tpuloop.distributed.supervisor import supervise
from tpuloop.distributed.watchdog import Watchdog
from tpuloop.errors import ConfigError
from tpuloop.training.compatibility import differences


def needs_processes(config: Config) -> bool:
    """Whether the config wants several ranks, and this process is not one of them."""
    return config.parallel.processes > 1 and not launched()


def run_in_processes(config: Config, work: Callable[[], object]) -> None:
    check_can_launch(config.device)
    supervise(work, config.parallel.processes, config.parallel.timeout_s)


def connect(config: Config, watchdog: Watchdog) -> Backend:
    """Refuses ranks that are not running the same job, and a job that the devices cannot run."""
    group = _meet(config, watchdog)
    layout = open_layout(config.device, config.parallel.shard, group)
    if layout.group.size > group.size:  # a pod's hosts know of each other once the TPU is open
        group = _meet(config, watchdog)
    backend = Backend(layout, group, config.seed)

    size, accumulate = config.data.batch_size, config.train.accumulate
    unit = accumulate * layout.chips
    if size % unit:
        nearest = [str(count * unit) for count in (size // unit, size // unit + 1) if count]
        raise ConfigError(
            f"data.batch_size {size} does not divide into {accumulate} micro-batches "
            f"(train.accumulate) on each of {layout.chips} devices. Use {' or '.join(nearest)}."
        )
    if config.train.precision not in layout.precisions:
        raise ConfigError(
            f"train.precision: {config.train.precision} needs CUDA without parallel.shard, "
            f"and this is {backend.description}. Use bf16."
        )
    if config.train.compile_cache:
        folder = Path(config.train.compile_cache).expanduser().absolute()
        backend.device.keep_compiled_in(folder, backend.group.rank)
    return backend


def _meet(config: Config, watchdog: Watchdog) -> Group:
    group = join(config.parallel.timeout_s, cuda=resolve(config.device)[0] == "cuda")
    watchdog.watch(group)
    wanted, started = config.parallel.processes, os.environ.get("LOCAL_WORLD_SIZE")
    if launched() and str(wanted) not in ("1", started):
        raise ConfigError(
            f"parallel.processes is {wanted}, but torchrun started {started} on this host. "
            "Leave it at 1 under torchrun."
        )
    first, *others = group.all_gather(jsonable(settings(config)))
    for rank, other in enumerate(others, 1):
        for change in differences("", first, other):
            raise ConfigError(
                f"the ranks' configs differ: {change.key} is {change.before} on rank 0, "
                f"but {change.now} on rank {rank}"
            )
    return group
