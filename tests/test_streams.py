"""Data that cannot be indexed, with real `datasets` streams and torchdata nodes."""

import json
import random
import signal
import time
from pathlib import Path

import jobs
import pytest
import torch
from harness import assert_same_run, cli, config, fit, job, on_ranks, rows

import tpuloop

POINTS = jobs.Points(noise=0.0)


def note(index):
    with open("read", "a") as file:
        print(index, file=file)
    inputs, label = POINTS[index]
    return inputs + torch.tensor([0, *[random.random() / 10] * 5]), label


class Stateless(torch.utils.data.IterableDataset):
    def __init__(self, stop=21, start=0):
        self.indices = range(start, stop)

    def __iter__(self):
        return map(note, self.indices)


class Stateful(Stateless):
    """It stays at its end until it is told to go back."""

    done = 0

    def __iter__(self):
        for index in self.indices[self.done :]:
            self.done += 1
            yield note(index)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def hugging_face(shuffled=False, split=None):
    import datasets
    from datasets.distributed import split_dataset_by_node

    files = sorted(map(str, Path().glob("*.jsonl")))
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    stream = split_dataset_by_node(stream, *split) if split else stream
    # Stages before a shuffle run in threads, where random draws cannot be seeded.
    stream = stream.shuffle(seed=1, buffer_size=6) if shuffled else stream
    return stream.map(lambda row: dict(zip("xy", note(row["id"]), strict=True)))


def nodes():
    from torchdata import nodes

    return nodes.Loader(nodes.Mapper(nodes.IterableWrapper(range(21)), note))


def pairs(samples):
    samples = [(row["x"], row["y"]) if isinstance(row, dict) else row for row in samples]
    return torch.stack([torch.as_tensor(x) for x, _ in samples]), torch.tensor(
        [y for _, y in samples]
    )


@pytest.fixture(autouse=True)
def json_files(own_folder, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(Path("cache").absolute()))
    for name, ids in {"a": range(13), "b": range(13, 21)}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"id": i}) + "\n" for i in ids))


def streaming(target, **changes):
    data = target if isinstance(target, dict) else {"_target_": f"test_streams.{target}"}
    return {"data__train": data, "data__collate": "test_streams.pairs", **changes}


def ids(steps):
    return [int(x) for step in range(steps) for x in (jobs.seen(step)[:, 0] * 1024).round()]


def reads():
    found = list(map(int, Path("read").read_text().split()))
    Path("read").unlink()
    return found


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        pytest.param("Stateful", "cpu", marks=pytest.mark.core),
        pytest.param("Stateful", "xla", marks=pytest.mark.xla),
        ("hugging_face", "cpu"),
        ("nodes", "cpu"),
    ],
)
def test_a_stream_resumes_at_the_last_trained_sample_without_reading_again(kind, device):
    name = job(**streaming(kind, engine="jobs.Witness", device=device, train__steps=7))
    cli("train", name, "run_dir=straight").ok()
    assert ids(7) == [position % 21 for position in range(56)]

    settings = "data.workers=1", "checkpoint.every_steps=2"
    assert cli("train", name, *settings, env={"FAULT": "kill step 5"}).code == -signal.SIGKILL
    reads()
    assert "must read data.train again" not in cli("train", name).ok().err
    assert reads() == [position % 21 for position in range(32, 56)]
    assert_same_run("straight", "run")


@pytest.mark.parametrize(
    ("data", "why"),
    [
        ("Stateless", "it has no state_dict()"),
        ({"_target_": "test_streams.hugging_face", "shuffled": True}, "shuffle buffer"),
    ],
)
def test_a_stream_that_cannot_seek_is_replayed_with_a_warning(data, why):
    name = job(**streaming(data, train__steps=7))
    cli("train", name, "run_dir=straight").ok()
    cli("train", name, env={"FAULT": "stop step 4"}).ok()
    result = cli("train", name, "data.workers=2").ok()
    assert why in result.err and "Replaying the stream" in result.out and "11/11" in result.out
    assert "read by one worker" in result.err
    assert_same_run("straight", "run")


def test_ranks_share_one_stream_without_duplicates_and_follow_a_new_layout():
    changes = {"engine": "jobs.Witness", "data__batch_size": 6, "data__workers": 1}
    name = job(
        **streaming(
            "Stateful", data__eval={"_target_": "test_streams.Stateful", "stop": 5}, **changes
        )
    )
    for ranks, steps in [(2, 2), (3, 4), (1, 5)]:
        on_ranks(ranks, "train", name, f"train.steps={steps}").ok()
    assert ids(5) == [position % 21 for position in range(30)]
    assert [row["eval/examples"] for row in rows(having="eval/examples")] == [5, 5, 5]


class Split(jobs.Witness):
    """Rank 0 trains on 13 samples and scores 7. Rank 1 trains on 8 and scores none."""

    def build_dataset(self, split):
        if split == "train":
            return hugging_face(split=(self.rank, self.world_size))
        return Stateless(7 if self.rank == 0 else 0)


def test_ranks_with_unequal_streams_end_together_and_refuse_a_new_layout():
    changes = {"scheduler": None, "train": {"epochs": 1}, "data__batch_size": 4}
    name = job(
        **streaming("Stateless", engine="test_streams.Split", eval__every_steps=2, **changes)
    )
    on_ranks(2, "train", name, "run_dir=straight").ok()
    on_ranks(2, "train", name, "data.workers=1", env={"FAULT": "stop step 1 1"}).ok()
    refused = cli("train", name)
    assert refused.code == 2 and "data.train was one for each rank" in refused.err

    assert "Finished at step 4" in on_ranks(2, "train", name).ok().out
    assert_same_run("straight", "run")
    assert sorted(ids(4)) == [*range(8), *range(13, 21)]
    assert [row["eval/examples"] for row in rows(having="eval/examples")] == [7, 7]


@pytest.mark.core
def test_epochs_of_a_stream_count_for_intervals_and_can_be_raised():
    changes = streaming("Stateful", scheduler=None, eval__every_epochs=1)
    assert fit(**changes, train={"epochs": 2}).step == 5
    assert fit(**changes, train={"epochs": 2}).step == 5
    state = fit(**changes, train={"epochs": 3})
    assert (state.step, state.epoch) == (7, 2)  # the end of the third does not fill a batch
    assert [row["step"] for row in rows(having="eval/loss")] == [3, 5, 6, 7]
    with pytest.raises(tpuloop.ConfigError, match="WarmupDecay needs the run's length"):
        fit("run_dir=other", **streaming("Stateful"), train={"epochs": 2})


@pytest.mark.core
def test_an_empty_stream_and_one_that_cannot_restart_are_errors():
    with pytest.raises(tpuloop.ConfigError, match=r"data\.train is empty"):
        fit(**streaming({"_target_": Stateless, "stop": 0}))
    once = {"_target_": lambda: iter(Stateless())}
    with pytest.raises(tpuloop.errors.Error, match="cannot restart"):
        tpuloop.Engine(config(run_dir="other", **streaming(once))).fit()


class Stuck(Stateless):
    def __iter__(self):
        time.sleep(600)
        yield from super().__iter__()


@pytest.mark.core
@pytest.mark.parametrize(("split", "workers"), [("train", 0), ("train", 1), ("eval", 0)])
def test_a_first_sample_that_never_comes_is_a_stall(split, workers):
    changes = {f"data__{split}": {"_target_": "test_streams.Stuck"}, "data__workers": workers}
    result = cli("train", job(train__steps=1, parallel__timeout_s=2, **changes))
    assert result.code == 175 and "the run stalled" in result.err


class Slow(Stateless):
    def __iter__(self):
        for index in range(100):
            time.sleep(0.2 if index < 24 and Path("slow").exists() else 0)
            yield note(index % 21)


@pytest.mark.core
def test_a_long_replay_in_a_worker_is_not_a_stall():
    name = job(**streaming("Slow", train__steps=4))
    cli("train", name, env={"FAULT": "stop step 3"}).ok()
    Path("slow").touch()
    assert "24/24" in cli("train", name, "data.workers=1", "parallel.timeout_s=3").ok().out
