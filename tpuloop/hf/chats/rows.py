"""Bring every form of row into one: turns as Transformers' chat templates take them."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpuloop.errors import some

Turn = dict[str, Any]

_ROLES = {
    "system": ["system", "developer"],
    "user": ["user", "human"],
    "assistant": ["assistant", "gpt", "model", "function_call"],
    "tool": ["tool", "observation", "function", "ipython"],
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_CHATS = "messages", "conversations", "conversation"
_PROMPTS = "prompt", "instruction", "question"
_INPUTS = "input", "context"
_ANSWERS = "completion", "output", "response", "answer"


class BadRow(Exception):
    """Its text is the cause. Whoever catches it knows the file and the row."""


class Chat(NamedTuple):
    turns: list[Turn]
    answers: list[int]  # the turns that are scored
    options: dict[str, Any]  # for the template: the tools, and the row's own arguments


def parse(row: Any) -> list[Chat] | str:
    """One chat, or the chosen and the rejected one, or plain text."""
    if not isinstance(row, Mapping):
        raise BadRow(f"it should be an object with fields, not {row!r:.60}")
    fields = _fields(row)
    _check_fields(fields)
    if "chosen" in fields or "rejected" in fields:
        return _pair(fields)
    answer = _first(fields, _ANSWERS)
    if name := _first(fields, _CHATS):
        turns = _turns(fields[name], name)
        if answer and turns[-1]["role"] != "assistant":
            return [_chat(fields, turns, _said("assistant", fields, answer))]
        return [_chat(fields, [], turns)]
    if answer and _first(fields, _PROMPTS + _INPUTS):
        return [_chat(fields, _prompt(fields), _said("assistant", fields, answer))]
    if "text" in fields and not answer:
        return _not_empty(_text(fields["text"], "text"), "text")
    raise BadRow(
        f"it has values for {some(map(repr, fields), 8) or 'nothing'}, and needs messages, "
        "conversations, prompt and completion, instruction and output, chosen and rejected, or text"
    )


def _check_fields(fields: dict[str, Any]) -> None:
    """Refuse what would otherwise be left out, or be trained on against the row's own word."""
    if all(isinstance(value, Mapping) and "0" in value for value in fields.values() or [None]):
        raise BadRow('it holds whole columns. In pandas, give to_json orient="records"')
    if fields.get("weight", 1) != 1 or fields.get("label") is False:
        raise BadRow("its weight or label says not to train on it as it is, so leave the row out")
    if not _first(fields, _CHATS):
        for names in (("prompt", "instruction"), ("prompt", "question"), _ANSWERS):
            given = [name for name in names if name in fields]
            if any(fields[name] != fields[given[0]] for name in given):
                raise BadRow(f"it has both {' and '.join(given)}: keep the one that you mean")


def _pair(fields: dict[str, Any]) -> list[Chat]:
    """Each side is an answer to the prompt, or a whole chat that begins as the other does."""
    if missing := {"chosen", "rejected"} - fields.keys():
        raise BadRow(f"it has no {missing.pop()} answer")
    sides = [_said("assistant", fields, name) for name in ("chosen", "rejected")]
    if all(side[0]["role"] == "assistant" for side in sides):
        return [_chat(fields, _prompt(fields), side) for side in sides]
    pairs = list(zip(*sides, strict=False))
    shared = next((n for n, (one, other) in enumerate(pairs) if one != other), len(pairs) - 1)
    if any(side[shared]["role"] != "assistant" for side in sides):
        raise BadRow("chosen and rejected should have the same prompt, and differ in an answer")
    return [_chat(fields, side[:shared], side[shared:]) for side in sides]


def _prompt(fields: dict[str, Any]) -> list[Turn]:
    name = _first(fields, _PROMPTS)
    if whole := _first(fields, _CHATS):
        return _turns(fields[whole], whole)
    if name and _is_turns(fields[name]):
        return _turns(fields[name], name)
    parts = dict.fromkeys(
        _text(fields[each], each) for each in _PROMPTS + _INPUTS if each in fields
    )
    if not (question := "\n\n".join(part for part in parts if part.strip())):
        raise BadRow("it has no prompt")
    history = _decoded(fields.get("history") or [], "history", list)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise BadRow("history should be a list of [question, answer] pairs")
    texts = [*(_text(text, "history") for pair in history for text in pair), question]
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def _said(role: str, fields: dict[str, Any], name: str) -> list[Turn]:
    if _is_turns(fields[name]):
        return _turns(fields[name], name)
    return [{"role": role, "content": _text(fields[name], name)}]


def _chat(fields: dict[str, Any], prompt: list[Turn], rest: list[Turn]) -> Chat:
    """No turn of `prompt` is scored, nor a greeting that follows nothing."""
    system = _first(fields, ("system", "system_prompt"))
    if system:
        turn, first = (
            {"role": "system", "content": _text(fields[system], system)},
            (prompt + rest)[0],
        )
        if first["role"] == "system" and first["content"] != turn["content"]:
            raise BadRow(f"it has both {system} and a system turn: keep the one that you mean")
        prompt = prompt if first["role"] == "system" else [turn, *prompt]
    turns = prompt + rest
    answers = [
        number
        for number, turn in enumerate(turns)
        if number >= max(len(prompt), 1) and turn["role"] == "assistant" and turn.get("weight", 1)
    ]
    if not answers:
        raise BadRow("no turn is scored: it needs one of the assistant's, after a prompt")
    for number in answers:
        if not turns[number].get("tool_calls"):
            _not_empty(turns[number]["content"], f"answer in turn {number + 1}")
    options = {**_decoded(fields.get("chat_template_kwargs", {}), "chat_template_kwargs", Mapping)}
    if (name := _first(fields, ("tools", "functions"))) and (
        tools := _decoded(fields[name], name, list)
    ):
        options["tools"] = [_function(tool, name) for tool in tools]
    return Chat([{k: v for k, v in t.items() if k != "weight"} for t in turns], answers, options)


def _is_turns(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping)


def _turns(value: Any, name: str) -> list[Turn]:
    given = [value] if isinstance(value, Mapping) else _decoded(value, name, list)
    if not given:
        raise BadRow(f"{name} has no turns")
    return [_turn(turn, f"turn {number} of {name}") for number, turn in enumerate(given, 1)]


def _turn(given: Any, where: str) -> Turn:
    """Fields that are not known here, such as reasoning_content, go to the template as they are."""
    turn = _fields(_decoded(given, where, Mapping))
    speaker = str(turn.pop("role", None) or turn.pop("from", "")).strip().lower()
    if speaker not in _ROLE_OF:
        raise BadRow(f"{where} has the role {speaker!r}, which is not one of {', '.join(_ROLES)}")
    content = turn.pop("content" if "content" in turn else "value", "")
    if speaker == "function_call":  # ShareGPT's way: the calls are the turn's text
        turn["tool_calls"], content = content, ""
    if calls := turn.pop("tool_calls", None) or turn.pop("function_call", None):
        calls = _decoded(calls, f"the tool calls in {where}", list | Mapping)
        turn["tool_calls"] = [
            _call(c, where) for c in (calls if isinstance(calls, list) else [calls])
        ]
    if turn.pop("train", True) is False:
        turn["weight"] = 0
    if turn.get("weight", 1) not in (0, 1):
        raise BadRow(f"{where} has the weight {turn['weight']!r}, which should be 0 or 1")
    role = _ROLE_OF[speaker]
    if role == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False)
    if role == "user" and not content:
        raise BadRow(f"{where} has no content")
    return {"role": role, "content": _text(content, f"the content of {where}"), **turn}


def _call(given: Any, where: str) -> dict[str, Any]:
    call = _function(given, f"a tool call in {where}")
    arguments = call["function"].get("arguments") or {}
    arguments = _decoded(arguments, f"the arguments of a tool call in {where}", Mapping)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _function(given: Any, what: str) -> dict[str, Any]:
    """A tool or a call of one, in the wrapper that templates expect."""
    given = dict(_decoded(given, what, Mapping))
    if "function" not in given:
        outer = {key: given.pop(key) for key in ("id", "type") if key in given}
        given = {**outer, "function": given}
    if not isinstance(_decoded(given["function"], what, Mapping).get("name"), str):
        raise BadRow(f"{what} has a function with no name")
    return {"type": "function", **given, "function": _decoded(given["function"], what, Mapping)}


def _fields(row: Mapping[Any, Any]) -> dict[str, Any]:
    """An empty cell, a null and a missing field are all the same."""
    present = ((k, v) for k, v in row.items() if v is not None and not _is_blank(v))
    return {str(key).strip().lower(): value for key, value in present}


def _is_blank(value: Any) -> bool:
    return isinstance(value, str | float) and (value == "" or value != value)  # pandas has NaN


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in fields), None)


def _text(value: Any, what: str) -> str:
    if isinstance(value, list) and all(isinstance(part, Mapping) for part in value):
        if others := [part.get("type") for part in value if not isinstance(part.get("text"), str)]:
            raise BadRow(f"{what} has a part of the type {others[0]!r}, and Chats takes only text")
        return "".join(part["text"] for part in value)
    if type(value) is int:  # as an answer to a sum may be
        return str(value)
    if not isinstance(value, str):
        raise BadRow(f"{what} should be text, not {value!r:.60}")
    return value


def _not_empty(text: str, what: str) -> str:
    if not text.strip():
        raise BadRow(f"its {what} is empty")
    return text


def _decoded(value: Any, what: str, kind: Any) -> Any:
    """Nested values often come as JSON text, and in a CSV file always."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError as error:
            why = f"{what} should be JSON, as json.dumps writes it, not {value!r:.60}: {error}"
            raise BadRow(why) from None
    value = list(value) if isinstance(value, tuple) else value
    if not isinstance(value, kind):
        raise BadRow(f"{what} should be {'a list' if kind is list else 'an object'}: {value!r:.60}")
    return value
