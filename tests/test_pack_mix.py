"""tpuloop.Pack and tpuloop.Mix."""

import collections
import math
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from harness import HF, assert_same_run, cli, fit, isolated, job, losses, on_ranks, rows
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuloop
from tpuloop import Mix, Pack

pytestmark = pytest.mark.core


def documents(lengths):
    """Each token tells its document and its place."""
    return [{"input_ids": [1000 * (n + 1) + k for k in range(m)]} for n, m in enumerate(lengths)]


def pieces(row):
    starts = (row["position_ids"] == 0).nonzero().flatten()
    parts = (row[name].tensor_split(starts[1:]) for name in ("input_ids", "labels", "position_ids"))
    return [[part.tolist() for part in piece] for piece in zip(*parts, strict=True)]


@settings(deadline=None, max_examples=150)
@given(st.lists(st.integers(0, 40), min_size=1).filter(any), st.integers(2, 17))
def test_every_token_is_in_one_row_and_only_long_documents_are_split(lengths, length):
    found = []
    for row in Pack(documents(lengths), length):
        assert all(value.shape == (length,) for value in row.values())
        for ids, labels, positions in pieces(row):
            assert positions == list(range(len(ids)))
            assert labels == [-100] + [token or -100 for token in ids[1:]]
            found += [ids] if ids[0] else []
    whole = [each["input_ids"] for each in documents(lengths)]
    cut = [ids[start : start + length] for ids in whole for start in range(0, len(ids), length)]
    assert sorted(found) == cut


def test_the_orders_are_part_of_the_format():
    packed = Pack(documents([3, 9, 2, 5, 1, 4, 4, 7]), 8)
    firsts = [[ids[0] for ids, _, _ in pieces(row)] for row in packed]
    assert firsts == [[1000, 4000], [2000], [2008, 8000], [3000, 5000, 0], [6000, 7000]]
    assert "".join(Mix([list("abcd"), list("XY")], [3, 4])) == "XYaXbYXcYd"


def test_a_million_documents_fill_their_rows_and_none_is_read():
    lengths = np.random.default_rng(0).lognormal(5.5, 1.1, 10**6).astype(int)
    packed = Pack(range(10**6), 2048, lengths)  # reading one would raise
    assert lengths.sum() / (len(packed) * 2048) > 0.999


def test_the_rows_of_a_long_document_convert_each_token_once():
    converted = []

    class Counted(list):
        def __getitem__(self, piece):
            converted.extend(part := super().__getitem__(piece))
            return part

    packed = Pack([{"input_ids": Counted(range(4000))}], 100)
    assert torch.cat([row["input_ids"] for row in packed]).tolist() == list(range(4000))
    assert 2 * 4000 <= len(converted) < 3 * 4000  # as tokens and as labels


def test_an_absurd_length_is_found_before_its_rows_are_planned():
    with pytest.raises(tpuloop.Error, match="document 1 has 1000000000000000 tokens, but it has 5"):
        Pack(documents([3, 5]), 8, [3, 10**15])


def test_own_labels_are_kept_from_arrays_and_tensors():
    ids = np.arange(1, 4, dtype=np.uint16)
    data = [{"input_ids": ids, "labels": [7, -100, 9]}, {"input_ids": torch.tensor([4, 5])}]
    assert Pack(data, 6)[0]["labels"].tolist() == [-100, -100, 9, -100, 5, -100]


@settings(deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=4))
def test_a_mix_has_its_shares_and_every_sample_in_the_shortest_epoch(sources):
    sizes, weights = zip(*sources, strict=True)
    mix = Mix([[(n, k) for k in range(size)] for n, size in enumerate(sizes)], weights)
    seen = collections.Counter(mix)
    assert len(mix) == max(-(-size * sum(weights) // weight) for size, weight in sources)
    for number, (size, weight) in enumerate(sources):
        times = [seen[number, k] for k in range(size)]
        assert min(times) >= 1 and max(times) - min(times) <= 1
        assert abs(sum(times) - len(mix) * weight / sum(weights)) < 1


def test_weights_count_as_written_and_by_name():
    assert len(Mix([range(7), range(3)], [0.7, 0.3])) == 10
    assert len(Mix([range(7), range(3)], np.array([0.7, 0.3]))) == 10
    assert len(Mix({"a": range(7), "b": range(3)}, {"b": 0.3, "a": 0.7})) == 10
    assert Mix([range(10**12), range(5)], [1, 1])[-1] == 10**12 - 1


DOCUMENTS = documents([3, 4])


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (
            lambda: Mix([[1], [2]], [1, 0]),
            "weight for dataset #1 should be a finite number above 0",
        ),
        (lambda: Mix([[1], [2]], [1, math.nan]), "above 0, not nan"),
        (lambda: Mix([[1], [2]], [1, "2"]), "above 0, not '2'"),
        (lambda: Mix([[1], [2]], [1]), "one weight for each dataset"),
        (lambda: Mix({"a": [1]}, {"b": 1}), "one weight for each dataset"),
        (lambda: Mix({"a": [1], "b": []}, [1, 1]), "dataset b is empty"),
        (lambda: Mix([iter([1])], [1]), "should have a length and samples by index"),
        (lambda: Mix([], []), "should be a list or a mapping"),
        (lambda: Pack([], 8), "is empty"),
        (lambda: Pack(DOCUMENTS, 0), "whole number from 2 on"),
        (lambda: Pack(DOCUMENTS, 8, [3]), "a number for each of its 2 documents"),
        (lambda: Pack(DOCUMENTS, 8, [3, -4]), "whole numbers from 0 on"),
        (lambda: Pack(DOCUMENTS, 8, [3, 5]), "document 1 has 5 tokens, but it has 4"),
        (lambda: Pack(["text"], 8), "document 0 should be a mapping with one list of input_ids"),
        (lambda: Pack([{"input_ids": [[1, 2]]}], 8), "one list of input_ids"),
        (lambda: Pack([{"input_ids": [1, 2], "labels": 1}], 8), "one label for each token"),
        (lambda: Pack([{"input_ids": [1, 0], "attention_mask": [1, 0]}], 8), "has padding"),
    ],
)
def test_bad_settings_are_refused_before_training(build, why):
    with pytest.raises(tpuloop.ConfigError, match=why):
        fit(data__train={"_target_": build})
    assert not Path("run").exists()


class Texts:
    def __init__(self, count, trace="read"):
        self.count, self.trace = count, trace

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with open(self.trace, "a") as file:
            print(index, file=file)
        return {"input_ids": [(index + k) % 11 for k in range(2 + index % 7)]}


class Model(jobs.TiedModel):
    def forward(self, input_ids, labels, position_ids):
        return super().forward(input_ids, labels)


def packed(count, **more):
    texts = {"_target_": "test_pack_mix.Texts", "count": count}
    return {"_target_": "tpuloop.Pack", "dataset": texts, "length": 8, **more}


TEXTS = {"model": {"_target_": "test_pack_mix.Model"}, "data__eval": None}


def test_with_lengths_a_resume_reads_no_old_document():
    train = packed(400, lengths=[2 + n % 7 for n in range(400)])
    fit("train.steps=3", data__train=train, **TEXTS)
    trained = set(Path("read").read_text().split()[65:])  # after the few that are checked
    Path("read").unlink()
    fit("train.steps=5", data__train=train, **TEXTS)
    again = Path("read").read_text().split()
    assert len(trained) >= 24 and 16 <= len(again) <= 64 and not trained & set(again)


def test_a_mix_of_packs_from_yaml_is_reported_and_resumes_on_any_layout():
    sources = {"long": packed(60), "short": packed(9)}
    train = {"_target_": "tpuloop.Mix", "datasets": sources, "weights": {"long": 3, "short": 1}}
    name = job(data__train=train, checkpoint__every_steps=4, **TEXTS)
    out = cli("train", name, "run_dir=straight").ok().out
    assert "Mix: long 74.5% (38 samples, 1x an epoch), short 25.5% (6 samples, 2.17x an" in out
    assert "Pack: 60 documents in 38 rows of 8 tokens" in out and "tokens/s" in out
    for run in ("run", "ranks"):
        assert cli("train", name, f"run_dir={run}", env={"FAULT": "kill step 6"}).code < 0
    cli("train", name, "data.workers=2").ok()
    assert_same_run("straight", "run")
    on_ranks(2, "train", name, "run_dir=ranks").ok()
    assert rows("ranks")[-1] == pytest.approx(rows()[-1], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "cpu") for family in ("llama", "gemma", "gpt2")),
        pytest.param("qwen", "xla", marks=pytest.mark.xla),
        pytest.param("llama", "tpu", marks=pytest.mark.torchtpu),
    ],
    indirect=["device"],
)
def test_a_transformers_model_scores_packed_documents_as_it_does_each_alone(family, device):
    def train():
        import contextlib
        import io

        import hf_jobs

        data = [{"input_ids": r["input_ids"][: 2 + n]} for n, r in enumerate(hf_jobs.rows(family))]
        build = lambda: hf_jobs.model(family, num_hidden_layers=1, initializer_range=0.5)  # noqa: E731
        sets = {"_target_": lambda: Pack(data, 20)}
        changes = {"data__train": sets, "data__eval": sets, "train__compile": "auto"}
        changes["data__batch_size"] = len(Pack(data, 20))
        with contextlib.redirect_stderr(io.StringIO()) as err:
            state = hf_jobs.fit(build, data, device=device, optimizer__lr=0.0, **changes)
        model = build().eval()
        model.load_state_dict(tpuloop.load("run")["model"])
        each = [torch.tensor([row["input_ids"]]) for row in data]
        total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in each)
        return state.metrics["eval/loss"], total / sum(i.numel() - 1 for i in each), err.getvalue()

    together, alone, said = isolated(train, env=HF)
    assert together == pytest.approx(alone, rel=2e-3 if device == "tpu" else 1e-5)
    assert rows()[0]["train/loss"] == pytest.approx(together, rel=1e-5) and "warning" not in said


def test_a_job_whose_documents_would_meet_is_refused_before_its_first_step():
    def attempts():
        import hf_jobs
        import transformers as tf

        data = Pack([{"input_ids": row["input_ids"]} for row in hf_jobs.rows("bert")], 20)
        bloom = tf.BloomConfig(vocab_size=50, hidden_size=16)
        hybrid = tf.Lfm2Config(
            **hf_jobs.DECODER, layer_types=["conv", "full_attention"], initializer_range=0.1
        )
        llama, tokenizer = lambda: hf_jobs.model("llama"), hf_jobs.tokenizer()
        for build, collate, why in [
            (lambda: tf.BloomForCausalLM(bloom), None, "BloomForCausalLM pred"),
            (lambda: tf.Lfm2ForCausalLM(hybrid), None, "Lfm2ForCausalLM predicts"),
            (lambda: tf.Lfm2ForCausalLM(hybrid).bfloat16(), None, "Lfm2ForCausalLM predicts"),
            (llama, tf.DataCollatorForSeq2Seq(tokenizer), "Remove data.collate"),
            (llama, tf.DataCollatorWithFlattening(), "Remove data.collate"),
            (Running, None, "Running predicts"),
        ]:
            node = collate and {"_target_": lambda collate=collate: collate}
            with pytest.raises(tpuloop.ConfigError, match=why):
                hf_jobs.fit(build, data, data__collate=node)
            assert not Path("run/checkpoints").exists()
        hf_jobs.fit(lambda: Running(leaks=False), data, run_dir="own")
        hf_jobs.fit(lambda: hf_jobs.model("mixtral").bfloat16(), data, run_dir="experts")

    class Running(torch.nn.Module):
        """A model of one's own, which gives no logits."""

        def __init__(self, leaks=True):
            super().__init__()
            self.table, self.leaks = torch.nn.Embedding(50, 50), leaks

        def forward(self, input_ids, labels, position_ids):
            logits = self.table(input_ids).cumsum(1) if self.leaks else self.table(input_ids)
            return {"loss": torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])}

    isolated(attempts, env=HF)


@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask", "loss_mask"])
def test_a_mask_of_what_is_scored_goes_into_the_labels(name):
    document = {"input_ids": [5, 6, 7, 8, 9], name: [0, 0, 1, 1, 1]}
    assert Pack([document], 5)[0]["labels"].tolist() == [-100, -100, 7, 8, 9]
    document["labels"] = [5, 6, 7, -100, 9]
    assert [row["labels"].tolist() for row in Pack([document], 3)] == [
        [-100, -100, 7],
        [-100, 9, -100],
    ]


def test_a_mask_that_pack_does_not_know_is_refused():
    with pytest.raises(tpuloop.ConfigError, match="has answer_mask, which Pack would drop"):
        Pack([{"input_ids": [5, 6], "answer_mask": [0, 1]}], 4)


def test_padded_rows_keep_their_prompts_unscored():
    def attempts():
        import hf_jobs
        import transformers as tf

        plain = hf_jobs.rows("llama", padded=False)
        masked = [{**row, "completion_mask": [0] * 5 + [1] * 3} for row in plain]
        labelled = [{**row, "labels": [-100] * 5 + row["labels"][5:]} for row in plain]
        for name, data in {"masked": masked, "labelled": labelled}.items():
            hf_jobs.fit(lambda: hf_jobs.model("llama"), data, run_dir=name)
        collate = {
            "_target_": lambda: tf.DataCollatorForLanguageModeling(hf_jobs.tokenizer(), False)
        }
        with pytest.raises(tpuloop.Error, match="replaces the samples' labels"):
            hf_jobs.fit(lambda: hf_jobs.model("llama"), labelled, data__collate=collate)

    isolated(attempts, env=HF)
    assert losses("masked") == losses("labelled")


@pytest.mark.parametrize(
    ("device", "packed"),
    [
        ("cpu", False),
        ("cpu", True),
        pytest.param("xla", True, marks=pytest.mark.xla),
        pytest.param("tpu", True, marks=pytest.mark.torchtpu),
    ],
    indirect=["device"],
)
def test_the_experts_balancing_loss_leaves_padding_out(device, packed):
    def train():
        import hf_jobs

        settings = {"num_local_experts": 4, "output_router_logits": True, "num_hidden_layers": 1}
        settings |= {"router_aux_loss_coef": 1.0, "initializer_range": 0.5}
        ids = torch.tensor([[3, 0, 9, 27, 4]])
        data = [{"input_ids": ids[0], "labels": ids[0]}]
        collate = None if packed else {"_target_": tpuloop.PadCollate, "lengths": [20]}
        hf_jobs.fit(
            lambda: hf_jobs.model("mixtral", **settings),
            Pack(data, 20) if packed else data,
            device=device,
            optimizer__lr=0.0,
            train__steps=1,
            data__batch_size=1,
            data__eval=None,
            data__collate=collate,
        )
        model = hf_jobs.model("mixtral", **settings)
        model.load_state_dict(tpuloop.load("run")["model"])
        return model(ids, labels=ids).loss.item()

    alone = isolated(train, env=HF)
    assert losses()[1] == pytest.approx(alone, rel=5e-3 if device == "tpu" else 1e-5)
