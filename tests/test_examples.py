"""What ships, run as a user would run it."""

import csv
import fcntl
import gzip
import os
import pty
import re
import runpy
import shutil
import signal
import struct
import sys
import termios
from pathlib import Path

import pytest
from harness import (
    AS_USERS_COMPILE,
    ROOT,
    Child,
    assert_same,
    assert_same_run,
    cli,
    fit,
    isolated,
    rows,
)
from sklearn.metrics import roc_auc_score
from storm import poisoned_pretraining

import tpuloop


def copied(example):
    return shutil.copy(ROOT / "examples" / example, ".")


def test_the_digits_config_reaches_97_percent(device):
    config = ROOT / "configs/digits.yaml"
    out = cli("train", config, f"device={device}", env=AS_USERS_COMPILE).ok().out
    result = rows("runs/digits", "eval/accuracy")[-1]
    assert result["eval/accuracy"] >= 0.97 and result["eval/examples"] == 359
    assert ("XLA is compiling" in out) == (device != "cpu")
    assert "step 100/1000: loss " in out and "\r" not in out


@pytest.mark.core
def test_the_digits_example_reaches_97_percent():
    script(copied("digits.py"), "device=cpu").wait().ok()
    assert rows("runs/digits-engine", "eval/accuracy")[-1]["eval/accuracy"] >= 0.97


def test_on_a_terminal_the_bar_starts_at_the_resumed_step():
    fit("train.steps=7")

    def in_terminal():
        reader, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 120, 0, 0))
        os.dup2(terminal, 1)
        fit()
        return os.read(reader, 2**16).decode()

    shown = isolated(in_terminal)
    counts = re.findall(r"\| (\d+)/12", shown)
    assert (counts[0], counts[-1]) == ("7", "12") and "step 8/12" not in shown


def script(name, *arguments, env=None):
    """Run a script as __main__, without a fresh interpreter's slow start."""

    def run():
        sys.argv = [name, *arguments]
        sys.path.insert(0, ".")
        runpy.run_path(name, run_name="__main__")

    return Child(run, env)


def killed_after(name, *arguments, checkpoint):
    child = script(name, *arguments)
    child.wait_for(lambda: any(Path().glob(f"{checkpoint}/checkpoints/*/manifest.json")))
    child.kill()
    assert child.wait().code == -signal.SIGKILL


@pytest.mark.parametrize(
    ("example", "metric", "least", "most"),
    [
        ("ema.py", "eval/ema_accuracy", 0.88, 1),
        ("gan.py", "eval/distance_from_ring", 0, 0.15),
        ("distill.py", "eval/agreement", 0.9, 1),
    ],
)
def test_an_example_learns_and_resumes_exactly(example, metric, least, most):
    settings = "device=cpu", "checkpoint.every_steps=20"
    script(copied(example), *settings, "run_dir=straight").wait().ok()
    killed_after(example, *settings, "run_dir=run", checkpoint="run")
    assert "Resumed at step" in script(example, *settings, "run_dir=run").wait().ok().out
    assert_same_run("straight", "run")
    assert least <= rows(having=metric)[-1][metric] <= most


@pytest.mark.xla
@pytest.mark.parametrize("example", ["ema.py", "gan.py", "distill.py"])
def test_an_example_runs_sharded_and_replayed_on_xla(example):
    settings = "device=xla", "train.steps=6", "train.compile=true", "parallel.shard=true"
    result = script(copied(example), *settings, env={"CPU_NUM_DEVICES": 2}).wait().ok()
    assert "Finished at step 6" in result.out and "warning" not in result.err


def test_a_loop_of_ones_own_resumes_exactly():
    script(copied("own_loop.py"), "straight").wait().ok()
    killed_after("own_loop.py", "run", checkpoint="run")
    assert "Starting at step 0" not in script("own_loop.py", "run").wait().ok().out
    assert_same(tpuloop.load("run"), tpuloop.load("straight"))


@pytest.mark.xla
def test_k_folds_train_one_on_each_chip_and_write_their_predictions():
    settings = "params.folds=2", "train.steps=40"
    env = {"CPU_NUM_DEVICES": 2}
    script(copied("kfold.py"), "device=xla", *settings, env=env).wait().ok()
    predictions = [Path(f"runs/kfold/fold-{fold}/predictions.csv").read_text() for fold in (0, 1)]
    table = [row for text in predictions for row in csv.DictReader(text.splitlines())]
    assert sorted(int(row["id"]) for row in table) == list(range(569))
    columns = ([float(row[name]) for row in table] for name in ("label", "score"))
    assert roc_auc_score(*columns) > 0.97
    assert "device: xla:1" in Path("runs/kfold/fold-1/config.yaml").read_text()

    one = "device=cpu", "params.fold=0"
    script("kfold.py", *one, "run_dir=straight").wait().ok()
    killed_after("kfold.py", *one, "run_dir=run", checkpoint="run")
    script("kfold.py", *one, "run_dir=run").wait().ok()
    assert Path("run/predictions.csv").read_text() == Path("straight/predictions.csv").read_text()


def test_the_resnet_config_trains_on_image_files():
    pytest.importorskip("torchvision")
    from PIL import Image

    for split in ("train", "val"):
        for colour in ("red", "blue"):
            Path("data", split, colour).mkdir(parents=True)
            for size in range(40, 45):
                Image.new("RGB", (size, 50), colour).save(f"data/{split}/{colour}/{size}.jpg")
    small = [
        f"data.{key}.size=32"
        for key in ("train.transform.transforms.0", "eval.transform.transforms.1")
    ]
    settings = "model.num_classes=2", "data.batch_size=4", "data.workers=1", "train.precision=fp32"
    command = (
        "train",
        ROOT / "configs/resnet.yaml",
        "device=cpu",
        "train.epochs=2",
        *small,
        *settings,
    )
    cli(*command, "run_dir=run").ok()
    assert [(row["step"], row["eval/examples"]) for row in rows(having="eval/loss")] == [
        (3, 10),
        (5, 10),
    ]
    assert tpuloop.load("run")["model"]["fc.weight"].shape == (2, 512)


def test_the_fashion_mnist_config_reads_its_file_format():
    for split in ("train", "t10k"):
        Path(f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16 + 3 * 784)))
        Path(f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + b"\1\2\3"))
    roots = "data.train.root=.", "data.eval.root=.", "device=cpu", "eval.batch_size=2"
    cli("train", ROOT / "configs/fashion_mnist.yaml", "run_dir=run", *roots).ok()
    assert rows()[-1]["eval/examples"] == 3


SMALL_GPT = "params.gpt={length: 32, width: 16, layers: 1, heads: 2}", "eval.batch_size=512"


def test_pretrain_learns_both_corpora_and_logs_samples(device):
    copied("pretrain.yaml")
    short = "train.steps=30", "scheduler.warmup_steps=2", "scheduler.decay_steps=5"
    result = script(copied("pretrain.py"), *SMALL_GPT, *short, f"device={device}").wait().ok()
    assert "warning" not in result.err and "Mix: prose 33.3%" in result.out
    last = rows("runs/pretrain")[-1]
    assert last["eval/prose/bits_per_byte"] < 5.5 and last["eval/code/bits_per_byte"] < 5.5
    assert last["eval/code/sample"].startswith("def ")


def test_pretrain_with_muon_and_poisoned_batches_ends_alike_after_kills():
    more = "params.poison_every=200", "params.matrices._target_=torch.optim.Muon", "train.steps=90"
    assert poisoned_pretraining(*SMALL_GPT, *more, steps_a_kill=60) >= 2
    steps = rows(having="train/skipped")
    assert 0 < sum(row["train/loss"] is None for row in steps) <= steps[-1]["train/skipped"]
