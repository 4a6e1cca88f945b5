"""Unmodified Transformers models train on each device as they do on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from harness import HF, ON_TORCHTPU, ON_XLA, Child, assert_same, isolated, losses, rows, tpu_host

import tpuloop

ACCELERATORS = pytest.mark.parametrize("device", [ON_XLA, ON_TORCHTPU])


def output_of(work, device="cpu", **env):
    """All that `work(hf_jobs)` prints, in a process of its own."""

    def call():
        import hf_jobs

        work(hf_jobs)

    result = Child(call, {**HF, **(tpu_host() if device == "tpu" else {}), **env}).wait().ok()
    return result.out + result.err


def assert_moved_alike(run, reference, start, tolerance):
    """Each weight's change over the run, against the largest change of any."""
    trained, expected = (tpuloop.load(each)["model"] for each in (run, reference))
    moved = max((expected[name] - start[name]).abs().max() for name in start)
    assert moved > 1e-4
    assert_same(trained, expected, rtol=0, atol=tolerance * moved.item())


def untrained(jobs, build, data, **changes):
    optimizer = {"_target_": "torch.optim.SGD", "lr": 0.0}
    changes |= {"optimizer": optimizer, "train__steps": 1, "data__eval": None}
    jobs.fit(build, data, run_dir="start", **changes)


@ACCELERATORS
@pytest.mark.parametrize(
    ("family", "padded", "options"),
    [
        ("llama", True, {}),
        ("qwen", False, {"use_cache": False}),
        ("gemma", True, {}),
        ("gpt2", False, {}),
        ("bert", True, {}),
        ("t5", True, {"num_decoder_layers": 1}),
        ("vit", False, {}),
    ],
)
def test_a_family_trains_in_bf16_in_one_graph(device, family, padded, options):
    def train(jobs):
        job = lambda: jobs.model(family, num_hidden_layers=1, **options), jobs.rows(family, padded)
        changes = {"data__eval": None, "train__steps": 5, "log__every_steps": 5}
        changes["optimizer"] = {"_target_": "torch.optim.SGD", "lr": 0.01}
        untrained(jobs, *job)
        jobs.fit(*job, run_dir="cpu", **changes)
        jobs.fit(*job, device=device, train__precision="bf16", train__compile=True, **changes)
        if device == "tpu":
            assert not torch._dynamo.utils.counters["graph_break"]

    said = output_of(train, device)
    assert "warning" not in said and "train.compile:" not in said
    assert losses()[5] == pytest.approx(losses("cpu")[5], rel=0.02)
    assert_moved_alike("run", "cpu", tpuloop.load("start")["model"], 0.1)


@ACCELERATORS
def test_a_mixture_of_experts_trains_in_one_graph(device):
    def train(jobs):
        job = lambda: jobs.model("qwen-moe", num_hidden_layers=1), jobs.rows("llama", False)
        untrained(jobs, *job)
        changes = {"data__eval": None, "optimizer__lr": 0.01}
        jobs.fit(*job, run_dir="cpu", **changes)
        jobs.fit(*job, device=device, train__compile=True, **changes)

    said = output_of(train, device)
    assert said.count("warning:") == 1 and "each of the 3 experts runs on every token" in said
    assert_moved_alike("run", "cpu", tpuloop.load("start")["model"], 0.03)


@pytest.mark.xla
def test_a_read_inside_transformers_is_named_with_its_cure():
    def train(jobs):
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        build = lambda: jobs.model("llama", num_hidden_layers=1, rope_parameters=rope)  # noqa: E731
        jobs.fit(build, jobs.rows("llama", False), device="xla", data__eval=None)

    said = output_of(train)
    assert "modeling_rope_utils.py, line" in said and "rope_type to default" in said


@ACCELERATORS
@pytest.mark.parametrize("how", ["setting", "while building", "in setup"])
def test_recomputed_layers_give_adapters_their_gradients(device, how):
    def train(jobs):
        def build():
            model = jobs.lora(jobs.model("llama"), init_lora_weights=False)
            if how == "while building":
                model.gradient_checkpointing_enable()
            return model

        calls = []

        class Job(tpuloop.Engine):
            def setup(self):
                if how == "in setup":
                    self.state.model.gradient_checkpointing_enable()
                mlp = self.state.model.get_base_model().model.layers[0].mlp
                mlp.register_forward_pre_hook(lambda *_: calls.append(1))

        data, changes = jobs.rows("llama", False), {"data__eval": None, "train__steps": 2}
        plain = lambda: jobs.lora(jobs.model("llama"), init_lora_weights=False)  # noqa: E731
        untrained(jobs, plain, data)
        jobs.fit(plain, data, run_dir="cpu", **changes)
        changes |= {"train__recompute": how == "setting", "device": device}
        Job(jobs.settings(build, data, **changes)).fit()
        assert len(calls) == 4

    assert "warning:" not in output_of(train, device)
    assert_moved_alike("run", "cpu", tpuloop.load("start")["model"], 0.03)


@pytest.mark.xla
@pytest.mark.parametrize(("family", "padded"), [("llama", False), ("t5", True)])
def test_long_sequences_go_in_blocks_and_are_replayed_in_shards(family, padded):
    def train(jobs):

        from tpuloop.hf import patches

        patches.BLOCK = 5
        job, changes = (lambda: jobs.model(family), jobs.rows(family, padded)), {"data__eval": None}
        untrained(jobs, *job)
        jobs.fit(*job, run_dir="cpu", **changes)
        changes |= {"device": "xla", "train__compile": True, "parallel__shard": True}
        jobs.fit(*job, train__recompute=True, **changes)

    assert "warning" not in output_of(train, CPU_NUM_DEVICES=2)
    assert_moved_alike("run", "cpu", tpuloop.load("start")["model"], 1e-4)


@pytest.mark.xla
def test_the_graph_of_a_long_sequence_has_neither_all_scores_nor_all_logits():
    def shapes(jobs):
        import torch_xla

        from tpuloop.hf import training as hf

        ids = torch.ones(1, 1100, dtype=torch.long).to("xla")
        for recomputes in (False, True):
            model = jobs.model("llama", num_hidden_layers=1).to("xla")
            hf.prepare(model, "xla")
            assert not recomputes or hf.recompute_layers(model, "xla")
            model(input_ids=ids, labels=ids).loss.backward()
            graph = torch_xla._XLAC._get_xla_tensors_hlo([p.grad for p in model.parameters()])
            assert ("f32[1,2,1100,1100]" in graph) != recomputes
            assert ("f32[1100,50]" in graph or "f32[1,1100,50]" in graph) != recomputes

    output_of(shapes)


@pytest.mark.xla
def test_attention_with_mixed_types_runs_under_autocast_in_any_model():
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.project = torch.nn.Linear(4, 4)

        def forward(self, x):
            value = self.project(x)[:, None]
            turned = value * x.cos()[:, None]
            return F.scaled_dot_product_attention(turned, turned, value, is_causal=True).mean(
                (1, 2)
            )

    def train():
        from harness import fit

        data = [(torch.linspace(-n, 1, 12).view(3, 4), n % 4) for n in range(8)]
        job = {"engine": None, "model": {"_target_": Rotary}, "data__eval": None}
        job |= {"data__train": {"_target_": lambda: data}, "train__steps": 2}
        fit("run_dir=cpu", **job)
        fit("device=xla", "train.precision=bf16", **job)

    isolated(train)
    assert losses() == pytest.approx(losses("cpu"), rel=0.02)


@pytest.mark.parametrize("device", ["cpu", ON_XLA])
def test_flattened_documents_score_as_they_do_one_by_one(device):
    def train(jobs):
        import transformers

        data = [{"input_ids": row["input_ids"]} for row in jobs.rows("llama", device == "cpu")]
        alone = [{**row, "labels": row["input_ids"]} for row in data]
        pad = {"_target_": "tpuloop.PadCollate", "lengths": [8]}
        jobs.fit(lambda: jobs.model("llama"), alone, run_dir="cpu", data__collate=pad)
        changes = {"data__collate": {"_target_": transformers.DataCollatorWithFlattening}}
        changes |= {"device": device, "train__compile": "auto"}
        jobs.fit(lambda: jobs.model("llama"), data, **changes)

    assert "warning" not in output_of(train)
    assert losses() == pytest.approx(losses("cpu"), rel=1e-5)
    assert rows()[-1] == pytest.approx(rows("cpu")[-1], rel=1e-5)
    assert "eval/loss" in rows()[-1]


@pytest.mark.parametrize(
    ("label", "outputs", "criterion"),
    [
        (0.25, 1, F.mse_loss),
        ([1.0, 0.0, 1.0], 3, F.binary_cross_entropy_with_logits),
        ([1, 0, 0, 1, 0, 0, 1, 1], 8, F.binary_cross_entropy_with_logits),
    ],
)
def test_float_and_multi_label_targets_get_their_own_loss(label, outputs, criterion):
    def train(jobs):
        data = [{**jobs.rows("bert")[0], "label": label, "words": ["a"] * n} for n in range(4)]
        optimizer = {"_target_": "torch.optim.SGD", "lr": 0.0}
        state = jobs.fit(lambda: jobs.model("bert", num_labels=outputs), data, optimizer=optimizer)
        logits = state.model(torch.tensor([data[0]["input_ids"]])).logits
        expected = criterion(logits.flatten(), torch.tensor(label).flatten().float()).item()
        assert [losses()[1], state.metrics["eval/loss"]] == pytest.approx([expected] * 2, rel=1e-5)

    output_of(train)


@pytest.mark.parametrize(
    ("labels", "width"),
    [
        ([[1.0, 0.0, 0.5], [0.0, 0.0, 1.0]], 3),
        ([[1, 0, 1], [0, 0, 1]], 3),
        ([[1, 0], [0, 0, 1, 1]], 6),  # one for each token
        ([[7, 8, 1], [9, 4, 1]], 6),  # a translation
    ],
)
def test_pad_collate_leaves_multi_label_targets_alone(labels, width):
    samples = [{"input_ids": [5] * n, "labels": row} for n, row in zip((2, 4), labels, strict=True)]
    batch = tpuloop.PadCollate([6])(samples)
    assert batch["labels"].shape == (2, width)
    assert batch["labels"][0, : len(labels[0])].tolist() == labels[0]


def test_transformers_collators_get_no_text_and_text_labels_are_named():
    def train(jobs):
        import tokenizers

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0}, "pad"))
        tokenizer = jobs.tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
        collate = {"_target_": lambda: jobs.tf.DataCollatorWithPadding(tokenizer)}
        assert (
            jobs.fit(lambda: jobs.model("bert"), jobs.rows("bert"), data__collate=collate).step == 4
        )
        named = [{**row, "label": "pos"} for row in jobs.rows("bert")]
        with pytest.raises(tpuloop.Error, match="the labels are text, such as 'pos'"):
            jobs.fit(lambda: jobs.model("bert"), named, run_dir="named")

    output_of(train)


def test_an_own_loss_gets_lists_as_before_and_is_told_when_the_model_cannot_take_them():
    def train(jobs):
        class Job(tpuloop.Engine):
            def loss(self, batch):
                assert len(batch["input_ids"]) == 8 and len(batch["text"]) == 4
                return self.state.model(**batch).loss

        with pytest.raises(tpuloop.Error, match=r"input_ids is a list.*set data\.collate"):
            Job(jobs.settings(lambda: jobs.model("llama"), jobs.rows("llama", False))).fit()

    output_of(train)


@pytest.mark.parametrize("adapters", [False, True])
def test_only_trained_16_bit_weights_get_a_warning(adapters):
    def train(jobs):
        wrap = jobs.lora if adapters else lambda model: model
        jobs.fit(lambda: wrap(jobs.model("llama").bfloat16()), jobs.rows("llama"))

    said = output_of(train)
    assert ("trained as torch.bfloat16" in said and "dtype: float32" in said) != adapters
