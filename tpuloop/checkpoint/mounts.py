"""Folders that look like a disk, and are not."""

import os
from pathlib import Path

_TRAPS = {
    "gcsfuse": "which uploads a whole file at each flush and each row of metrics. Name the bucket "
    "itself, as gs://bucket/run",
    "drive": "which uploads in the background, so the newest checkpoints may go with the machine. "
    "Pruned ones count against its quota until its trash is emptied. A bucket has neither fault",
}


def trap_of(folder: Path, table: Path = Path("/proc/mounts")) -> str | None:
    """What a user should know about the file system that holds `folder`."""
    lines = table.read_text(errors="replace").splitlines() if table.exists() else []
    mounts = {place.replace("\\040", " "): kind for _, place, kind, *_ in map(str.split, lines)}
    real = Path(os.path.realpath(folder))
    kind = next((mounts[str(each)] for each in (real, *real.parents) if str(each) in mounts), "")
    name = kind.removeprefix("fuse.")
    return f"run_dir is on a {name} mount, {_TRAPS[name]}." if name in _TRAPS else None
