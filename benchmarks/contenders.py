"""One trainer in one process: python contenders.py TRAINER WORKLOAD DEVICE.

It trains for as many steps as each line of its input asks, and answers with the seconds taken.
Everyone uses AdamW at a fixed rate, shuffles, and neither clips, evaluates nor saves. Only the
`usual` and `logged` ones log, every 30 steps.
"""

import functools
import itertools
import os
import random
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
import workloads
from torch.utils.data import DataLoader

ENDLESS, LOG_EVERY = 10**8, 30


class Turns:
    """Call it after each step. Between turns it waits, so that the others have the machine."""

    def __init__(self, device):
        self.device, self.left, self.began = device, 0, None
        self.answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # what the trainers print is not an answer

    def __call__(self):
        self.left -= 1
        if self.left > 0:
            return
        if self.device == "xla":
            import torch_xla

            torch_xla.sync(wait=True)
            torch_xla.core.xla_model.wait_device_ops()
        elif self.device == "tpu":
            torch.accelerator.synchronize()
        print(time.perf_counter() - (self.began or 0), file=self.answers)
        line = sys.stdin.readline()
        if not line:
            os._exit(0)
        self.left, self.began = int(line), time.perf_counter()


def loader(data, batch):
    return DataLoader(data, batch, shuffle=True, drop_last=True)


def hand_written(model, data, batch, device, turn, backend=None, logs=False):
    batches = loader(data, batch)
    if device == "xla":
        import torch_xla
        from torch_xla.distributed.parallel_loader import MpDeviceLoader

        batches = MpDeviceLoader(batches, torch_xla.device())
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), workloads.LR)
    forward = torch.compile(model, backend=backend) if backend else model
    steps = itertools.count(1)
    while True:
        for inputs, labels in batches:
            if device == "tpu":
                inputs, labels = (t.to(device, non_blocking=True) for t in (inputs, labels))
            optimizer.zero_grad()
            loss = F.cross_entropy(forward(inputs), labels)
            loss.backward()
            optimizer.step()
            if logs and next(steps) % LOG_EVERY == 0:
                if device == "xla":  # or the step would be computed twice
                    torch_xla.core.xla_model.add_step_closure(
                        lambda loss: print(loss.item()), [loss]
                    )
                else:
                    print(loss.item())
            del loss
            turn()


hand_logged = functools.partial(hand_written, logs=True)


def openxla(*arguments):
    hand_written(*arguments, backend="openxla")


def settings(model, data, batch, device, compiled):
    return {
        "run_dir": tempfile.mkdtemp(dir=os.environ.get("BENCH_SCRATCH")),
        "device": device,
        "model": {"_target_": lambda: model},
        "data": {"train": {"_target_": lambda: data}, "batch_size": batch, "workers": 0},
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": workloads.LR},
        "train": {"steps": ENDLESS, "compile": compiled},
        "log": {"every_steps": ENDLESS},
        "checkpoint": {"every_minutes": None},
        "parallel": {"timeout_s": ENDLESS},
    }


def tpuloop_plain(model, data, batch, device, turn, compiled=False):
    import tpuloop
    from tpuloop.distributed.control import Control

    agree = Control.agree

    def agree_after_turn(control):  # a public hook would add its seeding to what is measured
        turn()
        return agree(control)

    Control.agree = agree_after_turn
    tpuloop.Engine(settings(model, data, batch, device, compiled)).fit()


def tpuloop_compiled(*arguments):
    tpuloop_plain(*arguments, compiled=True)


def graph_alone(model, data, batch, device, turn):
    """XLA's own share of a replayed step: it runs the graph on its last outputs, and no more."""
    from tpuloop.backends.xla import private
    from tpuloop.backends.xla.replay import graph

    def for_ever(captured, work, device):
        given = work.state + private.on_device(work.inputs, device) + captured.constants
        while True:
            outputs = private.run_graph(captured.name, [given[slot] for slot in captured.slots])
            for number, output in zip(captured.changed, outputs, strict=False):
                given[number] = output
            turn()

    graph.Graph.replay = for_ever
    tpuloop_compiled(model, data, batch, device, lambda: None)


def usual_steps(model, data, batch, device, turn, compiled=True, workers=0):
    import tpuloop

    more = f"log.every_steps={LOG_EVERY}", f"data.workers={workers}"
    for _ in tpuloop.Engine(settings(model, data, batch, device, compiled), *more).steps():
        turn()


def usual_after_step(model, data, batch, device, turn, compiled=True):
    import tpuloop

    class Job(tpuloop.Engine):
        def after_step(self):
            turn()

    Job(settings(model, data, batch, device, compiled), f"log.every_steps={LOG_EVERY}").fit()


def usual_refused(model, *arguments):
    model.register_forward_pre_hook(lambda *_: random.random() and None)  # a draw on the host
    usual_steps(model, *arguments)


usual_fit = functools.partial(usual_after_step, compiled=False)
usual_traced = functools.partial(usual_steps, compiled=False)
workers_default, workers_0, workers_1, workers_2, workers_4 = (
    functools.partial(usual_steps, workers=count) for count in ("null", 0, 1, 2, 4)
)


def accelerate(model, data, batch, device, turn):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device == "cpu")
    assert accelerator.device.type == device, accelerator.device
    optimizer = torch.optim.AdamW(model.parameters(), workloads.LR)
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader(data, batch))
    while True:
        for inputs, labels in batches:
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(inputs), labels))
            optimizer.step()
            turn()


def trainer(model, data, batch, device, turn):
    import transformers

    class WithLoss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, inputs, labels):
            return {"loss": F.cross_entropy(self.model(inputs), labels)}

    class Timed(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            turn()

    def collate(samples):
        return dict(
            zip(["inputs", "labels"], torch.utils.data.default_collate(samples), strict=True)
        )

    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(dir=os.environ.get("BENCH_SCRATCH")),
        per_device_train_batch_size=batch,
        max_steps=ENDLESS,
        learning_rate=workloads.LR,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        max_grad_norm=0,
        logging_strategy="no",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        use_cpu=device == "cpu",
    )
    assert arguments.device.type == device, arguments.device
    trained, join = (model, None) if isinstance(data[0], dict) else (WithLoss(), collate)
    transformers.Trainer(trained, arguments, join, data, callbacks=[Timed()]).train()


def lightning(model, data, batch, device, turn):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, pair):
            return F.cross_entropy(self.model(pair[0]), pair[1])

        def on_train_batch_end(self, *_):
            turn()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), workloads.LR)

    lightning.Trainer(accelerator=device, max_steps=ENDLESS, barebones=True).fit(
        Module(), loader(data, batch)
    )


if __name__ == "__main__":
    name, workload, device = sys.argv[1:]
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    if device == "cpu":  # as on a machine without torch_xla
        os.environ["USE_TORCH_XLA"], sys.modules["torch_xla"] = "0", None
    globals()[name](*workloads.build(workload), device, Turns(device))
