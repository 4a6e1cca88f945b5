"""metrics.jsonl. Each checkpoint carries the rows so far, and the run's own file is a view."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any


def encode_row(step: int, values: Mapping[str, float]) -> bytes:
    """Strict JSON has no NaN or infinity, so those are null."""
    finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
    return json.dumps({"step": step, **finite}).encode() + b"\n"


def decode_rows(data: bytes) -> Iterator[dict[str, Any]]:
    """Every whole line: a live run may be half way through its last."""
    return (json.loads(line) for line in data.split(b"\n")[:-1])


def last_step(data: bytes) -> int:
    """The step of the last whole line, or 0 if that cannot be read."""
    match = re.match(
        rb'{"step": (\d+)', data[: data.rfind(b"\n") + 1].rstrip().rpartition(b"\n")[2]
    )
    return int(match[1]) if match else 0
