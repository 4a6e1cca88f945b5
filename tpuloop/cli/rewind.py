"""`tpuloop rewind`: make an earlier checkpoint the latest."""

import contextlib

from tpuloop.checkpoint.history import rows_of
from tpuloop.checkpoint.lease import Lease
from tpuloop.checkpoint.manifest import METRICS, Damaged
from tpuloop.checkpoint.run_folder import RunFolder
from tpuloop.errors import CheckpointError, ConfigError
from tpuloop.process import warn


def run(location: str, step: int) -> int:
    folder = RunFolder(location)
    with contextlib.closing(Lease(folder)) as lease:
        lease.lock()
        names = folder.survey().committed
        target = next((name for name in names if name.step == step), None)
        if target is None:
            steps = sorted({name.step for name in names})
            raise ConfigError(f"{folder.url} has no checkpoint at step {step}. It has: {steps}")
        for name in names:
            if name > target and folder.storage.is_link(name.folder):
                raise ConfigError(
                    f"{folder.url_of(name)} is a link, and setting it aside would change the "
                    "folder that it points to. Remove the link first."
                )
        try:
            checkpoint = folder.open(target)
            checkpoint.verify()
        except Damaged as error:
            raise CheckpointError(f"{target} is damaged, so nothing was changed: {error}") from None

        lease.acquire()  # this also stops a live writer in a bucket
        later = [name for name in folder.survey().committed if name > target]
        lease.set_aside(dict.fromkeys(later, f"rewound to step {target.step}"))
        folder.storage.replace(METRICS, rows_of(checkpoint))
    best = checkpoint.manifest.progress.best
    if best and all(name.step != best.step for name in names):
        warn(f"the best step up to there was {best.step}, but that checkpoint is no longer there")
    print(f"The next launch goes on from step {target.step}. Checkpoints set aside: {len(later)}.")
    return 0
