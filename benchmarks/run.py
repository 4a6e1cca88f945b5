"""Print the manual's table: python run.py [PART ...], where a part is a module beside this one."""

import importlib
import os
import sys
import tempfile

PARTS = (  # all but goodput, which takes hours
    "steps",
    "usual",
    "step_profile",
    "torchtpu",
    "checkpoints",
    "scale",
    "buckets",
    "agreement",
    "chats",
    "generation",
    "preferences",
    "relaunch",
)

if __name__ == "__main__":
    # The CPU device, and no questions to a cloud's metadata server.
    os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1")
    with tempfile.TemporaryDirectory() as os.environ["BENCH_SCRATCH"]:
        parts = sys.argv[1:] or PARTS
        results = [row for part in parts for row in importlib.import_module(part).measure()]

    print("\n| what | against | result | target | met |\n|---|---|---|---|---|")
    for what, against, value, relation, target in results:
        met = (
            ""
            if target is None
            else "yes"
            if (value >= target if relation == ">=" else value <= target)
            else "NO"
        )
        goal = "" if target is None else f"{relation} {target}"
        print(f"| {what} | {against} | {value:.3g}{'x' if against else ''} | {goal} | {met} |")
