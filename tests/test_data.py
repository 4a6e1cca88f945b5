import collections
import dataclasses
import os
import random
import signal
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from harness import assert_same, assert_same_run, cli, config, fit, isolated, job, on, saved_steps

import tpuloop

pytestmark = pytest.mark.core

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Meta:
    weight: float
    path: Path


class Marked(torch.Tensor):
    pass


def nested(length):
    return [
        {
            "x": (torch.ones(6).as_subclass(Marked), Pair(np.float32(i), [np.zeros(2), i])),
            "meta": Meta(0.5, Path(f"{i}.png")),
            "text": f"sample {i}",
            "words": ["a"] * i,
            "maybe": None,
        }
        for i in range(length)
    ]


class Inspects(tpuloop.Engine):
    def loss(self, batch):
        inputs, pair = batch["x"]
        assert type(batch["x"]) is tuple and type(pair) is Pair and type(pair.right) is list
        tensors = inputs, pair.left, *pair.right, batch["meta"].weight
        assert {tensor.device.type for tensor in tensors} == {self.device.type}
        assert batch["text"] == ["sample 0", "sample 1"] and batch["maybe"] == [None, None]
        assert batch["meta"].path == [Path("0.png"), Path("1.png")] and batch["words"] == [
            [],
            ["a"],
        ]
        return self.state.model(inputs).mean()


@pytest.mark.parametrize("workers", [0, 1])
def test_any_nesting_reaches_the_device_with_its_types(device, workers):
    data = {"train": {"_target_": nested, "length": 2}, "batch_size": 2, "shuffle": False}
    values = config(device=device, engine=None, data={**data, "workers": workers}, train__steps=2)
    assert on(device, lambda _: Inspects(values).fit().step) == 2


def test_each_epoch_has_each_sample_once_with_fresh_augmentation():
    fit("train.steps=9", engine="jobs.Witness", data__train__length=36)
    epochs = torch.cat([jobs.seen(step) for step in range(9)]).view(2, 36, 6)
    orders = (epochs[..., 0] * 1024).long()
    assert [sorted(order.tolist()) for order in orders] == [list(range(36))] * 2
    assert not torch.equal(*orders)
    first, second = (rows[order.argsort(), 1] for rows, order in zip(epochs, orders, strict=True))
    assert (first != second).all()


def mix(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return inputs * random.random() + torch.rand(()) + np.random.rand(), labels


def test_a_random_collate_function_resumes_exactly_with_other_workers(monkeypatch):
    fit("run_dir=straight", data__collate="test_data.mix")
    monkeypatch.setenv("FAULT", "stop step 5")
    fit(data__collate="test_data.mix")
    fit("data.workers=2", data__collate="test_data.mix")
    assert_same_run("straight", "run")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_that_raises_stops_the_run_at_that_sample(device, workers):
    changes = {"data__train__bad": 29, "data__shuffle": False, "checkpoint__every_steps": 1}
    result = cli("train", job(device=device, data__workers=workers, **changes))
    assert result.code == 1
    assert "at index 29" in result.err and "IndexError: this sample is unreadable" in result.err
    assert "in __getitem__" in result.err and result.err.count("Traceback") == 1
    assert saved_steps()[-1] == 3


class Crashes(jobs.Points):
    def __getitem__(self, index):
        if index == 29:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


def test_a_worker_that_dies_fails_the_run(device):
    result = cli(
        "train", job(device=device, data__workers=1, data__train={"_target_": "test_data.Crashes"})
    )
    assert result.code == 1 and "DataLoader worker" in result.err


class RarelyRandom(jobs.Points):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        draws = {
            13: random.random,
            14: random.random,
            22: np.random.rand,
            37: lambda: torch.rand(()),
        }
        return inputs + draws.get(index, float)(), label


def test_a_generator_that_a_dataset_seldom_uses_is_still_seeded_by_sample():
    data = {"_target_": RarelyRandom, "noise": 0.0}
    changes = {"engine": "jobs.Witness", "data__train": data, "data__shuffle": False}
    fit("run_dir=at-once", "data.batch_size=40", "train.steps=1", **changes)
    expected = jobs.seen(0)
    fit("train.steps=5", **changes)
    assert torch.equal(torch.cat([jobs.seen(step) for step in range(5)]), expected)


def test_pad_collate_pads_each_field_to_the_first_length_that_fits():
    samples = [{"input_ids": [5] * n, "labels": torch.ones(n).long(), "id": n} for n in (0, 2, 5)]
    collate = tpuloop.PadCollate([8, 4])
    batch = collate(samples[:2])
    assert batch["input_ids"].tolist() == [[0] * 4, [5, 5, 0, 0]] and batch["id"].tolist() == [0, 2]
    assert batch["labels"].tolist() == [[-100] * 4, [1, 1, -100, -100]]
    assert (
        collate(samples)["labels"].shape
        == collate.longest_only()(samples[:2] * 2)["labels"][:3].shape
        == (3, 8)
    )
    frames, label = tpuloop.PadCollate([4], {0: -1.0})([(torch.ones(3, 2), 7)])
    assert frames[0, :, 0].tolist() == [1, 1, 1, -1] and label.tolist() == [7]
    with pytest.raises(ValueError, match="the length 5"):
        tpuloop.PadCollate([4])(samples)


def ragged():
    return [{"ids": [i % 11] * (1 + i // 5), "labels": [i % 7] * (1 + i // 5)} for i in range(40)]


@pytest.mark.xla
def test_padded_lengths_bound_the_compiles_under_spmd():
    def compiles():
        import torch_xla.debug.metrics as met

        pad = {
            "_target_": "tpuloop.PadCollate",
            "lengths": [4, 8],
            "values": {"ids": 0, "labels": -100},
        }
        data = {"train": {"_target_": ragged}, "batch_size": 4, "shuffle": False, "collate": pad}
        fit(
            device="xla", model=jobs.TOKENS["model"], data=data, scheduler=None, train={"steps": 20}
        )
        return met.metric_data("CompileTime")[0]

    assert isolated(compiles, env={"CPU_NUM_DEVICES": 4}) <= 5  # 8 lengths, unpadded


def mixup(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return inputs.lerp(inputs.flip(0), np.random.beta(1, 1)), labels


class Flows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (jobs.Points(noise=0.0)[index] for index in range(11))


@pytest.mark.parametrize(("workers", "kind"), [(0, "indexed"), (1, "indexed"), (0, "stream")])
def test_a_random_collate_in_an_eval_is_named_once_with_the_way_out(workers, kind, capsys):
    changes = {"data__collate": "test_data.mixup", "data__workers": workers, "train__steps": 2}
    changes |= {"data__eval": {"_target_": Flows}} if kind == "stream" else {}
    fit("run_dir=mixed", "eval.every_steps=1", **changes)
    assert capsys.readouterr().err.count("data.eval_collate") == 1

    engine = tpuloop.Engine(config(data__eval_collate="default", **changes))
    state = engine.fit()
    inputs, labels = torch.utils.data.default_collate(list(Flows()))
    expected = torch.nn.functional.cross_entropy(state.model.eval()(inputs), labels)
    assert state.metrics["eval/loss"] == pytest.approx(expected.item())
    assert torch.equal(engine.predict(Flows(), lambda batch: {"x": batch[0]})["x"], inputs)
    assert "data.eval_collate" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (torch.utils.data.DataLoader(jobs.Points(), 4), "DataLoader, whose batches would be"),
        ({"train": jobs.Points(), "test": jobs.Points()}, "keys train, test, not a dataset"),
        ("train.csv", "'train.csv', not a dataset"),
    ],
)
def test_what_is_not_a_dataset_is_refused(data, said):
    for split in ["train"] if isinstance(data, dict) else ["train", "eval"]:  # eval sets have names
        with pytest.raises(tpuloop.ConfigError, match=f"data.{split} is .*{said}"):
            fit(**{f"data__{split}": {"_target_": lambda: data}})
    engine = tpuloop.Engine(config(train__steps=1))
    engine.fit()
    with pytest.raises(tpuloop.ConfigError, match=said):
        engine.predict(data)


def with_sample_5(odd):
    samples = [odd if index == 5 else (torch.ones(6), 0) for index in range(8)]
    return {"_target_": lambda: samples}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"data__train": with_sample_5(None)}, "data.train, sample 5 is None"),
        ({"data__eval": with_sample_5(None)}, "data.eval, sample 5 is None"),
        ({"data__train": with_sample_5((torch.ones(6), None))}, r"sample 5\[1\] is None"),
        ({"data__train": with_sample_5((torch.ones(7), 0))}, r"sample 5\[0\] .* shape \[7\]"),
        ({"data__train": with_sample_5((torch.ones(6), "a"))}, r"sample 5\[1\] is of type str"),
        ({"data__collate": "builtins.print"}, "the collate function returned None"),
    ],
)
def test_an_odd_sample_is_named_with_its_index(changes, said):
    with pytest.raises(tpuloop.Error, match=said):
        fit("train.steps=1", **changes)


def test_a_loss_that_handles_none_gets_it(capsys):
    class Skips(tpuloop.Engine):
        def loss(self, batch):
            return super().loss(torch.utils.data.default_collate(list(filter(None, batch))))

    values = config(engine=None, data__train=with_sample_5(None), data__eval=None, train__steps=2)
    assert Skips(values).fit().step == 2 and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("outer", [[0, 9], [0, 1]])
def test_a_bad_index_in_a_subset_names_its_sample(outer):
    subset = torch.utils.data.Subset
    data = subset(subset(torch.utils.data.TensorDataset(torch.zeros(3)), [0, 5]), outer)
    with pytest.raises(tpuloop.Error, match="the dataset raised at index 1"):
        tpuloop.Batches(data, 2)[0]


def test_a_tensor_dataset_gives_the_batches_that_its_samples_make():
    class Slow(torch.utils.data.TensorDataset):
        pass

    columns = torch.randn(20, 3, 4), torch.arange(20), torch.randn(20, 2, 2, 3).permute(0, 3, 1, 2)
    for tensors in (columns[:2], columns):
        for indices in ([5, 1, 7, 7, 19], [3, -1, 2], torch.tensor([4, 2, 9])):
            kinds = torch.utils.data.TensorDataset, Slow
            subsets = [torch.utils.data.Subset(kind(*tensors), indices) for kind in kinds]
            quick, slow = (tpuloop.Batches(subset, 4)[1] for subset in subsets)
            assert_same(quick, slow)
            assert [each.stride() for each in quick] == [each.stride() for each in slow]
