"""Damaged checkpoints are found, named and set aside. They are never trusted, or deleted."""

import json
import random
import shutil
from pathlib import Path

import jobs
import pytest
import xxhash
from harness import (
    assert_same_run,
    checkpoints,
    config,
    files,
    fit,
    job,
    on_ranks,
    rows,
    saved_steps,
)

import tpuloop
from tpuloop.checkpoint.load import find
from tpuloop.cli import main

pytestmark = pytest.mark.core


class WithTokenizer(jobs.Job):
    def save_extras(self, folder):
        (folder / "tokenizer").mkdir()
        (folder / "tokenizer/vocab.txt").write_text("a\nb\n")


EXTRAS = {"engine": "test_damage.WithTokenizer", "checkpoint__every_steps": 4}
FILES = ["manifest.json", "rank-00000.safetensors", "metrics.jsonl", "tokenizer/vocab.txt"]


def flip(path, position=None, bit=0):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1 << bit
    path.write_bytes(data)


HARMS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-2]),
    "emptied": lambda path: path.write_bytes(b""),
    "flipped": flip,
    "missing": Path.unlink,
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", FILES)
def test_resume_falls_back_and_sets_the_damaged_one_aside(name, harm, capsys):
    fit("run_dir=straight", **EXTRAS)
    shutil.copytree("straight", "run")
    newest = checkpoints()[-1]
    HARMS[harm](newest / name)
    harmed = files(newest)
    assert main(["inspect", "run"]) == 1 and name in capsys.readouterr().out

    fit("checkpoint.keep_last=1", **EXTRAS)
    out, err = capsys.readouterr()
    assert f"{newest} is damaged, and is set aside: {name}" in err and "Resumed at step 8" in out
    assert_same_run("straight", "run")
    assert rows() == rows("straight")
    assert harmed.items() < files(newest).items()
    assert main(["inspect", "run"]) == 0


def test_a_flipped_bit_anywhere_is_noticed():
    fit("train.steps=1", **EXTRAS)
    (folder,) = checkpoints()
    chance = random.Random(0)
    for path in (folder / name for name in FILES):
        size = path.stat().st_size
        for position in [0, size - 1, *chance.choices(range(size), k=60)]:
            bit = chance.randrange(8)
            flip(path, position, bit)
            with pytest.raises(tpuloop.CheckpointError):
                find(folder).verify()
            flip(path, position, bit)
    find(folder).verify()


def test_load_verifies_what_it_hands_out():
    fit()
    flip(checkpoints()[0] / "rank-00000.safetensors", -1)
    with pytest.raises(tpuloop.CheckpointError, match="fails its checksum"):
        dict(tpuloop.load("run"))


def test_all_ranks_fall_back_when_one_ranks_file_is_damaged():
    name = job(parallel__shard=True, checkpoint__every_steps=4)
    on_ranks(2, "train", name, "run_dir=straight").ok()
    shutil.copytree("straight", "run")
    flip(checkpoints()[-1] / "rank-00001.safetensors", -1)
    result = on_ranks(2, "train", name).ok()
    assert result.err.count("is damaged") == 1 and "Resumed at step 8" in result.out
    assert_same_run("straight", "run")


@pytest.mark.parametrize("harm", ["flipped", "missing", "folder"])
def test_with_no_good_checkpoint_every_launch_stops(harm):
    fit()
    if harm == "folder":
        shutil.rmtree("run/checkpoints")
    else:
        HARMS[harm](checkpoints()[0] / "manifest.json")
    before = files("run")
    for _ in range(2):
        with pytest.raises(tpuloop.CheckpointError, match="none is usable now"):
            fit()
    assert files("run") == before and main(["inspect", "run"]) == 1


def rewrite(path, change):
    """Edit a manifest as someone who knows the format would, checksum and all."""
    body = json.loads(path.read_text())
    del body["checksum"]
    change(body)
    body["checksum"] = xxhash.xxh3_64_hexdigest(json.dumps(body, separators=(",", ":")).encode())
    path.write_text(json.dumps(body))


def test_a_newer_format_is_refused_by_name_and_not_skipped():
    fit(checkpoint__every_steps=4)
    rewrite(checkpoints()[-1] / "manifest.json", lambda body: body.update(format=3))
    for attempt in (fit, lambda: tpuloop.load("run")):
        with pytest.raises(tpuloop.CheckpointError, match=r"has checkpoint format 3.*Upgrade"):
            attempt()
    assert saved_steps() == [4, 8, 12]


def bias(body):
    return body["tensors"]["model/head.bias"]


def nest(body):
    for _ in range(100):
        body["entries"]["model"]["trees"] = [body["entries"]["model"]["trees"]]


def holding(tree):
    return lambda body: body["entries"]["model"].update(trees=[tree])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b["files"].update({"../../config.yaml": b["files"]["metrics.jsonl"]}), "leaves"),
        (lambda b: b["files"].update({"/tmp/x": b["files"]["metrics.jsonl"]}), "leaves"),
        (lambda b: bias(b)["slices"][0].update(file="../x"), "overlap or leave gaps"),
        (lambda b: bias(b).update(shape=[2**40]), "do not make up its shape"),
        (lambda b: bias(b).update(shape=[2**40] * 9 + [0]), "do not make up its shape"),
        (lambda b: bias(b).update(shape=[-3]), "greater than or equal to 0"),
        (lambda b: [t.update(shape=[2**40]) for t in (bias(b), bias(b)["slices"][0])], "overlap"),
        (lambda b: b["files"]["metrics.jsonl"].update(size=2**45, head=2**45), "bytes, not"),
        (nest, "nests more than"),
        (holding({"pickle": "cos\nsystem"}), "not valid"),
        (holding({"tensor": "absent"}), "not valid"),
        (holding({"numpy": ["|O8", "00" * 8]}), "not a plain NumPy dtype"),
        (holding({"ndarray": ["<f4", [2**40], "model/head.bias"]}), "no valid shape"),
    ],
)
def test_a_hostile_manifest_is_refused(change, message):
    fit("train.steps=1")
    rewrite(checkpoints()[0] / "manifest.json", change)
    with pytest.raises(tpuloop.CheckpointError, match=message):
        tpuloop.load("run")


@pytest.mark.parametrize("text", ["[" * 10**6, "null", "{}", '{"format": 1}', "9" * 10**5], ids=len)
def test_a_manifest_that_is_not_one_is_refused(text):
    Path("manifest.json").write_text(text)
    with pytest.raises(tpuloop.CheckpointError, match="not valid"):
        tpuloop.load(".")


class Diverges(jobs.Job):
    def loss(self, batch):
        loss = super().loss(batch)
        if self.state.step < 4:
            return loss
        if self.config.params["in"] == "loss":  # the gradients, and so the weights, stay finite
            return loss + float("inf")
        self.state.model.head.bias.register_hook(lambda grad: grad * float("nan"))
        return loss


@pytest.mark.parametrize("where", ["loss", "weights"])
def test_a_run_that_diverges_stops_and_keeps_its_good_checkpoints(where):
    changes = {"checkpoint": {"every_steps": 1, "keep_last": 2}, "log__every_steps": 1000}
    with pytest.raises(tpuloop.errors.Error, match="training has diverged"):
        Diverges(config(params={"in": where}, **changes)).fit()
    assert saved_steps() == [3, 4]
    assert all(tensor.isfinite().all() for tensor in tpuloop.load("run")["model"].values())
