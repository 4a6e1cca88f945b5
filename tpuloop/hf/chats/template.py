"""Find a chat's answers in the text that any template makes of it.

An answer is what the template adds to the prompt that the model would get when it is in use.
All else that must be known of a template is found by rendering a marker with it.
"""

import datetime
import json
import re
from typing import Any, NamedTuple

from tpuloop.hf.chats.rows import BadRow, Chat, Turn

# A template may hold today's date, and then a resume on another day would have other data. So it
# gets a strftime_now of its own, as a macro, since Transformers passes no function in.
_DAY = datetime.datetime(2024, 7, 26)
_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTUwWxXyYzZ"]
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace({code!r}, {_DAY.strftime(code)!r})" for code in _CODES)
    + " }}{% endmacro %}\n"
)
_MARKER = "tpuloopMarker0"
_REASONING = "reasoning_content", "reasoning", "thinking"
_LONGEST_END = 64  # characters


class Text(NamedTuple):
    text: str
    scored: list[tuple[int, int]]  # ranges of characters
    is_plain: bool = False  # no template has put the tokenizer's first token in it


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._eos = tokenizer, tokenizer.eos_token or ""
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._wants_parts, self._closing, self._surplus = False, "", ""
        if tokenizer.chat_template:
            self._probe()

    def _probe(self) -> None:
        """Find the form in which it takes text, and what it puts after an answer."""
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARKER}]
        problem = "it leaves the assistant's answer out"
        for self._wants_parts in (False, True):  # some for vision models take only lists of parts
            try:
                _, found, self._closing = self._render(turns, {}).rpartition(_MARKER)
            except BadRow as error:
                found, problem = "", str(error)
            if found:
                self._surplus = self._closing.partition(self._eos or _MARKER)[2].lstrip()
                return
        raise BadRow(f"the tokenizer's chat template cannot render a plain chat: {problem}")

    def plain(self, text: str, start: int = 0) -> Text:
        text = text if text.endswith(self._eos) else text + self._eos
        return Text(text, [(start, len(text))], is_plain=True)

    def texts(self, chat: Chat) -> list[Text]:
        """One text, or several if the template rewrites turns once others follow them."""
        if not self._tokenizer.chat_template:
            if [turn["role"] for turn in chat.turns] != ["user", "assistant"] or chat.options:
                raise BadRow(
                    "the tokenizer has no chat template, which this needs: use a chat model's"
                )
            prompt, answer = (turn["content"] for turn in chat.turns)
            return [self.plain(prompt + answer, len(prompt))]
        try:
            return self._texts(chat)
        except BadRow as error:
            if not any("tool_calls" in turn for turn in chat.turns):
                raise
            try:  # some templates take a call's arguments only as JSON text
                return self._texts(chat._replace(turns=list(map(_with_encoded_calls, chat.turns))))
            except BadRow as second:
                also = f". With arguments as JSON text, {second}" * (str(second) != str(error))
                raise BadRow(f"{error}{also}") from None

    def _texts(self, chat: Chat) -> list[Text]:
        texts: list[Text] = []
        for number in chat.answers:
            text, start = self._through_answer(chat, number)
            _check_nothing_is_lost(chat, number, text, start)
            goes_on = texts and text[:start].startswith(texts[-1].text)
            earlier = texts.pop().scored if goes_on else []
            texts.append(Text(text, [*earlier, (start, len(text))]))
        return texts

    def _through_answer(self, chat: Chat, number: int) -> tuple[str, int]:
        """The text up to the end of a turn, and where its answer starts."""
        before, answer = chat.turns[:number], chat.turns[number]
        prompt = self._render(before, chat.options, add_generation_prompt=True)
        whole = self._render([*before, answer], chat.options)
        ending = "" if self._added.search(self._closing) else self._ending(chat, number, whole)
        start = len(prompt)
        if not whole.startswith(prompt):
            # The last turn is rendered in a way of its own, as when the system prompt goes into it.
            marked = [*before[:-1], {**before[-1], "content": _MARKER}]
            _, found, opening = self._render(marked, chat.options, True).rpartition(_MARKER)
            _, found_too, rest = self._render([*marked, answer], chat.options).rpartition(_MARKER)
            if not (found and found_too and prompt.endswith(opening)):
                raise BadRow(f"the chat template does not render turn {number}")
            history = prompt.removesuffix(opening)
            whole, start = history + rest, len(history) + self._shared(opening, rest)
        whole = whole.removesuffix(self._surplus)
        if not whole[start:].strip():
            raise BadRow(f"the chat template does not render turn {number + 1}")
        return whole + ending, start

    def _shared(self, opening: str, rest: str) -> int:
        """The length of their common beginning, which ends in no special token's middle."""
        pairs = enumerate(zip(opening, rest, strict=False))
        count = next((n for n, (a, b) in pairs if a != b), min(len(opening), len(rest)))
        spans = (token.span() for token in self._added.finditer(opening))
        return next((start for start, end in spans if start < count < end), count)

    def _ending(self, chat: Chat, number: int, whole: str) -> str:
        """For a template with no token after an answer: the next role's, at which a model stops."""
        role = "tool" if chat.turns[number].get("tool_calls") else "user"
        turns = [*chat.turns[: number + 1], {"role": role, "content": _MARKER}]
        longer = self._render(turns, chat.options).rpartition(_MARKER)[0]
        # Earlier text may have been rewritten, so look for the longest end of `whole` that stays.
        ends = (whole[-size:] for size in range(_LONGEST_END, 0, -1))
        header = next((longer.rpartition(end)[2] for end in ends if end in longer), "")
        token = self._added.search(header)
        return header[: token.end()] if token else self._eos

    def _render(
        self, turns: list[Turn], options: dict[str, Any], add_generation_prompt: bool = False
    ) -> str:
        if self._wants_parts:
            turns = [{**t, "content": [{"type": "text", "text": t["content"]}]} for t in turns]
        try:
            template = self._tokenizer.get_chat_template(None, options.get("tools"))
            return self._tokenizer.apply_chat_template(
                turns,
                chat_template=_FIXED_DATE + template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **options,
            )
        except ImportError:
            raise
        except Exception as error:  # a template may raise anything
            raise BadRow(f"the chat template refuses it: {error}") from None


def _with_encoded_calls(turn: Turn) -> Turn:
    def encoded(function: dict[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [{**call, "function": encoded(call["function"])} for call in turn.get("tool_calls", [])]
    return {**turn, "tool_calls": calls} if calls else turn


def _has_words(text: str, said: str) -> bool:
    """A template may change the spaces and the tags in what was said."""
    if said in text:
        return True
    dense = "".join(text.split())
    return all("".join(part.split()) in dense for part in re.split(r"<[^<>\s]+>", said))


def _check_nothing_is_lost(chat: Chat, number: int, text: str, start: int) -> None:
    """A template leaves out with no word what it does not know, such as tools or reasoning."""
    answer = chat.turns[number]
    for name in _REASONING if "tool_calls" in answer else (*_REASONING, "content"):
        if isinstance(said := answer.get(name), str) and not _has_words(text, said):
            raise BadRow(
                f"the chat template leaves out {name} of turn {number + 1}, or part of it. Remove "
                "that from the row, or give Chats a tokenizer whose template keeps it"
            )
    for call in answer.get("tool_calls", []):
        if (name := call["function"]["name"]) not in text[start:]:
            raise BadRow(f"the chat template leaves out the call of {name} in turn {number + 1}")
    for tool in chat.options.get("tools", []):
        if (name := tool["function"]["name"]) not in text[:start]:
            raise BadRow(
                f"the chat template leaves out the tool {name}. Use a model that takes tools, or "
                "describe them in the system turn and remove the row's tools"
            )
