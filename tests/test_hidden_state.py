"""State that hides in a dataset, a collate function or a stream. Generators are exact."""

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
from harness import Child, all_gone, assert_same, config, rows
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
        self.state.ignore("seen")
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


def train(data, run="run", *, stop=None, hook=None, tracked=None, workers=0, kind=Job, **changes):
    engine = kind(config(run_dir=run, engine=None, data__workers=workers, **changes))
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
    assert "the tracked own changes" in said and "data.workers: 0" in said and "differs" not in said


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
def test_an_untracked_change_by_a_hook_is_used_and_a_resume_finds_that_it_is_lost(workers, capsys):
    def hook(data, step):
        data.level = int(step >= 7)

    got = train(Curriculum(), "straight", hook=hook, workers=workers, data__shuffle=False)
    assert_same(got, torch.stack([POINTS[n % 40][0] + (n >= 56) for n in range(96)]))
    assert capsys.readouterr().err == ""
    resumed(Curriculum, hook=hook, workers=workers)
    assert capsys.readouterr().err.count("the data differs") == 1


class Table(Shifted):
    def __init__(self, size):
        self.array, self.tensor = np.zeros(size), torch.zeros(size)
        self.rows = [{"shift": 0.0} for _ in range(size // 100)]

    def shift(self, index):
        Path(f"made by {multiprocessing.current_process().name}").touch()
        return float(self.array[index] + self.tensor[index]) + self.rows[index]["shift"]


def edit(data, step):
    if step == 1:
        data.array[9] = 1
    if step == 6:
        data.tensor.data[10] = 2
    if step == 10:
        data.rows[3]["shift"] = 4.0


@pytest.mark.parametrize("size", [4000, 500_000])
def test_workers_see_a_few_items_that_a_hook_edits_in_data_of_any_size(size, capsys):
    got = train(Table(size), hook=edit, workers=2, data__shuffle=False)
    shifts = {9: 1, 49: 1, 89: 1, 50: 2, 90: 2, 83: 4}
    assert_same(got, torch.stack([POINTS[n % 40][0] + shifts.get(n, 0) for n in range(96)]))
    assert not Path("made by MainProcess").exists() and capsys.readouterr().err == ""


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


class Fresh(Shifted):
    def shift(self, index):
        return np.random.default_rng().random() + random.Random().random()


SHARED_RNG = np.random.default_rng()


class Global(Shifted):
    def shift(self, index):
        return SHARED_RNG.random()


class Closed(Shifted):
    def __init__(self):
        rng = random.Random()
        self.shift = functools.partial(lambda scale, index: scale * rng.random(), 2)


def many():
    parts = [torch.utils.data.Subset(Noisy("torch"), [n % 40]) for n in range(300)]
    return torch.utils.data.ConcatDataset(parts)


@pytest.mark.parametrize(
    "make", [*(functools.partial(Noisy, kind) for kind in DRAWS), Late, Fresh, Global, Closed, many]
)
def test_the_datas_own_generators_follow_the_seed_with_any_workers(make, capsys):
    straight = train(make(), "straight", data__shuffle=False)
    assert_same(resumed(make, workers=2, data__shuffle=False), straight)
    assert len(set(straight[:, 0].tolist())) > 90 and capsys.readouterr().err == ""
    assert not train(make(), "other", data__shuffle=False, seed=1).equal(straight)


def test_a_tracked_datasets_generator_is_seeded_if_its_state_leaves_that_out():
    class Levelled(Noisy, Curriculum):
        state_dict, load_state_dict = Curriculum.state_dict, Curriculum.load_state_dict

    assert_same(resumed(Levelled, tracked=lambda data: data), train(Noisy(), "straight"))


def test_generators_that_are_built_alike_stay_paired_and_others_do_not():
    class Paired(Shifted):
        def __init__(self):
            self.image, self.mask, self.other = map(np.random.default_rng, (1, 1, 2))

        def shift(self, index):
            assert self.image.random() == self.mask.random() != self.other.random()
            return 0

    assert len(train(Paired(), workers=1)) == 96


class Mixes:
    rng = None

    def __call__(self, samples):
        self.rng = self.rng or np.random.default_rng(0)
        inputs, labels = default_collate(samples)
        return inputs * self.rng.random() + SHARED_RNG.random(), labels


@pytest.mark.parametrize("make", [lambda: POINTS, lambda: Draws("sample", 0)])
def test_a_collate_functions_generators_are_seeded(make, capsys):
    mixing = {"data__collate": {"_target_": Mixes}}
    straight = train(make(), "straight", **mixing)
    assert_same(resumed(make, workers=1, **mixing), straight)
    assert len(set(straight[:, 0].tolist())) == 96 and capsys.readouterr().err == ""


@pytest.mark.parametrize("make", [Noisy, lambda: Draws("sample", 0)])
def test_a_hook_may_draw_from_a_generator_that_the_data_has_too(make):
    class Shares(Job):
        def setup(self):
            super().setup()
            self.rng = self.data.rng

        def loss(self, batch):
            return super().loss((batch[0] + self.rng.random(), batch[1]))

    assert_same(resumed(make, kind=Shares, workers=1), train(make(), "straight", kind=Shares))


def test_a_counter_in_the_dataset_is_found_by_the_next_batch(capsys):
    resumed(Counts)
    assert capsys.readouterr().err.count("the data differs") == 1


class Harmless(Shifted):
    def __init__(self):
        self.idle, self.reseeded, self.seeded = random.Random(0), random.Random(), np.random
        self.cache, self.reads, self.shard, self.shared = {}, 0, None, multiprocessing.Value("i")

    def shift(self, index):
        self.reads += 1
        with self.shared.get_lock():  # or two workers could count as one
            self.shared.value += 1
        if self.shard != index // 10:
            self.shard = index // 10
        self.reseeded.seed(index)
        if index not in self.cache:
            self.cache[index] = self.reseeded.random() + self.shard
        return self.cache[index] + self.seeded.rand() + (self.idle is None)


@pytest.mark.parametrize("workers", [0, 2])
def test_caches_counts_and_reseeded_generators_are_harmless(workers, capsys):
    data = Harmless()
    straight = train(data, "straight", workers=workers)
    assert data.shared.value == 96
    assert_same(resumed(Harmless, workers=workers, hook=lambda data, _: data[0]), straight)
    assert "differs" not in capsys.readouterr().err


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
    out, err = capsys.readouterr()
    assert ("Replaying the stream" in out) == (how != "saved" and not workers) and err == ""


def test_a_stream_that_shuffles_in_place_is_exact_in_its_first_epoch_and_caught_later(capsys):
    make = functools.partial(Shuffles, "in place")
    assert_same(resumed(make, 2), train(make(), "straight"))
    assert capsys.readouterr().err == ""
    resumed(make, 7, run="later")
    assert "the data differs" in capsys.readouterr().err


class Draws(Shuffles):
    """Its generator has no seed, runs on from epoch to epoch, and is not in its state."""

    def __init__(self, how, seed=None):
        super().__init__(how)
        self.rng = np.random.default_rng(seed)

    def __iter__(self):
        rng = random.Random() if self.how == "fresh" else self.rng
        order = list(range(32))
        if self.how != "sample":
            rng.shuffle(order)
        for index in order[self.done :]:
            self.done += 1
            yield POINTS[index][0] + rng.random(), index % 3
        self.done = 0


class DrawsWithoutState(IterableDataset):
    def __init__(self, how):
        self.inner = Draws(how)

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize(
    ("kind", "how"),
    [(Draws, "sample"), (Draws, "order"), (Draws, "fresh"), (DrawsWithoutState, "order")],
)
def test_a_streams_own_generator_is_saved_with_its_place(kind, how, capsys):
    class Built(Job):
        def build_dataset(self, split):
            return kind(how)

    straight = train(None, "straight", kind=Built)
    launches = [(2, 1, 3), (7, 0, 3), (9, 1, None), (None, 0, 5)]
    got = [train(None, stop=n, workers=w, kind=Built, eval__every_steps=e) for n, w, e in launches]
    assert_same(torch.cat(got), straight)
    assert rows()[-1] == rows("straight")[-1] and "differs" not in capsys.readouterr().err
    assert len(set(straight[:, 0].tolist())) == 96


@pytest.mark.parametrize("how", ["sample", "order"])
def test_a_finished_stream_goes_on_exactly_and_is_read_again_only_if_it_must_be(how, capsys):
    class Built(Job):
        def build_dataset(self, split):
            return Draws(how) if split == "train" else None

    got = [train(None, kind=Built, train__steps=steps) for steps in (6, 12)]
    assert ("Replaying the stream" in capsys.readouterr().out) == (how == "order")
    assert_same(torch.cat(got), train(None, "straight", kind=Built))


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
