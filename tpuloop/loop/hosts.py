"""Refuse, at the start, ranks that are not running the same job on the same run folder."""

import os
import time
from collections.abc import Callable

from tpuloop.checkpoint.folder import RunFolder
from tpuloop.checkpoint.manifest import jsonable
from tpuloop.config import Config, settings
from tpuloop.errors import ConfigError
from tpuloop.loop import resuming
from tpuloop.loop.changes import differences
from tpuloop.loop.run import Run
from tpuloop.runtime.ranks import Ranks, launched

_SHARED_DISK_LAG_S = 5


def check_processes(config: Config) -> None:
    wanted, started = config.parallel.processes, os.environ.get("LOCAL_WORLD_SIZE")
    if launched() and wanted != 1 and str(wanted) != started:
        raise ConfigError(
            f"parallel.processes is {wanted}, but torchrun started {started} on this host. "
            "Leave it at 1 under torchrun."
        )


def check_configs(config: Config, ranks: Ranks) -> None:
    first, *others = ranks.gather(jsonable(settings(config)))
    for rank, other in enumerate(others, 1):
        for change in differences("", first, other):
            raise ConfigError(
                f"the ranks' configs differ: {change.key} is {change.before} on rank 0, "
                f"but {change.now} on rank {rank}"
            )


def check_equal(ranks: Ranks, what: str, value: object) -> None:
    first, *others = ranks.gather(value)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise ConfigError(f"{what} differs: {first} on rank 0, but {other} on rank {rank}")


def check_all_see(run: Run, folder: RunFolder, origin: resuming.Origin) -> None:
    """A host with a disk of its own would take the missing checkpoints for damaged ones."""
    if run.ranks.size > 1:
        wait_to_see(run, folder, lambda: folder.survey().committed == origin.names)


def wait_to_see(run: Run, folder: RunFolder, sees: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _SHARED_DISK_LAG_S
    while not (seen := run.ranks.rank == 0 or sees()) and time.monotonic() < deadline:
        run.watchdog.beat()
        time.sleep(0.2)
    blind = [rank for rank, each in enumerate(run.ranks.gather(seen)) if not each]
    if blind:
        raise ConfigError(
            f"run_dir: rank {blind[0]} does not see the files that rank 0 sees in {folder.url}. "
            "All hosts must share it: use a bucket or a shared file system."
        )
