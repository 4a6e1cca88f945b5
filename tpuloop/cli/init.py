"""Write a starter config.yaml and its Python file, which train as they are."""

import argparse
import shlex
from pathlib import Path

from tpuloop.errors import ConfigError

_STARTER = Path(__file__).with_name("starter")
_FILES = ("config.yaml", "my_job.py")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="it is made if it is not there")


def run(options: argparse.Namespace) -> int:
    folder = options.folder.expanduser()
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
