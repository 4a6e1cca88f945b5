"""`tpuloop plot`: one panel for each metric, and one colour for each run."""

import collections
import math
import re
from typing import Any

from tpuloop.checkpoint.manifest import METRICS
from tpuloop.checkpoint.run_folder import CHECKPOINTS, open_storage
from tpuloop.errors import ConfigError
from tpuloop.report.metrics import MAX_BYTES, decode_rows, read_speed, whole_rows
from tpuloop.report.restarts import read_restarts

Curves = dict[str, list[tuple[int, float]]]


def run(locations: list[str], output: str) -> int:
    try:
        import matplotlib
    except ImportError:
        raise ConfigError("plot needs tpuloop's `plot` extra: pip install matplotlib") from None

    runs = {location: _read(location) for location in locations}
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        try:
            _draw(runs).savefig(output, dpi=120)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot write {output}: {error}") from None
    print(f"Wrote {output}")
    return 0


def _read(location: str) -> tuple[Curves, set[int]]:
    """Each metric's points, and the steps at which the run went on after a restart."""
    storage = open_storage(location)
    curves: Curves = collections.defaultdict(list)
    try:
        rows = [*decode_rows(storage.read(METRICS, MAX_BYTES)), *whole_rows(read_speed(storage))]
        for row in rows:
            for name in row:
                if not (
                    re.fullmatch("step|eval/(.*/)?examples", name) or type(row[name]) in (str, list)
                ):
                    curves[name].append((row["step"], math.nan if row[name] is None else row[name]))
    except FileNotFoundError:
        hint = "is it a run folder?"
        if storage.list(CHECKPOINTS):
            hint = "the next launch writes it again, from the checkpoints"
        raise ConfigError(f"{storage.root} has no {METRICS}: {hint}") from None
    except (ValueError, TypeError, KeyError) as error:
        file = storage.url(METRICS)
        raise ConfigError(f"{file} is damaged, until the next launch: {error}") from None
    if not curves:
        raise ConfigError(f"{storage.root} has logged nothing yet")
    end = max(points[-1][0] for points in curves.values())
    return curves, {each.step for each in read_restarts(storage) if each.step < end}


def _draw(runs: dict[str, tuple[Curves, set[int]]]) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    names = list(dict.fromkeys(name for curves, _ in runs.values() for name in curves))
    columns = 2 if len(names) == 4 else min(len(names), 3)
    lines = math.ceil(len(names) / columns)
    figure = Figure(figsize=(4.8 * columns, 3.2 * lines + 0.4), layout="constrained")
    dotted: dict[str, Any] = {"linestyle": ":", "linewidth": 1.2}
    first = None
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(lines, columns, place, title=name, xlabel="step", sharex=first)
        first = first or axes
        axes.grid(alpha=0.25)
        for number, (curves, restarts) in enumerate(runs.values()):
            if points := curves.get(name):
                marker = "o" if len(points) < 40 else None
                steps, values = zip(*points, strict=True)
                axes.plot(steps, values, f"C{number % 10}", marker=marker, markersize=3)
                for step in restarts:
                    axes.axvline(step, color=f"C{number % 10}", **dotted)

    keys = [Line2D([], [], color=f"C{number % 10}") for number in range(len(runs))]
    labels = list(runs)
    if any(restarts for _, restarts in runs.values()):
        keys.append(Line2D([], [], color="gray", **dotted))
        labels.append("restart")
    figure.legend(keys, labels, loc="outside upper center", ncols=min(len(keys), 4), frameon=False)
    return figure
