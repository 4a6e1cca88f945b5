"""Direct preference optimization (Rafailov et al., 2023), on rows with `chosen` and `rejected`.

python dpo.py       # with dpo.yaml and your pairs.jsonl beside it
tpuloop export runs/dpo adapter

The reference is the model without its adapters, so there is no second copy to hold or to save.
"""

from pathlib import Path

import torch
import torch.nn.functional as F

import tpuloop


class Dpo(tpuloop.Engine):
    def setup(self):
        self.beta = self.config.params["beta"]
        if not hasattr(self.state.model, "disable_adapter"):
            raise tpuloop.ConfigError("the model needs PEFT's adapters: its base is the reference")

    def loss(self, batch):
        return {name: values.mean() for name, values in self.metrics(batch).items()}

    def metrics(self, batch):
        """A value for each pair."""
        if "chosen" not in batch or "attention_mask" in batch["chosen"]:
            raise tpuloop.ConfigError(
                "DPO needs rows with chosen and rejected, padded on the right"
            )
        # A pair's two rows stay side by side, and so on one chip.
        ids, labels = (
            torch.stack([batch["chosen"][name], batch["rejected"][name]], 1).flatten(0, 1)
            for name in ("input_ids", "labels")
        )
        model = self.state.model
        with torch.no_grad(), model.disable_adapter():
            reference = answer_logprobs(model, ids, labels)
        rewards = self.beta * (answer_logprobs(model, ids, labels) - reference)
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        margin = chosen - rejected
        return {"loss": -F.logsigmoid(margin), "margin": margin, "accuracy": (margin > 0).float()}


def answer_logprobs(model, ids, labels):
    """Of each row's scored tokens together. Padding is on the right, so it needs no mask."""
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1].float()
    losses = F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
    return -losses.view(len(ids), -1).sum(1)


if __name__ == "__main__":
    tpuloop.main(Dpo, Path(__file__).with_suffix(".yaml"))
