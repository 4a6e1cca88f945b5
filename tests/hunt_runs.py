"""The two ways in which hunt.py trains a drawn job: with an engine, and with a plain loop."""

import contextlib
import math
import types

import hunt_menu as menu
import torch
import torch.nn.functional as F

import tpuloop

WARMUP_STEPS, FINAL_FACTOR = 3, 0.3


# The user's code, which both share


def act(run, hook):
    for habit in run.job.habits:
        if habit.hook == hook and habit.is_due(run):
            habit.act(run)


def new_optimizer(job, model):
    left_out = [habit.prepare(model) for habit in job.habits]
    return menu.new_optimizer(job.optimizer, *(m for m in model.children() if m not in left_out))


def own_loss(run, batch):
    """A mean and its weight. Where that is 0, the mean is NaN."""
    act(run, "loss")
    x, labels = batch
    logits = run.state.model(x)
    for habit in run.job.habits:
        logits = habit.logits(run, x, logits)
    if run.job.weights is None:
        return F.cross_entropy(logits, labels)
    weights = (labels + 1) * (labels != -100) / 2
    if run.job.weights == "classes":
        mean = F.cross_entropy(logits, labels, torch.arange(1, 4, device=x.device) / 2)
    else:
        mean = (F.cross_entropy(logits, labels, reduction="none") * weights).sum() / weights.sum()
    return {"loss": mean, "weight": weights.sum()}


# With an engine. It overrides only the hooks that its job needs, since the loop can tell.


class Preempted(Exception):
    pass


class Base(tpuloop.Engine):
    job: menu.Job
    launch: menu.Launch

    def build_dataset(self, split):
        job = self.job
        if split == "eval":
            samples = menu.Samples(menu.EVAL_LENGTH, job.ignored)
            return menu.Stream(samples) if job.data == "stream" else samples
        samples = menu.Samples(menu.TRAIN_LENGTH, job.ignored, job.noisy, job.generator)
        streams = {"stream": menu.Stream, "stateful stream": menu.StatefulStream}
        return streams[job.data](samples, job.order) if job.data in streams else samples

    def build_model(self):
        model = menu.Net(self.job)
        if self.job.init_from:  # which has the weights that the plain loop starts from
            torch.nn.init.zeros_(model.middle.weight)
        for habit in self.job.habits:
            habit.prepare(model)
        return model

    def build_optimizer(self, model):
        return new_optimizer(self.job, model)

    def build_scheduler(self, optimizer):
        name = self.job.scheduler
        if name == "WarmupDecay":
            return tpuloop.WarmupDecay(optimizer, WARMUP_STEPS, "linear", FINAL_FACTOR)
        return menu.TORCH_SCHEDULERS[name](optimizer, self.job.steps) if name else None

    def setup(self):
        for habit in self.job.habits:
            habit.setup(self)

    def stop_if_due(self):
        if self.state.step == self.launch.stop_at:
            if self.launch.abandoned:
                raise Preempted
            self.request_stop()

    def drive(self):
        with contextlib.suppress(Preempted):
            if self.launch.driver == "fit":
                self.fit()
                return
            with contextlib.closing(self.steps()) as steps:
                for _ in steps:
                    try:
                        self.stop_if_due()
                    except Preempted as kill:
                        steps.throw(kill)  # leaving the loop would save, which a kill does not


class OwnLoss:
    def loss(self, batch):
        return own_loss(self, batch)

    def metrics(self, batch):
        x, labels = batch
        logits = self.state.model(x)
        return {
            "loss": F.cross_entropy(logits, labels, reduction="none"),
            "accuracy": (logits.argmax(1) == labels).float(),
            "weight": (labels != -100).float(),
        }


class OwnUpdate:
    def update(self, batches):
        act(self, "update")
        for batch in batches:
            self.backward(self.loss(batch))
        for optimizer in menu.optimizers(self):
            self.optimizer_step(optimizer)


class BeforeOptimizerStep:
    def before_optimizer_step(self, optimizer):
        act(self, "before_optimizer_step")


class AfterStep:
    def after_step(self):
        act(self, "after_step")
        if self.launch.driver == "fit":
            self.stop_if_due()


def new_engine(job, launch, run_dir):
    wanted = {
        OwnLoss: job.own_loss,
        OwnUpdate: job.uses("update"),
        BeforeOptimizerStep: job.uses("before_optimizer_step"),
        AfterStep: job.uses("after_step") or (launch.driver == "fit" and launch.stop_at),
    }
    bases = *(mixin for mixin in wanted if wanted[mixin]), Base
    data = {"batch_size": menu.BATCH, "workers": launch.workers, "shuffle": job.shuffle}
    if job.collate:
        collate = {"_target_": menu.MixingCollate, "generator": job.generator}
        data |= {"collate": collate, "eval_collate": "default"}
    train = {name: getattr(job, name) for name in ("steps", "accumulate", "clip_norm", "compile")}
    config = {
        "run_dir": str(run_dir),
        "seed": job.seed,
        "device": job.device,
        "data": data,
        "train": train,
        "eval": {"every_steps": launch.eval_every, "batch_size": job.eval_batch},
        "checkpoint": {"every_steps": launch.save_every, "frozen": job.save_frozen},
        "log": {"every_steps": job.log_every},
    }
    if job.init_from:
        config["init_from"] = str(run_dir.with_name("first.pt"))
        torch.save(menu.Net(job).state_dict(), config["init_from"])
    return type("Drawn", bases, {"job": job, "launch": launch})(config)


# With plain PyTorch, on the CPU. Nothing below uses tpuloop.


class PlainWarmupDecay:
    def __init__(self, optimizer, steps):
        self.optimizer, self.steps, self.taken = optimizer, steps, -1
        self.base_lrs = [group["lr"] for group in optimizer.param_groups]
        self.step()

    def step(self):
        self.taken += 1
        done = (self.taken - WARMUP_STEPS) / (self.steps - WARMUP_STEPS)
        factor = (self.taken + 1) / WARMUP_STEPS if done < 0 else 1 - (1 - FINAL_FACTOR) * done
        # As under torch's schedulers, a group with no base rate keeps its own.
        for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=False):
            group["lr"] = base * factor


def keep_biased_variance(norm, inputs, _):
    """As torch_xla's BatchNorm does, with or without an engine. torch's keeps the unbiased one."""
    if norm.training:
        x = inputs[0].detach()
        norm.running_var.data -= norm.momentum * (x.var(0) - x.var(0, correction=0))


class PlainLoop:
    device = "cpu"

    def __init__(self, job):
        self.job, self.tracked, self.row = job, {}, {}
        model = menu.Net(job)
        if job.norm and job.device == "xla":
            model.norm.register_forward_hook(keep_biased_variance)
        optimizer, scheduler = new_optimizer(job, model), None
        if job.scheduler:
            schedulers = {"WarmupDecay": PlainWarmupDecay, **menu.TORCH_SCHEDULERS}
            scheduler = schedulers[job.scheduler](optimizer, job.steps)
        self.state = types.SimpleNamespace(
            step=0, model=model, optimizer=optimizer, scheduler=scheduler
        )
        self.state.track = self.tracked.setdefault
        for habit in job.habits:
            habit.setup(self)

    def log(self, **values):
        self.row |= {f"train/{name}": float(value) for name, value in values.items()}

    def train(self, eval_every):
        """Returns the final state and the rows of metrics."""
        job, state, rows = self.job, self.state, []
        samples = menu.Samples(menu.TRAIN_LENGTH, job.ignored)
        order = torch.arange(job.steps * menu.BATCH) % len(samples)
        for step, indices in enumerate(order.split(menu.BATCH), 1):
            self.row = {"step": step, "train/lr": state.optimizer.param_groups[0]["lr"]}
            self.update([samples[part] for part in indices.chunk(job.accumulate)])
            if state.scheduler:
                state.scheduler.step()
            state.step = step
            act(self, "after_step")
            if step % job.log_every == 0 or step == job.steps:
                rows.append(self.row)
            if step % (eval_every or math.inf) == 0 or step == job.steps:
                rows.append({"step": step, **self.evaluate()})
        objects = {"model": state.model, **self.tracked}
        return {name: each.state_dict() for name, each in objects.items()}, rows

    def update(self, batches):
        act(self, "update")
        weights, total = [self.weight(labels) for _, labels in batches], 0.0
        for batch, weight in zip(batches, weights, strict=True):
            mean = self.loss(batch)  # BatchNorm sees even a micro-batch of weight 0
            if weight:
                share = mean * (weight / sum(weights))
                share.backward()
                total += share.item()
        self.log(loss=total)
        for optimizer in menu.optimizers(self):
            act(self, "before_optimizer_step")
            if self.job.clip_norm:
                parameters = [p for group in optimizer.param_groups for p in group["params"]]
                norm = torch.nn.utils.clip_grad_norm_(parameters, self.job.clip_norm)
                suffix = "" if optimizer is self.state.optimizer else "_second"
                self.row[f"train/grad_norm{suffix}"] = norm.item()
            optimizer.step()
        for owner in (self.state.model, *menu.optimizers(self)):
            owner.zero_grad()

    def weight(self, labels):
        return sum(n + 1 if self.job.weights else 1 for n in labels.tolist() if n != -100)

    def loss(self, batch):
        if not self.job.own_loss:
            return F.cross_entropy(self.state.model(batch[0]), batch[1])
        result = own_loss(self, batch)
        return result["loss"] if self.job.weights else result

    @torch.no_grad()
    def evaluate(self):
        model, samples = self.state.model, menu.Samples(menu.EVAL_LENGTH, self.job.ignored)
        modes = {module: module.training for module in model.modules()}
        logits, labels = model.eval()(samples.inputs), samples.labels
        for module, training in modes.items():
            module.training = training
        return {
            "eval/loss": F.cross_entropy(logits, labels).item(),
            "eval/accuracy": (logits.argmax(1) == labels)[labels != -100].float().mean().item(),
            "eval/examples": len(samples),
        }
