"""Which of an engine's attributes its own code reads, judged from its bytecode."""

import dis
import inspect
import types
from collections.abc import Iterator
from typing import Any

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_COPIES = ("COPY", "DUP_TOP")  # `self.n += 1` copies self, and then loads n
_USES_OF_SELF = (*_LOADS, *_COPIES, "STORE_ATTR", "LOAD_SUPER_ATTR")
_ADDERS = ("append", "extend", "add")


def names_read(engine: Any) -> set[str]:
    """The attributes that may steer training: not those that are only counted or logged in."""
    read, written, handed_on = set[str](), set[str](), False
    for function in _methods(type(engine)):
        steps = list(_instructions(function.__code__))
        always_set, has_branched = set(), False
        for before, step, after in zip([steps[0], *steps], steps, steps[1:], strict=False):
            has_branched |= "JUMP" in step.opname or step.opname == "FOR_ITER"
            if step.opname == "STORE_ATTR" and not has_branched:
                always_set.add(step.argval)  # later reads here do not see the last step's value
            elif step.opname in _LOADS:
                counts = before.opname in _COPIES or after.argval in _ADDERS
                (written if counts or step.argval in always_set else read).add(step.argval)
            elif step.opname.startswith("LOAD_FAST") and step.argval == "self":
                handed_on |= after.opname not in _USES_OF_SELF
                if isinstance(after.argval, str) and after.opname == "LOAD_CONST":
                    read.add(after.argval)  # getattr(self, "name")
    # A function that is given the engine may read anything.
    return read | (set(vars(engine)) - written if handed_on else set())


def _methods(engine_class: type) -> Iterator[types.FunctionType]:
    for kind in engine_class.__mro__:
        for member in vars(kind).values() if kind.__module__ != "tpuloop.engine" else ():
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, types.FunctionType):
                yield inspect.unwrap(function)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a lambda or a comprehension
            yield from _instructions(constant)
