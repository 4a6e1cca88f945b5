"""tpuloop.Chats: forms of rows, kinds of files, chat templates, and the cache of tokens."""

import csv
import datetime
import functools
import gzip
import json
import os
import pickle
import socket
from pathlib import Path
from unittest import mock

import pytest
from harness import HF, isolated

import tpuloop


def with_transformers(test):
    """Runs a test in a process that may import Transformers."""

    @functools.wraps(test)
    def run():
        isolated(test, env=HF)

    return run


def chats(source, template=None, length=500, **options):
    import hf_jobs

    tokenizer = hf_jobs.tokenizer() if template is None else hf_jobs.tokenizer(template)
    return tpuloop.Chats(source, tokenizer, length, **options)


def shown(dataset, side=None):
    """Each sample's text, with what is scored in square brackets."""
    texts = []
    for sample in dataset:
        sample = sample[side] if side else sample
        ids, labels = sample["input_ids"], sample["labels"]
        assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
        starts = [n for n in range(len(ids)) if not n or (labels[n] < 0) != (labels[n - 1] < 0)]
        runs = zip(starts, [*starts[1:], None], strict=True)
        parts = [(dataset.tokenizer.decode(ids[a:b]), labels[a] >= 0) for a, b in runs]
        texts.append("".join(f"[{text}]" if scored else text for text, scored in parts))
    return texts


def talk(*texts, **fields):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return {"messages": turns, **fields}


def write_lines(rows, name="chats.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def template(turn, opening="<assistant>", before=""):
    return (
        f"{before}{{% for m in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )


@with_transformers
def test_every_form_of_row_gives_the_same_tokens():
    system, question, answer = (
        {"role": "system", "content": "Be brief."},
        *talk("2+é\n\nx", "4")["messages"],
    )
    parts = [{"type": "text", "text": "2+é"}, {"type": "text", "text": "\n\nx"}]
    forms = [
        {"messages": [system, question, answer], "prompt": "unused", "id": 7},
        {"Messages": [{**system, "role": "Developer"}, {**question, "role": "USER"}, answer]},
        {"messages": json.dumps([system, {**question, "content": parts}, answer]), "tools": None},
        {
            "system": "Be brief.",
            "conversations": [
                {"from": "human", "value": "2+é\n\nx"},
                {"from": "gpt", "value": "4"},
            ],
        },
        {"system": "Be brief.", "instruction": "2+é", "input": "x", "output": 4, "text": "unused"},
        {"system": "Be brief.", "instruction": "2+é\n\nx", "input": float("nan"), "output": "4"},
        {"system": "Be brief.", "prompt": "2+é\n\nx", "completion": "4"},
        {"prompt": [system, question], "completion": [answer]},
        {"messages": [system, question], "response": "4"},
        {"system": "Be brief.", "instruction": "2+é", "question": "x", "answer": "4"},
    ]
    expected = "<system>Be brief.<end><user>2+é\n\nx<end><assistant>[4<end>]"
    assert shown(chats(forms)) == [expected] * len(forms)
    assert shown(chats([{"text": "Plain."}, {"text": "Ended.<end>"}])) == [
        "[Plain.<end>]",
        "[Ended.<end>]",
    ]
    assert shown(chats([{"prompt": "2+2=", "completion": "4"}], "")) == ["2+2=[4<end>]"]


@with_transformers
def test_only_the_answers_that_a_row_asks_for_are_scored():
    weighted, turns = talk("a", "b", "c", "d", "e"), talk("a", "b", "c", "d")["messages"]
    weighted["messages"][1]["weight"] = 0
    rows = [weighted, {"prompt": turns[:3], "completion": turns[3:]}]
    rows.append({"history": [["a", "b"]], "instruction": "c", "output": "d"})
    expected = "<user>a<end><assistant>b<end><user>c<end><assistant>[d<end>]"
    assert shown(chats(rows)) == [expected] * 3
    assert shown(chats([{"messages": turns[1:]}])) == [expected.removeprefix("<user>a<end>")]


@with_transformers
def test_a_preference_row_gives_both_sides():
    good, bad = (talk("a", "b", "c", last)["messages"] for last in ("yes", "no"))
    pairs = chats(
        [
            {"prompt": "a", "chosen": good, "rejected": bad, "messages": good},
            {"prompt": good[:3], "chosen": good[3:], "rejected": bad[3:]},
            {"prompt": good[:3], "chosen": "yes", "rejected": "no"},
        ]
    )
    prompt = "<user>a<end><assistant>b<end><user>c<end><assistant>"
    assert shown(pairs, "chosen") == [f"{prompt}[yes<end>]"] * 3
    assert shown(pairs, "rejected") == [f"{prompt}[no<end>]"] * 3


@with_transformers
def test_every_answer_is_scored_once_with_its_end_on_any_template():
    plain = "<{{ m.role }}>{{ m.content }}<end>"
    forgets = "{{ m.content if loop.last else m.content.split('/')[-1] }}"
    moves = "{{ 'S:' if loop.last and m.role == 'user' }}"
    cases = {
        template(plain): ["<user>a<end><assistant>[x/b<end>]<user>c<end><assistant>[y/d<end>]"],
        # Only the next role's token ends a turn.
        template("<{{ m.role }}>{{ m.content }}"): [
            "<user>a<assistant>[x/b<user>]c<assistant>[y/d<user>]"
        ],
        # No token ends a turn at all.
        template("{{ m.role }}: {{ m.content }};", "assistant:"): [
            "user: a;assistant:[ x/b;<end>]",
            "user: a;assistant: x/b;user: c;assistant:[ y/d;<end>]",
        ],
        # Earlier answers lose their reasoning.
        template(f"<{{{{ m.role }}}}>{forgets}<end>"): [
            "<user>a<end><assistant>[x/b<end>]",
            "<user>a<end><assistant>b<end><user>c<end><assistant>[y/d<end>]",
        ],
        # The last turn of a prompt gets more, which it lacks once it is answered.
        template(f"<{{{{ m.role }}}}>{moves}{{{{ m.content }}}}<end>"): [
            "<user>S:a<end><assistant>[x/b<end>]",
            "<user>a<end><assistant>x/b<end><user>S:c<end><assistant>[y/d<end>]",
        ],
        # A prompt opens a thought that the answers do not have.
        template(plain, "<assistant>think:"): [
            "<user>a<end><assistant>[x/b<end>]<user>c<end><assistant>[y/d<end>]"
        ],
        # It always asks for one more answer.
        template(plain, "") + "<assistant>": [
            "<user>a<end><assistant>[x/b<end>]<user>c<end><assistant>[y/d<end>]"
        ],
        # It takes only parts.
        template("<{{ m.role }}>{% for p in m.content %}{{ p.text }}{% endfor %}<end>"): [
            "<user>a<end><assistant>[x/b<end>]<user>c<end><assistant>[y/d<end>]"
        ],
    }
    for text, expected in cases.items():
        assert shown(chats([talk("a", "x/b", "c", "y/d")], text)) == expected, text


@with_transformers
def test_reasoning_that_a_template_would_drop_is_refused():
    drops = template("<{{ m.role }}>{{ m.content.split('</think>')[-1] }}<end>")
    with pytest.raises(tpuloop.ConfigError, match="leaves out content of turn 2"):
        chats([talk("a", "<think>why</think>b")], drops)
    row = talk("a", "b")
    row["messages"][1]["reasoning_content"] = "why"
    with pytest.raises(tpuloop.ConfigError, match="leaves out reasoning_content of turn 2"):
        chats([row])
    keeps = template("<{{ m.role }}>{{ m.reasoning_content }}{{ m.content }}<end>")
    assert shown(chats([row], keeps)) == ["<user>a<end><assistant>[whyb<end>]"]


@with_transformers
def test_a_template_does_not_get_todays_date():
    dated = template("<{{ m.role }}>{{ m.content }}<end>", before="{{ strftime_now('%d %b %Y') }}")
    dataset = chats([talk("a", "b")], dated)
    assert shown(dataset) == ["26 Jul 2024<user>a<end><assistant>[b<end>]"]
    in_use = dataset.tokenizer.apply_chat_template(talk("a")["messages"], tokenize=False)
    assert str(datetime.date.today().year) in in_use


@with_transformers
def test_tools_and_their_calls_are_rendered_by_the_template():
    tool, function = {"name": "add", "parameters": {}}, {"name": "add", "arguments": {"a": 1}}
    encoded = {"type": "function", "function": {**function, "arguments": '{"a": 1}'}}
    rest = [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "Two."}]
    calls = [
        {"role": "assistant", "content": None, "tool_calls": [encoded]},
        {"role": "assistant", "content": "", "tool_calls": [function]},
        {"role": "assistant", "function_call": encoded["function"]},
        {"from": "function_call", "value": json.dumps(function)},
    ]
    tools = [[{"type": "function", "function": tool}], [tool], json.dumps([tool]), [tool]]
    rows = [
        {"messages": [*talk("a")["messages"], call, *rest], "tools": each}
        for call, each in zip(calls, tools, strict=True)
    ]
    expected = 'add:<user>a<end><assistant>[add{"a": 1}<end>]<tool>2<end><assistant>[Two.<end>]'
    for call in ("c.function.arguments|tojson", "'' + c.function.arguments"):
        turn = "<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
        listed = "{% for t in tools or [] %}{{ t.function.name }}:{% endfor %}"
        knows = template(f"{turn}{{{{ {call} }}}}{{% endfor %}}<end>", before=listed)
        assert shown(chats(rows, knows)) == [expected] * 4
    with pytest.raises(
        tpuloop.ConfigError, match=r"row 1: .* leaves out the call of add in turn 2"
    ):
        chats(rows)
    with pytest.raises(tpuloop.ConfigError, match="leaves out the tool add"):
        chats([talk("a", "b", tools=[tool])])


@with_transformers
def test_every_kind_of_file_gives_the_same_samples_with_no_request():
    import datasets
    import hf_jobs

    rows = [talk('Say "é",\nplease', "007", system=None), talk("b\u2028c", "1.50", system="NA")]
    rows[1]["messages"][1]["weight"] = 1
    expected, lines = shown(chats(rows)), [json.dumps(row, ensure_ascii=False) for row in rows]
    Path("untidy.JSONL").write_bytes(("\ufeff" + "\r\n \r\n".join(lines)).encode())
    Path("lines.json").write_text("\n".join(lines))
    Path("array.json").write_text("\n" + json.dumps(rows, indent=2), "utf-8-sig")
    Path("small.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    with open("table.csv", "w", newline="", encoding="utf-8-sig") as file:
        cells = [[row["system"], *(turn["content"] for turn in row["messages"])] for row in rows]
        csv.writer(file).writerows([["System", "Prompt ", "Completion"], *cells, ["", "", ""]])
    table = datasets.Dataset.from_list(rows)
    table.to_parquet("columns.parquet")
    hf_jobs.tokenizer().save_pretrained("tokenizer")

    files = ["untidy.JSONL", "lines.json", "array.json", "small.jsonl.gz", Path("table.csv")]
    with mock.patch.object(socket, "getaddrinfo", side_effect=OSError) as look_up:
        for source in [*files, "columns.parquet", table, datasets.DatasetDict(train=table)]:
            assert shown(tpuloop.Chats(source, "tokenizer", 99)) == expected, source
    assert not look_up.called
    for text in ("prompt;completion\na, b;c", 'prompt, completion\n"a, b", c'):
        Path("other.csv").write_text(text)
        assert shown(chats("other.csv")) == ["<user>a, b<end><assistant>[c<end>]"]
    assert shown(chats(table.select([1]))) == expected[1:]


@with_transformers
def test_a_bad_row_is_named_with_its_cause():
    image = {"type": "image_url", "image_url": {"url": "a.png"}}
    weighted = talk("a", "b")
    weighted["messages"][1]["weight"] = 0.5
    bad = {
        '{"messages": [': "not a whole JSON value",
        "[1]": "should be an object",
        '{"promt": "a", "completion": "b"}': "it has values for 'promt', 'completion'",
        '{"messages": [{"role": "bot", "content": "a"}]}': "turn 1 of messages has the role 'bot'",
        json.dumps(talk("a")): "no turn is scored",
        json.dumps(talk("a", " ")): "answer in turn 2 is empty",
        json.dumps(talk([image], "b")): "a part of the type 'image_url'",
        json.dumps(talk("a", "\ud83d")): "half a character",
        json.dumps(weighted): "the weight 0.5",
        '{"prompt": "a", "chosen": "b", "rejected": "c"}': "all rows or none",
    }
    Path("bad.jsonl").write_text("\n".join([json.dumps(talk("a", "b")), "", *bad]))
    with pytest.raises(tpuloop.ConfigError) as refusal:
        chats("bad.jsonl")
    said = str(refusal.value).splitlines()
    for number, (line, why) in enumerate(zip(said, bad.values(), strict=False), 3):
        assert line.startswith(f"bad.jsonl, line {number}: ") and why in line
    assert len(said) == len(bad) + 1

    for name, (contents, why) in {
        "a.csv": (b"prompt,completion\na,b\nc,d,e\n", "a.csv, row 3: it has 3 cells"),
        "b.csv": ("prompt,completion\né,b\n".encode("latin-1"), "b.csv is not in UTF-8"),
        "c.json": (b'[{"text": "a"}, {"text"', "c.json cannot be read after row 1"),
        "d.jsonl": (b"\n", "there are no rows in d.jsonl"),
        "e.parquet": (b"text", "e.parquet cannot be read"),
        "g.csv": (b"prompt\tcompletion\na\tb\n", "Save it with commas"),
        "h.json": (b'{"prompt": {"0": "a"}, "completion": {"0": "b"}}', 'orient="records"'),
        "i.json": (b'{"prompt": "a", "instruction": "b", "output": "c"}', "both prompt and instr"),
        "j.json": (b'{"prompt": "a", "completion": "b", "label": false}', "not to train on it"),
        "f.xlsx": (b"", "reads files that end in"),
    }.items():
        Path(name).write_bytes(contents)
        with pytest.raises(tpuloop.ConfigError, match=why):
            chats(name)
    with pytest.raises(
        tpuloop.ConfigError, match=r"cannot read none\.jsonl: there is no such file"
    ):
        chats("none.jsonl")


def test_long_chats_are_refused_dropped_or_cut():
    def attempts():
        write_lines([talk("a", "b"), talk("a", "b" * 9), talk("a" * 9, "b")])
        with pytest.raises(
            tpuloop.ConfigError, match=r"line 2: its 14 tokens do not fit in 8.* 2 do"
        ):
            chats("chats.jsonl", length=8)
        short, cut = "<user>a<end><assistant>[b<end>]", "<user>a<end><assistant>[bbbb]"
        assert shown(chats("chats.jsonl", length=8, too_long="drop")) == [short]
        dataset = chats("chats.jsonl", length=8, too_long="cut")
        assert shown(dataset) == [short, cut]
        with pytest.raises(tpuloop.ConfigError, match="Give Pack and Chats the same length"):
            tpuloop.Pack(dataset, 7)
        with mock.patch.object(tpuloop.Chats, "__getitem__", side_effect=AssertionError):
            assert len(tpuloop.Pack(dataset, 14)) == 1
        return dataset.preview(None)[0]

    shares = isolated(attempts, env=HF)
    assert shares == "42.9% of the tokens are scored, and 58.8% were cut or dropped."


@with_transformers
def test_a_split_takes_the_rows_that_datasets_would():
    import datasets

    rows = [{"text": str(number)} for number in range(37)]
    for split in ["train", "train[:95%]", "train[95%:]", "train[-5:]", "train[:10%]+train[-10%:]"]:
        parts = datasets.ReadInstruction.from_spec(split).to_absolute({"train": len(rows)})
        numbers = [n for part in parts for n in range(len(rows))[part.from_ : part.to]]
        assert shown(chats(rows, split=split)) == [f"[{n}<end>]" for n in numbers]
    # A chat that gives several samples is never on both sides.
    apart = template(
        "<{{ m.role }}>{{ m.content }}<end>", before="{{ (messages|length + 1) // 2 }}"
    )
    rows = [talk(*"abcdef"), talk("g", "h")]
    assert [len(chats(rows, apart, split=s)) for s in ("train[:50%]", "train[50%:]")] == [3, 1]
    for split, why in {"test": "no split test", "train[5]": "be like", "train[2:]": "none"}.items():
        with pytest.raises(tpuloop.ConfigError, match=why):
            chats(rows, split=split)


@with_transformers
def test_tokens_are_cached_by_the_data_the_tokenizer_and_its_template():
    import hf_jobs

    from tpuloop.hf.chats import cache

    os.environ["XDG_CACHE_HOME"] = "cache"
    name = write_lines([talk("a", "ba")])
    first, before = chats(name), os.stat(name)
    with mock.patch.object(cache, "_write", side_effect=AssertionError):
        assert list(chats(name, length=9, split="train[:1]")) == list(first)
    assert list(pickle.loads(pickle.dumps(first))) == list(first)

    (tokens,) = Path("cache").rglob("*.tokens")
    tokens.write_bytes(tokens.read_bytes()[:-4])
    assert shown(chats(name)) == ["<user>a<end><assistant>[ba<end>]"]

    write_lines([talk("a", "ca")])
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shown(chats(name)) == ["<user>a<end><assistant>[ca<end>]"]
    assert shown(chats(name, "!" + hf_jobs.PLAIN)) == ["!<user>a<end><assistant>[ca<end>]"]
    grown = hf_jobs.tokenizer()
    grown.add_tokens(["ca"])
    assert tpuloop.Chats(name, grown, 9)[0]["labels"][-2] == len(grown) - 1
