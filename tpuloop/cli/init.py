"""`tpuloop init`: copy the starter job into a folder."""

import shlex
from pathlib import Path

from tpuloop.errors import ConfigError

_STARTER = Path(__file__).with_name("starter")
_FILES = ("config.yaml", "my_job.py")


def run(folder: Path) -> int:
    folder = folder.expanduser()
    if taken := [name for name in _FILES if (folder / name).exists()]:
        raise ConfigError(f"{folder} already has {' and '.join(taken)}. Nothing was written.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder / name).write_bytes((_STARTER / name).read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot write in {folder}: {error.strerror}") from None
    print(f"Wrote {' and '.join(_FILES)}. To train:")
    print(f"  cd {shlex.quote(str(folder))} && python -m tpuloop.train config.yaml")
    return 0
