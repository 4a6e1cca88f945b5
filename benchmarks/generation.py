"""tpuloop.generate against model.generate: 64 new tokens for 4 prompts, on a 4-layer Llama."""

import json
import os
import statistics
import subprocess
import sys
import time

NEW, ROUNDS = 64, 7
THEIRS = {"dynamic": {}, "static": {"cache_implementation": "static", "disable_compile": True}}


def time_calls(device, ways):
    """For each way, the seconds and the compiles of each call. The ways take turns."""
    import torch
    import transformers

    import tpuloop
    from tpuloop.hf.training import adapt_to_tpu

    compiles = int
    if device == "xla":
        from tpuloop.backends.xla.private import compiles
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=1000, num_hidden_layers=4, eos_token_id=None, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval().to(device)
    if device != "cpu":
        adapt_to_tpu(model, device)  # or theirs would be slower still
    ids = torch.randint(1000, (4, 16)).to(device)
    mask = (torch.arange(16) >= torch.arange(4)[:, None]).long().to(device)
    positions = (torch.arange(16) - torch.arange(4)[:, None]).clamp(min=0)

    def sync(_, scores):
        """Without one at each token, XLA's graph grows, and a call takes over 10 minutes."""
        sys.modules["torch_xla"].sync()
        return scores

    def call(way):
        before, began = compiles(), time.perf_counter()
        if way == "ours":
            tpuloop.generate(model, ids, mask, NEW, eos_token_id=999)[0].cpu()
        else:
            options = {"eos_token_id": 999, "pad_token_id": 0, **THEIRS[way]}
            if device == "tpu":  # they would come from a cumsum, which the CPU plugin lacks
                options["position_ids"] = positions.to(device)
            options["logits_processor"] = [sync] if device == "xla" else []
            model.generate(ids, attention_mask=mask, max_new_tokens=NEW, **options).cpu()
        return time.perf_counter() - began, compiles() - before

    rounds = [[call(way) for way in ways] for _ in range(1 + ROUNDS)]
    return dict(zip(ways, zip(*rounds, strict=True), strict=True))


def apart(device, *ways):
    python, env = sys.executable, {**os.environ, "USE_TORCH_XLA": "0"}
    if device == "tpu":
        python, env["RIG_CHIPS"] = os.environ["TPULOOP_TORCHTPU_PYTHON"], "1"
    command = [python, __file__, device, *ways]
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=1800)
    return json.loads(done.stdout.splitlines()[-1])


def warm_speed(calls):
    ours = calls.pop("ours")
    pairs = (zip(theirs[1:], ours[1:], strict=True) for theirs in calls.values())
    return min(statistics.median(one[0] / other[0] for one, other in each) for each in pairs)


def measure():
    # On XLA a cache that grows compiles for every token, so the static one is their best.
    calls = apart("xla", "ours", "static")
    compiles, cold = (
        sum(count for _, count in calls["ours"]),
        calls["static"][0][0] / calls["ours"][0][0],
    )
    best = "model.generate"
    yield "compiles of generate on XLA", "", compiles, "<=", 4
    yield "its speed from a cold start", best, cold, ">=", 10
    yield "its speed once warm", best, warm_speed(calls), ">=", 3
    yield "its speed on TorchTPU", best, warm_speed(apart("tpu", "ours", "static")), ">=", 1
    yield "its speed on the CPU", best, warm_speed(apart("cpu", "ours", *THEIRS)), ">=", 1


if __name__ == "__main__":
    print(json.dumps(time_calls(sys.argv[1], sys.argv[2:])))
