"""Start a run's processes, have them meet, and open their devices."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from tpuloop import redact
from tpuloop.backends import (
    choice,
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

T = TypeVar("T")


def resolve_auto(config: Config) -> Config:
    """Put in what `auto` means on this host, so that hooks and checkpoints see plain values."""
    train, parallel = config.train, config.parallel
    if train.compile == "auto":
        compiles = choice.auto_compile(config.device, this_host(config.device))
        train = train.model_copy(update={"compile": compiles})
    if (
        train.deterministic == "auto"
        and choice.runtime(config.device, this_host(config.device)) != "cuda"
    ):
        train = train.model_copy(update={"deterministic": False})
    if parallel.processes == "auto":
        count = choice.auto_processes(config.device, this_host(config.device))
        parallel = parallel.model_copy(update={"processes": count})
    return config.model_copy(update={"train": train, "parallel": parallel})


def needs_processes(config: Config) -> bool:
    """Whether the config wants several ranks, and this process is not one of them."""
    return int(config.parallel.processes) > 1 and not cluster.rank_info(os.environ).has_own_chip


def run_on_ranks(config: Config, work: Callable[[], T]) -> T:
    """Call `work` in this process, or else in each of the ranks that the config has it start."""
    if not needs_processes(config):
        return work()

    from tpuloop.distributed.supervisor import supervise

    count = int(config.parallel.processes)
    kind = choice.choose(config.device, count, this_host(config.device)).runtime
    variables = launch_environment(kind, count)
    hosts = cluster.supervised_hosts({**os.environ, **variables}, by_pod=kind == "tpu")
    return supervise(work, count, config.parallel.timeout_s, variables, hosts)


@contextlib.contextmanager
def torch_settings(config: Config) -> Iterator[None]:
    """Set torch's global settings for a launch, and put them back afterwards."""
    kind = choice.runtime(config.device, this_host(config.device))
    with contextlib.ExitStack() as stack:
        if config.train.deterministic and kind in ("cpu", "cuda"):  # a TPU's kernels always are
            from tpuloop.backends import determinism

            is_strict = config.train.deterministic is True
            stack.enter_context(
                determinism.strictly() if is_strict else determinism.where_possible()
            )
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

    check_batch_size(config, layout.chips)
    if config.train.precision not in layout.precisions:
        raise ConfigError(
            f"train.precision: {config.train.precision} needs CUDA without parallel.shard, "
            f"and this is {backend.description}. Use bf16."
        )
    return backend


@contextlib.contextmanager
def compile_cache(config: Config, job: str, backend: Backend) -> Iterator[Callable[[], None]]:
    """Gives a function that copies out what has been compiled since its last call."""
    device, location = backend.device, config.train.compile_cache
    if not location or (
        location == "auto" and not device.caches_by_default(bool(config.train.compile))
    ):
        yield lambda: None
        return
    from tpuloop.backends.compile_cache import CompileCache

    model = config.model and settings(config.model)
    shapes = config.data.batch_size, config.train.accumulate, config.train.precision
    cache = CompileCache(
        location, repr([job, model, shapes, backend.description, torch.__version__])
    )
    if why := device.keep_compiled_in(cache.folder, backend.group.size):
        warn_once(f"train.compile_cache has no effect: {why}")
        yield lambda: None
        return
    with contextlib.closing(cache):
        cache.fetch()
        yield cache.keep


def check_batch_size(config: Config, chips: int) -> None:
    size, accumulate = config.data.batch_size, config.train.accumulate
    unit = accumulate * chips
    if size % unit:
        nearest = [str(count * unit) for count in (size // unit, size // unit + 1) if count]
        raise ConfigError(
            f"data.batch_size {size} does not divide into {accumulate} micro-batches "
            f"(train.accumulate) on each of {chips} devices. Use {' or '.join(nearest)}."
        )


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
