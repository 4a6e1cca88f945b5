"""Models that are built on the meta device, and filled a tensor at a time."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from harness import (
    ON_TORCHTPU,
    ON_XLA,
    assert_same,
    assert_same_run,
    checkpoints,
    config,
    fit,
    isolated,
    job,
    on_ranks,
    tpu_host,
)
from meta_jobs import Net, wide
from torch import nn

import tpuloop

META = {"engine": None, "model": {"_target_": "meta_jobs.Net", "_meta_": True}}


def weights(run):
    return tpuloop.load(run)["model"]


def test_the_key_leaves_parameters_on_meta_and_buffers_real():
    model = tpuloop.instantiate(META["model"])
    assert all(p.is_meta for p in model.parameters()) and model.again.weight is model.mix.weight
    assert_same(model.waves, Net().waves)
    assert not any(p.is_meta for p in Net().parameters())


@pytest.mark.parametrize(
    ("device", "ranks", "env"),
    [
        ("cpu", 2, {}),
        pytest.param("xla", 1, {"CPU_NUM_DEVICES": 2}, marks=ON_XLA.marks),
        pytest.param("tpu", 2, tpu_host(2), marks=ON_TORCHTPU.marks),
    ],
)
def test_shards_start_with_the_values_of_one_device_and_resume_exactly(device, ranks, env):
    def train(*overrides):
        layout = f"device={device}", "parallel.shard=true", "data.eval=null", "scheduler=null"
        return on_ranks(ranks, "train", job(**META), *layout, *overrides, env=env).ok()

    fit("run_dir=one", "train.steps=1", "optimizer.lr=0.0", **META)
    assert (
        "Drawn by the model's own"
        in train("run_dir=first", "train.steps=1", "optimizer.lr=0.0").out
    )
    assert_same(weights("first"), weights("one"))
    assert weights("one")["scale"] == 2 and weights("one")["mix.weight"].std() > 0.1

    train("run_dir=straight", "train.steps=4", "checkpoint.every_steps=2")
    train("train.steps=4", f"resume_from={checkpoints('straight')[0]}")
    assert_same(tpuloop.load("run"), tpuloop.load("straight"))


@pytest.mark.parametrize("source", ["net.safetensors", "net.pt", "earlier"])
def test_it_trains_from_a_file_as_a_model_that_was_built_whole(source):
    fit("run_dir=earlier", "train.steps=1", **META)
    torch.save(weights("earlier"), "net.pt")
    safetensors.torch.save_file(
        {k: v.clone() for k, v in weights("earlier").items()}, "net.safetensors"
    )
    fit(f"init_from={source}", **META)
    fit(f"init_from={source}", "run_dir=whole", "model._meta_=false", **META)
    assert_same_run("run", "whole")


def test_a_frozen_base_streams_in_again_at_a_resume_and_must_be_the_same():
    torch.save(Net().state_dict(), "net.pt")
    base = "init_from=net.pt", "checkpoint.frozen=false", "model.frozen=true", "scheduler=null"
    fit(*base, "run_dir=straight", **META)
    fit(*base, "train.steps=5", **META)
    fit(*base, **META)
    assert_same_run("run", "straight")
    assert "mix.weight" not in weights("run")
    torch.save(Net().state_dict(), "net.pt")
    with pytest.raises(tpuloop.ConfigError, match="frozen weights"):
        fit(*base, "train.steps=13", **META)


def test_a_damaged_checkpoint_leaves_nothing_of_itself_in_the_model():
    every = "checkpoint.every_steps=4", "scheduler=null"
    fit(*every, "run_dir=straight", **META)
    fit(*every, "train.steps=8", **META)
    (file,) = checkpoints()[-1].glob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    fit(*every, **META)
    assert_same_run("run", "straight")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Parameter(torch.ones(3)), "extra is on the meta device.*reset_parameters"),
        (lambda: nn.Buffer(torch.arange(3), persistent=False), "extra is on the meta device"),
        (lambda: torch.ones(3), "extra is on the meta device, and is neither"),
    ],
)
def test_what_nothing_can_fill_is_named(make, message):
    def build():
        model = Net()
        with torch.device("meta"):
            model.extra = make()
        model.head.to("meta")
        return model

    with pytest.raises(tpuloop.ConfigError, match=message):
        fit(engine=None, model={"_target_": build})


@pytest.mark.parametrize(
    ("device", "ranks", "env", "most"),
    [
        ("cpu", 4, {}, 0.5),
        # Here the devices' shares, one model in all, are host memory too.
        pytest.param("xla", 1, {"CPU_NUM_DEVICES": 4}, 1.4, marks=ON_XLA.marks),
    ],
)
def test_the_host_holds_little_more_than_its_share(device, ranks, env, most):
    state = wide().state_dict()
    size = sum(tensor.nbytes for tensor in state.values())
    safetensors.torch.save_file(state, "wide.safetensors")
    values = {
        "engine": "meta_jobs.Measured",
        "model": {"_target_": "meta_jobs.wide", "_meta_": True},
    }
    values |= {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}, "data__eval": None}
    values |= {"device": device, "parallel__shard": True, "init_from": "wide.safetensors"}
    values |= {"data__collate": "meta_jobs.first_batch"}
    for steps in (1, 2):
        on_ranks(ranks, "train", job(**values), f"train.steps={steps}", env=env).ok()
        growths = [int(path.read_text()) / size for path in Path().glob("growth-*")]
        print(growths)
        assert len(growths) == ranks and 0.2 < min(growths) <= max(growths) < most


@pytest.mark.parametrize("setting", [True, "Sequential"])
def test_recomputed_blocks_train_as_kept_ones_do(device, setting):
    def train():
        calls = []

        def build():
            def block():
                return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))

            model = Net()
            model.blocks = nn.ModuleList([block(), block()])
            model.blocks[0][0].register_forward_pre_hook(lambda *_: calls.append(1))
            return model

        job = {"engine": None, "model": {"_target_": build}, "data__eval": None, "device": device}
        job |= {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}, "train__steps": 2}
        fit("run_dir=kept", **job)
        tpuloop.Engine(config(train__recompute=setting, **job)).fit()
        return len(calls)

    assert (train() if device == "cpu" else isolated(train)) == 2 + 4
    assert_same(weights("run"), weights("kept"), rtol=0, atol=0 if device == "cpu" else 1e-6)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("true", "no ModuleList or Sequential"), ("[Linnear]", "Did you mean Linear"), ("3", "true")],
)
def test_recompute_with_nothing_to_match_is_refused(setting, message):
    with pytest.raises(tpuloop.ConfigError, match=message):
        fit(f"train.recompute={setting}", **META)
