"""The package as a user installs it, and the docs against the code."""

import re
import shutil
import site
import sys
from pathlib import Path

import pytest
from harness import ROOT, execute, python, rows

import tpuloop
from tpuloop.cli import main
from tpuloop.config.schema import keys

SETTINGS = """
run_dir seed device engine init_from init_skip init_prefix resume_from model optimizer scheduler
data.train data.eval data.batch_size data.workers data.shuffle data.collate data.eval_collate
train.steps train.epochs train.max_minutes train.accumulate train.clip_norm train.precision
train.compile train.compile_cache train.deterministic train.recompute train.skip resume_reset
eval.every_steps eval.every_epochs eval.batch_size eval.best eval.mode eval.patience
checkpoint.every_steps checkpoint.every_epochs checkpoint.every_minutes checkpoint.keep_last
checkpoint.keep_every_steps checkpoint.frozen
log.every_steps log.to log.profile parallel.processes parallel.shard parallel.timeout_s params
"""


def test_the_settings_are_these_and_the_reference_has_each_with_its_default():
    """A released setting can never be taken back, so add them sparingly."""
    assert sorted(keys()) == sorted(SETTINGS.split())
    table = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", (ROOT / "docs/config.md").read_text(), re.M)
    assert sorted(key for key, _ in table) == sorted(keys())

    required = "run_dir=r", "data.batch_size=1", "train.steps=1"
    defaults = tpuloop.Engine({}, *required).config
    for key, default in table:
        if default.startswith("`"):
            assert tpuloop.Engine({}, *required, f"{key}={default.strip('`')}").config == defaults


def test_every_public_name_and_hook_is_in_the_manual():
    manual = (ROOT / "docs/engine.md").read_text()
    hooks = [name for name in vars(tpuloop.Engine) if not name.startswith("_")]
    for name in [*tpuloop.__all__, *hooks]:
        assert re.search(rf"`(\w+\.)?{name}\b", manual), name
    assert all(getattr(tpuloop, name) for name in tpuloop.__all__)


def test_links_between_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            titles = re.findall("^#+ (.*)", target.read_text().lower(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, f"{page.name}: {path}#{anchor}"


@pytest.mark.parametrize("arguments", ["--help", "--version", "train --help", "verify --help"])
def test_help_answers_without_importing_torch(arguments):
    script = "import sys; sys.modules['torch'] = None; import tpuloop.__main__"
    assert "tpuloop" in python("-c", script, *arguments.split()).ok().out


def test_init_never_overwrites(capsys):
    Path("my_job.py").write_text("mine")
    assert main(["init", "."]) == 2 and "Nothing was written" in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["my_job.py"]


def test_an_install_outside_the_checkout_writes_a_starter_that_trains():
    def run(*command, cwd=None):
        return execute(*command, env={"PYTHONPATH": ""}, cwd=cwd).wait().ok().out

    shutil.copytree(
        ROOT / "tpuloop", "source/tpuloop", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    pip = sys.executable, "-m", "pip"
    run(*pip, "wheel", "--no-deps", "./source")
    (package,) = Path().glob("tpuloop-*.whl")

    # A fresh environment that borrows this one's dependencies, and not its tpuloop.
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(*pip, "--python", "env/bin/python", "install", "--no-deps", package)
    shutil.rmtree("source")
    (packages,) = Path("env/lib").glob("*/site-packages")
    blocked = "torch_xla", "sklearn", "transformers", "matplotlib", "tensorboard", "torchvision"
    block = f"import sys; sys.modules.update(dict.fromkeys({blocked}))"
    (packages / "borrowed.pth").write_text(f"{site.getsitepackages()[0]}\n{block}\n")

    command = Path("env/bin/tpuloop").absolute()
    assert run(command, "--version").split() == ["tpuloop", tpuloop.__version__]
    assert (packages / "tpuloop/py.typed").exists()
    run(command, "init", "my project")
    run(command, "train", "config.yaml", "device=cpu", cwd="my project")
    assert rows("my project/runs/first")[-1]["eval/accuracy"] > 0.95
