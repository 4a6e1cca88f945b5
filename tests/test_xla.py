"""torch_xla's releases, and what SPMD must do with tensors that are spread over chips."""

import ast
import gc
import json
import operator
import os
import sys
from pathlib import Path

import jobs
import pytest
import torch
from harness import ROOT, Child, assert_same, assert_same_run, checkpoints, config, fit, isolated

import tpuloop

pytestmark = pytest.mark.xla
FOUR_CHIPS = {"CPU_NUM_DEVICES": 4}


def private_calls():
    """Each name that the private.py files take from torch_xla's private modules."""
    modules = {"_XLAC": "_XLAC", "tpu": "_internal.tpu", "pjrt": "_internal.pjrt"}
    return {
        f"{modules[node.value.id]}.{node.attr}"
        for path in (ROOT / "tpuloop/backends/xla").rglob("private.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules
    }


@pytest.mark.imports_xla
def test_a_torch_xla_that_does_not_fit_gets_the_version_message():
    def refusal():
        with pytest.raises(tpuloop.ConfigError, match="Install a pair that fits") as caught:
            fit("device=xla")
        return str(caught.value)

    def spoil(calls):
        with pytest.MonkeyPatch.context() as patch:
            Path("torch_xla.py").write_text("raise ImportError('_XLAC.so: undefined symbol: f')")
            patch.syspath_prepend(".")
            assert f"does not load with torch {torch.__version__}" in refusal()
        import torch_xla

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch_xla, "__version__", "2.7.0")
            assert "2.7.0 is older than 2.8" in refusal()
        assert all(operator.attrgetter(name)(torch_xla) for name in calls)
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(torch_xla._XLAC, "_replace_xla_tensor")
            assert "lacks _replace_xla_tensor" in refusal()

    assert len(private_calls()) > 25
    isolated(spoil, private_calls())
    assert not Path("run").exists()


@pytest.mark.imports_xla
def test_a_newer_torch_xla_trains_and_loses_only_what_it_lacks():
    def train():
        import torch_xla

        torch_xla.__version__ = "2.10.0"
        del torch_xla._XLAC._run_cached_graph
        fit("device=xla", "train.compile=true", "train.steps=2")
        from tpuloop.backends.xla import private

        listed = {f"_XLAC.{name}" for name in (private.FOR_TRAINING + private.FOR_REPLAY).split()}
        assert listed == {name for name in private_calls() if name.startswith("_XLAC")}

    assert Child(train).wait().ok().err.count("lacks _run_cached_graph, so the step will be") == 1


def test_a_tpu_is_given_few_graphs_ahead_unless_the_user_asks_for_more():
    def limits():
        from torch_xla._internal.tpu import TpuPlugin

        from tpuloop.backends import open_layout
        from tpuloop.distributed.group import Group

        found = []
        for _ in range(2):
            open_layout("xla", False, Group())
            found.append(TpuPlugin().client_create_options()["max_inflight_computations"])
            os.environ["XLA_TPU_MAX_INFLIGHT_COMPUTATIONS"] = "16"
        return found

    assert isolated(limits) == [2, 16]


def compiles():
    """Unlike the counter UncachedCompile, this has the programs that only gather shards."""
    import torch_xla.debug.metrics as met

    return met.metric_data("CompileTime")[0]


def many_kinds(model, batch):
    inputs, labels = batch
    logits = model(inputs)
    return {
        "logits": logits,
        "column": logits[:, 1],
        "half": inputs.bfloat16(),
        "positive": inputs > 0,
        "labels": labels,
        "hidden": model.blocks(inputs),
        "listed": list(logits),
    }


class Halved:
    """Holds half of what it saves, so its state_dict() is computed."""

    def __init__(self, half):
        self.half = half

    def state_dict(self):
        return {"whole": self.half * 2}

    def load_state_dict(self, state):
        self.half = state["whole"] / 2


class Summing(tpuloop.Engine):
    def setup(self):
        self.sum = self.state.track("sum", Halved(self.state.model.head.weight.detach() * 0))

    def after_step(self):
        self.sum.half = self.sum.half + self.state.model.head.weight.detach()


def test_no_chip_holds_the_whole_of_a_sharded_parameters_sums_or_state():
    changes = {"device": "xla", "parallel__shard": True, "model__width": 24, "scheduler": None}
    values = config(**changes, data__eval=None, train__accumulate=2, train__compile=True)

    def shardings(steps):
        for state in jobs.Job(values, f"train.steps={steps}").steps():
            shape = state.model.head.weight.shape
            live = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
            found = [jobs.is_sharded(t) for t in live if t.is_xla and t.shape == shape]
        return found

    # The weight, Adam's two moments and the sum of gradients: at a start, and after a resume.
    for found in isolated(lambda: [shardings(5), shardings(7)], env=FOUR_CHIPS):
        assert len(found) >= 4 and all(found), found


def test_sharded_tensors_are_scored_and_saved_from_their_shards():
    changes = {"device": "xla", "engine": None, "parallel__shard": True, "scheduler": None}
    values = config(**changes, model__width=8, data__eval=None, train__steps=3)
    points = jobs.Points(11, noise=0.0)

    def train():
        Summing(values, "run_dir=straight").fit()
        Summing(values, "train.steps=2").fit()
        engine = Summing(values)
        engine.fit()
        assert jobs.is_sharded(engine.sum.half)

        counts = []
        for _ in range(2):
            scores = engine.predict(points, lambda batch: many_kinds(engine.state.model, batch))
            counts.append(compiles())
        assert counts[0] == counts[1]
        assert "jax" not in Path("/proc/self/fd/2").read_text() and "jax" not in sys.modules
        return scores

    scores = isolated(train, env=FOUR_CHIPS)
    assert_same_run("straight", "run")
    stored = json.loads((checkpoints()[-1] / "manifest.json").read_text())["tensors"]["sum/whole"]
    assert stored["sharded"] and len(stored["slices"]) == 4

    model = jobs.Net(width=8).eval().requires_grad_(False)
    model.load_state_dict(tpuloop.load("run")["model"])
    expected = many_kinds(model, torch.utils.data.default_collate([points[n] for n in range(11)]))
    expected["half"] = expected["half"].float()
    assert_same(scores, expected, rtol=0, atol=1e-5)
