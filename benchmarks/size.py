"""How much there is to read: `make size`. Lines include blank ones, and `--files` lists names."""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils.data import Dataset

import tpuloop

ROOT = Path(__file__).parents[1]
PACKAGE = Path(tpuloop.__file__).parent


class Points(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.randn(4), index % 2


def lines(paths):
    return sum(len(Path(path).read_text(encoding="utf-8").splitlines()) for path in paths)


def core():
    """The files in the first row of the table in docs/architecture.md."""
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    row = next(line for line in page.splitlines() if line.startswith("**The core**"))
    return [PACKAGE / name for name in re.findall("`(.*?)`", row)]


def words():
    """In the README and the pages under docs/, as `wc -w` counts them."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    return sum(len(page.read_text(encoding="utf-8").split()) for page in pages)


def plain_job():
    """The files that a CPU job imports, and those whose code runs in a step that logs nothing."""
    called = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE)):
            called.add(frame.f_code.co_filename)

    class Watch(Points):
        def __getitem__(self, index):  # from the fetch of the fifth step to that of the sixth
            sys.setprofile(note if engine.state.step == 4 else None)
            return super().__getitem__(index)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = {
            "run_dir": folder,
            "device": "cpu",
            "model": {"_target_": torch.nn.Linear, "_args_": [4, 2]},
            "data": {"train": {"_target_": Watch}, "eval": {"_target_": Points}, "batch_size": 8},
            "optimizer": {"_target_": torch.optim.AdamW},
            "scheduler": {"_target_": tpuloop.WarmupDecay},
            "train": {"steps": 8},
        }
        engine = tpuloop.Engine(config)
        engine.fit()
    loaded = [each for name, each in sys.modules.items() if name.split(".")[0] == "tpuloop"]
    return [module.__file__ for module in loaded], sorted(called)


if __name__ == "__main__":
    files, (loaded, called) = list(PACKAGE.rglob("*.py")), plain_job()
    print(f"the package: {lines(files):,} lines in {len(files)} files")
    print(f"the core: {lines(core()):,} lines in {len(core())} files")
    print(f"a plain CPU job imports: {lines(loaded):,} lines in {len(loaded)} files")
    print(f"a plain step runs through: {len(called)} files")
    print(f"the manual: {words():,} words")
    for verb, paths in {"imports": loaded, "runs": called}.items() if "--files" in sys.argv else ():
        print(*(f"  {verb} {Path(path).relative_to(PACKAGE)}" for path in paths), sep="\n")
