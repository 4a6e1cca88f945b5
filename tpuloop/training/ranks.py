"""Start a run's processes, have them meet, and open their devices."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tpuloop import redact
from tpuloop.backends import (
    choice,
    deterministic,
    launch_environment,
    more_dynamo_shapes,
    open_layout,
    this_host,
)
from tpuloop.backends.base import Backend
from tpuloop.checkpoint.manifest import jsonable
from tpuloop.config.schema import Config, plain, settings
from tpuloop.distributed import cluster
from tpuloop.distributed.group import Group, host_group, meet_ranks
from tpuloop.distributed.watchdog import Watchdog
from tpuloop.errors import ConfigError
from tpuloop.process import begin_launch, warn_once
from tpuloop.training.compatibility import differences


def resolve_auto(config: Config) -> Config:
    """Put in what `auto` means on this host, so that hooks and checkpoints see plain values."""
    train, parallel = config.train, config.parallel
    if train.compile == "auto":
        compiles = choice.auto_compile(config.device, this_host(config.device))
        train = train.model_copy(update={"compile": compiles})
    if parallel.processes == "auto":
        count = choice.auto_processes(config.device, this_host(config.device))
        parallel = parallel.model_copy(update={"processes": count})
    return config.model_copy(update={"train": train, "parallel": parallel})


def needs_processes(config: Config) -> bool:
    """Whether the config wants several ranks, and this process is not one of them."""
    return int(config.parallel.processes) > 1 and not cluster.rank_info(os.environ).has_own_chip


def run_on_ranks(config: Config, work: Callable[[], object]) -> None:
    """Call `work` in this process, or else in each of the ranks that the config has it start."""
    if not needs_processes(config):
        work()
        return

    from tpuloop.distributed.supervisor import supervise

    count = int(config.parallel.processes)
    kind = choice.choose(config.device, count, this_host(config.device)).runtime
    variables = launch_environment(kind, count)
    hosts = cluster.supervised_hosts({**os.environ, **variables}, by_pod=kind == "tpu")
    supervise(work, count, config.parallel.timeout_s, variables, hosts)


@contextlib.contextmanager
def torch_settings(config: Config) -> Iterator[None]:
    """Set torch's global settings for a launch, and put them back afterwards."""
    kind = choice.runtime(config.device, this_host(config.device))
    with contextlib.ExitStack() as stack:
        if config.train.deterministic and kind in ("cpu", "cuda"):  # a TPU's kernels always are
            stack.enter_context(deterministic())
        if config.train.compile and kind != "xla":
            stack.enter_context(more_dynamo_shapes())
        yield


def connect(config: Config, watchdog: Watchdog) -> Backend:
    """Refuses ranks that are not running the same job, and a job that the devices cannot run."""
    redact.remember(plain(config))  # another process may have loaded it
    host = this_host(config.device)
    chosen = choice.choose(config.device, int(config.parallel.processes), host)
    group = Group()
    if chosen.role == "replica":
        meet_ranks(cuda=chosen.runtime == "cuda")
        group = _join(config, watchdog)
    layout = open_layout(config.device, config.parallel.shard, group)
    if layout.group.size > group.size:  # a pod's hosts know of each other once the TPU is open
        group = _join(config, watchdog)
    warning = chosen.warning
    if chosen.role == "spmd" and group.size == 1:
        warning = choice.check_lone_host(host)
    begin_launch(group.rank)
    if warning:
        warn_once(warning)
    backend = Backend(layout, group, config.seed, config.train.precision)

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


def _join(config: Config, watchdog: Watchdog) -> Group:
    group = host_group()
    watchdog.watch(group)
    first, *others = group.all_gather(jsonable(settings(config)))
    for rank, other in enumerate(others, 1):
        for change in differences("", first, other):
            raise ConfigError(
                f"the ranks' configs differ: {change.key} is {change.before} on rank 0, "
                f"but {change.now} on rank {rank}"
            )
    return group
