"""The menu from which hunt.py draws its jobs: what users do in their hooks, models and data.

A habit acts on a `run`, which is an engine or the plain loop. It uses only what both have.
"""

import collections
import copy
import dataclasses
import functools
import itertools
import random

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

BATCH, TRAIN_LENGTH, EVAL_LENGTH = 8, 36, 11  # neither length is a whole number of batches
LAYERS = "body", "middle", "head"
FORWARDS = itertools.count()  # training passes that ran as Python, which a replayed one does not
GLOBAL_SCALE = 1.0  # each launch sets it back, as a new process would

# A large eps keeps a gradient that is only rounding noise from becoming a whole step.
OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.8},
    "Adam": {"lr": 0.02, "eps": 1e-3},
    "AdamW": {"lr": 0.02, "eps": 1e-3},
    "RMSprop": {"lr": 0.005, "eps": 1e-2},  # replay does not cover this one
}
TORCH_SCHEDULERS = {
    "StepLR": lambda optimizer, _: lr_scheduler.StepLR(optimizer, 5, 0.6),
    "CosineAnnealingLR": lambda optimizer, n: lr_scheduler.CosineAnnealingLR(optimizer, n + 4),
    "OneCycleLR": lambda optimizer, n: lr_scheduler.OneCycleLR(
        optimizer, optimizer.defaults["lr"], n + 4, div_factor=4
    ),
}


class Net(nn.Module):
    def __init__(self, job):
        super().__init__()
        # torch_xla has no backward pass for BatchNorm in eval mode, so there it needs no gradient.
        self.norm_first = job.device == "xla" and any(type(h) is ChangeMode for h in job.habits)
        self.body = nn.Linear(6, 8, bias=not job.norm)
        norm = nn.BatchNorm1d(6 if self.norm_first else 8, eps=1e-2, affine=not self.norm_first)
        self.norm = norm if job.norm else nn.Identity()
        self.dropout = nn.Dropout(0.25 if job.dropout else 0.0)
        self.middle = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)
        self.temperature = 1.0
        generator = torch.Generator().manual_seed(job.seed)
        for layer in (self.body, self.middle, self.head):
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -0.5, 0.5, generator=generator)

    def forward(self, x):
        if torch.is_grad_enabled():
            next(FORWARDS)
        x = self.body(self.norm(x)) if self.norm_first else self.norm(self.body(x))
        x = self.middle(self.dropout(x.tanh()))
        return self.head(x.tanh()) / self.temperature


GENERATORS = {  # how to make one, and how to draw from it
    "numpy": (lambda: np.random.default_rng(1), lambda g: g.random()),
    "unseeded": (lambda: np.random.default_rng(), lambda g: g.random()),
    "torch": (torch.Generator, lambda g: torch.rand((), generator=g).item()),
    "random": (lambda: random.Random(1), lambda g: g.random()),
}


class Noise:
    """Numbers from a generator of its own."""

    def __init__(self, kind):
        make, self.draw = GENERATORS[kind]
        self.generator = make()

    def __call__(self):
        return self.draw(self.generator)


class Samples(torch.utils.data.Dataset):
    """With `ignored`, some micro-batches have no scored label, but every step has one."""

    def __init__(self, length, ignored, noisy=False, generator=None):
        self.inputs = torch.randn(length, 6, generator=torch.Generator().manual_seed(length))
        self.labels = self.inputs[:, :3].argmax(1)
        if ignored:
            self.labels[torch.arange(length) % 12 < 5] = -100
        self.noisy, self.noise = noisy, generator and Noise(generator)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        x = self.inputs[index]
        if self.noisy:
            x = x + 0.1 * (torch.randn(6) + float(np.random.randn()) + random.random())
        return x + (0.1 * self.noise() if self.noise else 0), self.labels[index]


class Stream(torch.utils.data.IterableDataset):
    """It may draw each epoch's order, from `random` or from a generator of its own."""

    def __init__(self, samples, order=None):
        self.samples, self.shuffles = samples, order is not None
        self.noise = Noise(order) if order in GENERATORS else None

    def order(self):
        order = list(range(len(self.samples)))
        if self.shuffles:
            random.Random((self.noise or random.random)()).shuffle(order)
        return order

    def __iter__(self):
        return (self.samples[index] for index in self.order())


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        order = self.order()
        while self.position < len(order):
            self.position += 1
            yield self.samples[order[self.position - 1]]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class MixingCollate:
    def __init__(self, generator):
        self.noise = Noise(generator) if generator else random.random

    def __call__(self, samples):
        x, labels = torch.utils.data.default_collate(samples)
        return x.lerp(x[torch.randperm(len(x))], 0.3 * self.noise()), labels


class Knob:
    """A number or a tensor, to be tracked."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        saved = state["value"]
        self.value = saved.to(self.value.device) if torch.is_tensor(saved) else saved


@dataclasses.dataclass(frozen=True)
class Habit:
    """Something that a user's code does in `hook`: in step `at` alone, or in every step."""

    way: str
    hook: str
    at: int | None
    layer: str

    ways = ("",)
    hooks = "after_step", "before_optimizer_step", "update", "loss"
    timings = "once", "always"
    needs = ()  # fields of the job that must be true for the habit to matter

    may_be_refused = False  # by a tpuloop.Error, in the step in which it first acts
    warning = None  # what the run must say of a habit that is a mistake in itself

    def prepare(self, model):
        """Changes the new model, and returns a layer that the optimizer must leave out, if any."""

    def setup(self, run):
        pass

    def act(self, run):
        pass

    def logits(self, run, x, logits):
        """What the job's own loss reads. Only a habit that needs "own_loss" is asked."""
        return logits

    def of(self, run):
        return getattr(run.state.model, self.layer)

    def step(self, run):
        """The step under way, counted from 1."""
        return run.state.step + (self.hook != "after_step")

    def is_due(self, run):
        # Reading the step inside a step rules out replay, so a habit of every step does not.
        return self.at is None or self.at == self.step(run)


class ChangeWeights(Habit):
    ways = "in place", "through data", "new data", "load_state_dict"

    def act(self, run):
        layer = self.of(run)
        if self.way == "in place":
            with torch.no_grad():
                layer.weight.mul_(0.9)
        elif self.way == "through data":
            layer.weight.data.mul_(0.9)
        elif self.way == "new data":
            layer.weight.data = layer.weight.data * 0.9
        else:
            layer.load_state_dict({k: v * 0.9 for k, v in layer.state_dict().items()})


class Replace(Habit):
    """Puts new parameters of the same shape in the model, and in the optimizer."""

    ways = "parameter", "layer"
    hooks = "after_step", "update"

    def act(self, run):
        layer = self.of(run)
        before = list(layer.parameters())
        if self.way == "layer":
            layer = copy.deepcopy(layer)
            setattr(run.state.model, self.layer, layer)
        layer.weight = nn.Parameter(layer.weight.detach() * 0.9, layer.weight.requires_grad)
        self.tell_optimizers(run, dict(zip(before, layer.parameters(), strict=True)))

    def tell_optimizers(self, run, successors):
        for optimizer in optimizers(run):
            for group in optimizer.param_groups:
                group["params"] = [successors.get(each, each) for each in group["params"]]
            for old, new in successors.items():
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)


class ReplaceAndForgetState(Replace):
    def tell_optimizers(self, run, successors):
        for optimizer in optimizers(run):
            for old in successors:
                optimizer.state.pop(old, None)
        super().tell_optimizers(run, successors)


class ReplaceInTheModelAlone(Replace):
    """The optimizer keeps the old parameters, which no module of State holds any more."""

    may_be_refused = True
    warning = "holds parameters that are no longer in the model"

    def tell_optimizers(self, run, successors):
        pass


class Freeze(Habit):
    ways = "freeze", "unfreeze"

    def prepare(self, model):
        getattr(model, self.layer).requires_grad_(self.way == "freeze")

    def act(self, run):
        changed = self.at is not None or self.step(run) % 8 >= 4
        self.of(run).requires_grad_(changed == (self.way == "unfreeze"))


class ChangeMode(Habit):
    ways = "norm", "model"
    needs = ("norm",)

    def act(self, run):
        module = run.state.model.norm if self.way == "norm" else run.state.model
        module.train(self.at is None and self.step(run) % 8 < 4)


class AddGroup(Habit):
    ways = "unfrozen", "left out", "scheduled"
    hooks = "after_step", "update"
    timings = ("once",)

    def prepare(self, model):
        if self.way == "unfrozen":
            model.body.requires_grad_(False)
        return model.body

    def act(self, run):
        parameters = list(run.state.model.body.requires_grad_(True).parameters())
        run.state.optimizer.add_param_group({"params": parameters, "lr": 0.01})
        if self.way == "scheduled" and run.state.scheduler:
            run.state.scheduler.base_lrs.append(0.01)


class ChangeRate(Habit):
    ways = "lr", "base_lrs", "weight_decay"

    def act(self, run):
        factor, scheduler = 0.5 if self.at else 0.93, run.state.scheduler
        if self.way == "base_lrs" and scheduler:
            scheduler.base_lrs = [rate * factor for rate in scheduler.base_lrs]
            return
        for group in run.state.optimizer.param_groups:
            if self.way == "weight_decay":
                group["weight_decay"] += (1 - factor) / 4
            else:
                group["lr"] *= factor


class TrackedValue(Habit):
    ways = "number", "host tensor", "device tensor", "new device tensor"
    needs = ("own_loss",)

    def setup(self, run):
        device = "cpu" if self.way == "host tensor" else run.device
        value = 1.5 if self.way == "number" else torch.tensor(1.5).to(device)
        run.knob = run.state.track("knob", Knob(value))

    def act(self, run):
        if self.way == "new device tensor":
            run.knob.value = run.knob.value * 0.95
        else:
            run.knob.value *= 0.95

    def logits(self, run, x, logits):
        return logits * run.knob.value


class Temperature(Habit):
    def act(self, run):
        run.state.model.temperature *= 1.05


class DropoutRate(Habit):
    needs = ("dropout",)

    def act(self, run):
        run.state.model.dropout.p *= 0.5 if self.at else 0.9


class Anneal(Habit):
    """An attribute that each step works out from its number, before it reads it."""

    hooks = "update", "loss"
    timings = ("always",)
    needs = ("own_loss",)

    def setup(self, run):
        run.sharpness = 1.0

    def act(self, run):
        run.sharpness = 1 + self.step(run) / 16

    def logits(self, run, x, logits):
        return logits * run.sharpness


class AnnealForTheNextStep(Anneal):
    hooks = ("after_step",)
    timings = Habit.timings


@dataclasses.dataclass
class Meter:
    total: float = 0.0


class OnTheEngine(Habit):
    """A value that is not tracked, and that `act` moves on from what it was."""

    ways = "number", "new flag", "set", "deque", "object", "new object", "generator", "tensor"
    needs = ("own_loss",)

    def setup(self, run):
        first = {
            "number": 0.0,
            "set": set(),
            "deque": collections.deque(maxlen=3),
            "object": Meter(),
            "generator": (random.Random(1), []),
            "tensor": torch.zeros(2).to(run.device),
        }
        if self.way in first:
            run.value = first[self.way]

    def act(self, run):
        if self.way in ("number", "tensor"):
            run.value += 0.05
        elif self.way == "new flag":
            run.value = True
        elif self.way == "set":
            run.value.add(f"item {len(run.value)}")
        elif self.way == "deque":
            run.value.append(0.02 + sum(run.value) / 4)
        elif self.way == "object":
            run.value.total += 0.05
        elif self.way == "new object":
            run.value = Meter(getattr(run, "value", Meter()).total + 0.05)
        else:
            run.value[1].append(run.value[0].random() / 10)

    def logits(self, run, x, logits):
        number = {
            "set": lambda items: len(items) / 20,
            "deque": sum,
            "object": lambda meter: meter.total,
            "new object": lambda meter: meter.total,
            "generator": lambda pair: sum(pair[1]),
            "tensor": torch.mean,
        }.get(self.way, float)
        return logits * (1 + number(run.value)) if hasattr(run, "value") else logits


class InAGlobal(Habit):
    """No resume restores this. It must be caught if a kill has left a row that differs."""

    hooks = ("after_step",)
    needs = ("own_loss",)

    def setup(self, run):
        global GLOBAL_SCALE
        GLOBAL_SCALE = 1.0

    def act(self, run):
        global GLOBAL_SCALE
        GLOBAL_SCALE *= 1.05

    def logits(self, run, x, logits):
        return logits * GLOBAL_SCALE


class UnreadCounter(Habit):
    def setup(self, run):
        run.calls = 0

    def act(self, run):
        run.calls += 1


class WrapStep(Habit):
    ways = "wrapper", "hook"
    hooks = ("setup",)
    timings = ("always",)

    def setup(self, run):
        optimizer, step = run.state.optimizer, run.state.optimizer.step

        @torch.no_grad()
        def shrink(*_):
            self.of(run).weight.mul_(0.97)

        @functools.wraps(step)
        def step_and_shrink():
            step()
            shrink()

        if self.way == "hook":
            optimizer.register_step_post_hook(shrink)
        else:
            optimizer.step = step_and_shrink


class Average(Habit):
    ways = "in place", "through data", "AveragedModel"
    hooks = "after_step", "update"

    def setup(self, run):
        make = swa_utils.AveragedModel if self.way == "AveragedModel" else copy.deepcopy
        run.ema = run.state.track("ema", make(run.state.model).requires_grad_(False).eval())

    @torch.no_grad()
    def act(self, run):
        if self.way == "AveragedModel":
            run.ema.update_parameters(run.state.model)
            return
        for mean, weight in zip(run.ema.parameters(), run.state.model.parameters(), strict=True):
            (mean.data if self.way == "through data" else mean).lerp_(weight, 0.3)


class Teacher(Average):
    needs = ("own_loss",)

    def logits(self, run, x, logits):
        with torch.no_grad():
            taught = run.ema(x)
        return logits + 0.5 * taught


class UntrackedTeacher(Teacher):
    def setup(self, run):
        make = swa_utils.AveragedModel if self.way == "AveragedModel" else copy.deepcopy
        run.ema = make(run.state.model).requires_grad_(False).eval()


class Reference(UntrackedTeacher):
    """A copy of the weights of init_from."""

    ways = ("copy",)
    needs = "own_loss", "init_from"

    def act(self, run):
        pass


class SecondOptimizer(Habit):
    ways = "SGD", "Adam"
    hooks = ("update",)
    timings = ("always",)

    def prepare(self, model):
        return model.head

    def setup(self, run):
        run.second = run.state.track("second", new_optimizer(self.way, run.state.model.head))


class ClampGradients(Habit):
    hooks = ("before_optimizer_step",)

    def act(self, run):
        if (gradient := self.of(run).weight.grad) is not None:
            gradient.clamp_(-0.03, 0.03)


class Log(Habit):
    ways = "constant", "rate", "tensor"

    def act(self, run):
        if self.way == "tensor":
            run.log(extra=self.of(run).weight.detach().square().sum())
        else:
            run.log(extra=run.state.optimizer.param_groups[0]["lr"] if self.way == "rate" else 0.5)


# A job has at most one habit from each line.
MENU = [
    [ChangeWeights],
    [Replace, ReplaceAndForgetState, ReplaceInTheModelAlone],
    [Freeze],
    [ChangeMode],
    [AddGroup],
    [ChangeRate],
    [TrackedValue],
    [Temperature, DropoutRate],
    [Anneal, AnnealForTheNextStep],
    [OnTheEngine],
    [OnTheEngine, InAGlobal],
    [UnreadCounter],
    [WrapStep],
    [Average, Teacher, UntrackedTeacher, Reference],
    [SecondOptimizer, ClampGradients],
    [Log],
]


def new_optimizer(name, *layers):
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    return getattr(torch.optim, name)(parameters, **OPTIMIZERS[name])


def optimizers(run):
    return [run.state.optimizer, *([run.second] if hasattr(run, "second") else [])]


@dataclasses.dataclass(frozen=True)
class Launch:
    stop_at: int | None  # None for the one that finishes
    abandoned: bool  # it ends without a save, so the steps since the last are done again
    driver: str
    workers: int
    eval_every: int | None
    save_every: int | None


@dataclasses.dataclass
class Job:
    seed: int
    device: str
    steps: int
    compile: bool
    optimizer: str
    scheduler: str | None
    clip_norm: float | None
    accumulate: int
    norm: bool
    dropout: bool
    data: str
    shuffle: bool
    noisy: bool
    collate: bool
    generator: str | None  # the kind that the dataset and the collate function have of their own
    order: str | None  # where a stream draws its order from
    init_from: bool
    ignored: bool
    own_loss: bool
    weights: str | None  # of its own loss
    eval_batch: int
    log_every: int
    save_frozen: bool
    habits: list[Habit]
    launches: list[Launch]

    @property
    def is_random(self):
        return (
            self.dropout
            or self.shuffle
            or self.noisy
            or self.collate
            or self.generator
            or self.order
        )

    def uses(self, hook):
        return any(habit.hook == hook for habit in self.habits)


def draw(seed, device):
    chance = random.Random(seed)
    pick = chance.choice

    def odds(share):
        return chance.random() < share

    # Replay needs a few steps to begin, and torch.compile on the CPU is too slow to draw.
    xla = device == "xla"
    steps = chance.randint(12 if xla else 8, 14)
    habits = [
        draw_habit(chance, line, steps) for line in chance.sample(MENU, pick([1, 2, 2, 3, 4]))
    ]
    habits = list({type(habit): habit for habit in habits}.values())
    needs = {need for habit in habits for need in habit.needs}
    schedulers = [None, None, "WarmupDecay", "WarmupDecay", *TORCH_SCHEDULERS]
    if any(isinstance(habit, AddGroup) for habit in habits):
        schedulers.remove("OneCycleLR")  # torch's own fails on a new group
    randomness = 0.6 if odds(0.3) else 0
    data, ignored = pick(["indexed"] * 4 + ["stream", "stateful stream"]), odds(0.3)
    own_loss = odds(0.25) or "own_loss" in needs or any(habit.hook == "loss" for habit in habits)
    weights = pick(["classes", "samples"] + [None] * (not ignored))
    return Job(
        seed=seed,
        device=device,
        steps=steps,
        compile=odds(0.9) and xla,
        optimizer=pick(["SGD", "Adam", "AdamW"] * 3 + ["RMSprop"]),
        scheduler=pick(schedulers),
        clip_norm=pick([None, 0.5]),
        accumulate=pick([1, 1, 2]),
        norm=odds(0.25) or "norm" in needs,
        dropout=odds(randomness) or "dropout" in needs,
        data=data,
        shuffle=odds(randomness) and data == "indexed",
        noisy=odds(randomness),
        collate=odds(randomness),
        generator=pick(list(GENERATORS)) if odds(randomness) else None,
        order=pick(["global", *GENERATORS]) if data != "indexed" and odds(randomness) else None,
        init_from="init_from" in needs or odds(0.1),
        ignored=ignored,
        own_loss=own_loss,
        weights=weights if own_loss else None,
        eval_batch=pick([4, 8]),
        log_every=pick([1, 1, 1, 3]),
        save_frozen=odds(0.75),
        habits=habits,
        launches=draw_launches(chance, steps),
    )


def draw_habit(chance, kinds, steps):
    kind = chance.choice(kinds)
    # Mostly after_step: a step that asks for its own number is traced, and tests no replay.
    hook = chance.choices(kind.hooks, [6 if each == "after_step" else 1 for each in kind.hooks])[0]
    at = chance.randrange(1, steps) if chance.choice(kind.timings) == "once" else None
    return kind(chance.choice(kind.ways), hook, at, chance.choice(LAYERS))


def draw_launches(chance, steps):
    stops = sorted(chance.sample(range(1, steps), chance.choice([1, 1, 2, 3])))
    eval_intervals = chance.sample([None, 3, 4, 6], chance.choice([1, 2]))
    launches = []
    for stop_at in [*stops, None]:
        abandoned = stop_at is not None and chance.random() < 0.4
        saves = [max(1, stop_at - chance.randint(1, 3))] if abandoned else [None, None, 5, 7]
        launch = Launch(
            stop_at=stop_at,
            abandoned=abandoned,
            driver=chance.choice(["fit", "steps"]),
            workers=chance.choice([1, 2]) if chance.random() < 0.05 else 0,
            eval_every=chance.choice(eval_intervals),
            save_every=chance.choice(saves),
        )
        launches.append(launch)
    return launches
