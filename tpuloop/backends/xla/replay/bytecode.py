"""What the Python around an attribute read does with the value.

Python reports that `self.stats` was read, but not which of its items, nor that `self.calls += 1`
makes no use of the count. The instructions next to the read tell. Whatever is not recognized here
counts as a use of the whole value.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Use(NamedTuple):
    name: str
    keys: tuple[tuple[str, Any], ...] = ()  # what follows: ("[]", key) or (".", attribute)
    adds: bool = False  # as in `x.name += 1` or `x.name.append(1)`


def use_at(frame: FrameType, name: str) -> Use:
    """How `frame` uses the attribute that it is now reading."""
    use = _uses(frame.f_code).get(frame.f_lasti)
    return use if use is not None and use.name == name else Use(name)


def names_used(method: object) -> set[str]:
    """The attributes whose values a method or a property may use."""
    function = method.fget if isinstance(method, property) else method
    if not isinstance(function, FunctionType):
        return set()
    codes = _with_inner(getattr(inspect.unwrap(function), "__code__", function.__code__))
    return {use.name for code in codes for use in _uses(code).values() if not use.adds}


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


@functools.lru_cache(maxsize=4096)
def _uses(code: CodeType) -> dict[int, Use]:
    """Each attribute read, by its offset."""
    instructions = list(dis.get_instructions(code))
    uses = {}
    for number, instruction in enumerate(instructions):
        if instruction.opname in _LOADS:
            keys = tuple(_keys(instructions[number + 1 : number + 12]))
            in_place = instructions[number - 1].opname in ("COPY", "DUP_TOP")
            adds = in_place or keys[:1] == ((".", "append"),)
            uses[instruction.offset] = Use(instruction.argval, keys, adds)
    return uses


def _keys(following: list[dis.Instruction]) -> Iterator[tuple[str, Any]]:
    match [(each.opname, each.argval) for each in following]:
        case [("LOAD_CONST", key), ("BINARY_SUBSCR", _), *_]:
            yield "[]", key
            yield from _keys(following[2:])
        case [(load, "get"), ("LOAD_CONST", key), (call, _), *_] if load in _LOADS and (
            "CALL" in call or call == "LOAD_CONST"
        ):
            yield "[]", key
        case [(load, name), *_] if load in _LOADS:
            yield ".", name
            yield from _keys(following[1:])
