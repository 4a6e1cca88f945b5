"""State that hides in a dataset, a collate function or a stream: exact, or the run says so."""

import functools
import multiprocessing
import random
import signal
import subprocess
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from harness import Child, all_gone, assert_same, config
from torch.utils.data import DataLoader, IterableDataset, default_collate

import tpuloop

pytestmark = pytest.mark.core

POINTS = jobs.Points(noise=0.0)
DRAWS = {
    "torch": (lambda: torch.Generator().manual_seed(0), lambda g: torch.rand((), generator=g)),
    "numpy": (lambda: np.random.default_rng(0), lambda g: g.random()),
    "legacy": (lambda: np.random.RandomState(0), lambda g: g.rand()),
    "random": (lambda: random.Random(0), lambda g: g.random()),
}


class Job(tpuloop.Engine):
    """Trains on `data`, and keeps the inputs that it saw."""

    def build_dataset(self, split):
        return self.data if split == "train" else None

    def setup(self):
        if self.tracked:
            self.state.track("own", self.tracked(self.data))

    def loss(self, batch):
        self.seen.append(batch[0].cpu())
        return super().loss(batch)

    def after_step(self):
        if self.hook:
            self.hook(self.data, self.state.step)
        if self.state.step == self.stop:
            self.request_stop()


def train(data, run="run", *, stop=None, hook=None, tracked=None, workers=0, **changes):
    engine = Job(config(run_dir=run, engine=None, data__workers=workers, **changes))
    vars(engine).update(data=data, stop=stop, hook=hook, tracked=tracked, seen=[])
    engine.fit()
    return torch.cat(engine.seen)


def resumed(make, stop=7, **changes):
    return torch.cat([train(make(), stop=stop, **changes), train(make(), **changes)])


class Shifted:
    """Adds `shift()` to every sample."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        inputs, label = POINTS[index]
        return inputs + self.shift(index), label


class Noisy(Shifted):
    def __init__(self, kind="numpy", start=0):
        make, self.draw = DRAWS[kind]
        self.rng, self.start = make(), start

    def shift(self, index):
        return self.draw(self.rng) if index >= self.start else 0.0

    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


class Keeper:
    """Saves a generator that the dataset also holds."""

    def __init__(self, data):
        self.generator = data.rng

    def state_dict(self):
        return {"state": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["state"])


@pytest.mark.parametrize(
    ("kind", "start", "tracked"), [("numpy", 0, lambda data: data), ("torch", 20, Keeper)]
)
def test_a_tracked_generator_is_exact_with_workers(kind, start, tracked, capsys):
    make, draw = DRAWS[kind]
    rng = make()
    expected = [POINTS[n % 40][0] + (draw(rng) if n % 40 >= start else 0) for n in range(96)]
    got = resumed(lambda: Noisy(kind, start), tracked=tracked, workers=2, data__shuffle=False)
    assert_same(got, torch.stack(expected))
    said = capsys.readouterr().err
    assert "data.train.rng" in said and "data.workers: 0" in said and "not be exact" not in said


class Curriculum(Shifted):
    level = 0

    def shift(self, index):
        with open("makers", "a") as file:
            print(multiprocessing.current_process().name, file=file)
        return self.level

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


@pytest.mark.parametrize(("every", "keeps_workers"), [(100, True), (5, True), (1, False)])
def test_workers_see_what_a_hook_changes_at_the_next_step(every, keeps_workers, capsys):
    def hook(data, step):
        data.level = step // every

    got = resumed(Curriculum, hook=hook, tracked=lambda data: data, workers=2, data__shuffle=False)
    assert_same(got, torch.stack([POINTS[n % 40][0] + n // 8 // every for n in range(96)]))
    in_workers = multiprocessing.current_process().name not in Path("makers").read_text().split()
    assert in_workers == keeps_workers == ("warning" not in capsys.readouterr().err)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_untracked_change_by_a_hook_is_used_and_ends_the_promise(workers, capsys):
    def hook(data, step):
        data.level = int(step >= 7)

    got = train(Curriculum(), "straight", hook=hook, workers=workers, data__shuffle=False)
    assert_same(got, torch.stack([POINTS[n % 40][0] + (n >= 56) for n in range(96)]))
    assert capsys.readouterr().err.count("data.train.level is changed by a hook") == 1
    resumed(Curriculum, hook=hook, workers=workers)
    assert "will be bit-identical" not in capsys.readouterr().out


class Counts(Shifted):
    calls = 0

    def shift(self, index):
        self.calls += 1
        return self.calls / 100


class Late(Shifted):
    rng = None

    def shift(self, index):
        if self.rng is None:
            self.rng = random.Random(0)
        return self.rng.random()


@pytest.mark.parametrize(
    ("make", "workers", "said"),
    [
        *[(functools.partial(Noisy, kind), 0, "rng is a private generator") for kind in DRAWS],
        (Noisy, 2, "rng is a private generator"),
        (Late, 0, "rng is a private generator"),
        (Counts, 1, "calls changes as samples are made"),
    ],
)
def test_untracked_state_is_named_at_the_start(make, workers, said, capsys):
    train(make(), stop=2, workers=workers)
    assert capsys.readouterr().err.count(f"data.train.{said}") == 1
    train(make(), stop=3)
    assert "will be bit-identical" not in capsys.readouterr().out


SHARED_RNG = np.random.default_rng(0)


def privately_mixed(samples):
    inputs, labels = default_collate(samples)
    return inputs * SHARED_RNG.random(), labels


def test_a_collate_functions_global_generator_is_named(capsys):
    train(POINTS, stop=1, data__collate="test_hidden_state.privately_mixed")
    assert "SHARED_RNG is a private generator" in capsys.readouterr().err


class Harmless(Shifted):
    def __init__(self):
        self.idle, self.reseeded, self.seeded = random.Random(0), random.Random(), np.random
        self.cache, self.reads, self.shard, self.shared = {}, 0, None, multiprocessing.Value("i")

    def shift(self, index):
        self.reads += 1
        self.shared.value += 1
        if self.shard != index // 10:
            self.shard = index // 10
        self.reseeded.seed(index)
        if index not in self.cache:
            self.cache[index] = self.reseeded.random() + self.shard
        return self.cache[index] + self.seeded.rand() + (self.idle is None)


@pytest.mark.parametrize("workers", [0, 2])
def test_caches_counts_and_idle_generators_are_harmless(workers, capsys):
    data = Harmless()
    straight = train(data, "straight", workers=workers)
    assert data.shared.value == 96
    assert_same(resumed(Harmless, workers=workers, hook=lambda data, _: data[0]), straight)
    said = capsys.readouterr()
    assert "will be bit-identical" in said.out and "not be exact" not in said.err


class Shuffles(IterableDataset):
    def __init__(self, how):
        self.how, self.done, self.order = how, 0, list(range(32))

    def __iter__(self):
        if self.how == "in place":
            random.shuffle(self.order)
        elif self.how != "saved" or not self.done:
            self.order = torch.randperm(32).tolist()
        for index in self.order[self.done :]:
            self.done += 1
            inputs, label = POINTS[index]
            yield inputs + torch.rand(6) * torch.arange(6), label
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class SavesItsOrder(Shuffles):
    def state_dict(self):
        return {"done": self.done, "order": self.order}

    def load_state_dict(self, state):
        self.done, self.order = state["done"], state["order"]


@pytest.mark.parametrize(
    ("how", "stop", "workers"), [("anew", 2, 0), ("anew", 7, 1), ("saved", 7, 0)]
)
def test_a_stream_that_shuffles_as_it_starts_resumes_exactly(how, stop, workers, capsys):
    make = functools.partial(SavesItsOrder if how == "saved" else Shuffles, how)
    straight = train(make(), "straight")
    got = resumed(make, stop, workers=workers)
    assert [len(set(epoch.tolist())) for epoch in got[:, 0].split(32)] == [32] * 3
    assert_same(got, straight)
    assert ("must read data.train again" in capsys.readouterr().err) == (how == "anew")


def test_a_stream_whose_epochs_build_on_each_other_says_so(capsys):
    train(Shuffles("in place"))
    assert "data.train.order changes as samples are made" in capsys.readouterr().err


class Starts(Shifted):
    def shift(self, index):
        if index == 0:
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert pool.map(abs, [-1]) == [1]
            multiprocessing.get_context("fork").Process(target=signal.pause).start()
            subprocess.Popen(["sleep", "600"])
            Path("started").touch()
            signal.pause()
        return 0


def test_a_worker_may_start_processes_and_none_outlives_a_kill():
    child = Child(lambda: train(Starts(), workers=1, data__shuffle=False))
    child.wait_for(Path("started").exists)
    family = child.descendants()
    assert len(family) >= 3
    child.process.kill()
    all_gone(family)


def test_a_loader_of_single_samples_may_have_workers_inside_a_worker():
    got = train(DataLoader(POINTS, batch_size=None, num_workers=1), workers=1)
    assert_same(got, torch.stack([POINTS[n % 40][0] for n in range(96)]))
