"""Dynamo compiles a function for 8 shapes, and runs it eagerly for any more.

Which shapes come first changes at a resume, and compiled code does not round as eager code does.
"""

import contextlib
import re
import sys
from collections.abc import Iterator

import torch

_SHAPES = 64
_TORCHS_DEFAULT = 8


@contextlib.contextmanager
def more_shapes() -> Iterator[None]:
    """Raise the limit, unless the user has set one. Training and eval each count a shape."""
    import torch._dynamo  # slow, and only needed with train.compile

    limit = torch._dynamo.config.recompile_limit
    with torch._dynamo.config.patch(recompile_limit=_SHAPES if limit == _TORCHS_DEFAULT else limit):
        yield


def times_at_limit() -> int:
    """How often Dynamo has given up compiling in this process, because of the limit."""
    if "torch._dynamo.utils" not in sys.modules:
        return 0
    refusals = torch._dynamo.utils.counters["unimplemented"]
    return sum(count for why, count in refusals.items() if re.search("recompile.limit", why))


def traces() -> int:
    """How many graphs Dynamo has made in this process."""
    if "torch._dynamo.utils" not in sys.modules:
        return 0
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def why_traced_again() -> str | None:
    """The latest guard that failed, in Dynamo's words."""
    failures = [each for code in torch._dynamo.utils.guard_failures.values() for each in code[-1:]]
    if not failures:
        return None
    guard = re.sub(r"^\d+/\d+: ", "", str(getattr(failures[-1], "reason", failures[-1])))
    return (
        f"The graph was made for `{guard.partition('  #')[0].strip():.150}`. A value that must "
        "change needs no new graph if it is a tensor on the device."
    )
