"""`tpuloop inspect`, `rewind` and `plot`: the commands that need only a run folder."""

import collections
import contextlib
import json
import math
import re
from typing import Any

from tqdm import tqdm

from tpuloop.checkpoint.history import problem_of, rows_of
from tpuloop.checkpoint.manifest import METRICS, SET_ASIDE, Damaged, Pruned, jsonable
from tpuloop.checkpoint.run_folder import CHECKPOINTS, ITSELF, Lease, Name, RunFolder, open_storage
from tpuloop.checkpoint.storage import StorageError
from tpuloop.errors import CheckpointError, ConfigError
from tpuloop.process import warn
from tpuloop.report.metrics import MAX_BYTES, decode_rows, read_speed, whole_rows
from tpuloop.report.restarts import Restart, read_restarts

Curves = dict[str, list[tuple[int, float]]]


def inspect(location: str, as_json: bool) -> int:
    folder = RunFolder(location)
    if not folder.storage.list(""):
        raise ConfigError(f"there is no run at {folder.url}")
    listing = folder.contents()
    states = {"ok": listing.committed, "set aside": listing.set_aside, "partial": listing.partial}
    found = sorted((name, status) for status, names in states.items() for name in names)
    rows = [_examine(folder, name, status) for name, status in found]
    lost = listing.has_saved and not listing.committed

    history = None
    if whole := [name for (name, _), row in zip(found, rows, strict=True) if row["status"] == "ok"]:
        with contextlib.suppress(Pruned):
            history = problem_of(folder.open(whole[-1]))

    is_damaged = any(row["status"] in ("damaged", "unreadable") for row in rows)
    is_copy = listing.committed == [ITSELF]  # a checkpoint may be taken out of its run
    healthy = not (lost or is_damaged or (history and not is_copy))
    resumes = read_restarts(folder.storage)
    if as_json:
        report = {"run": folder.url, "ok": healthy, "checkpoints": rows, "history": history}
        report["resumes"] = [each.model_dump(exclude={"differences"}) for each in resumes]
        print(json.dumps(jsonable(report), indent=2))
    else:
        print(_table(rows) if rows else f"{folder.url} has no checkpoints.")
        if lost:
            print("This run has saved before, but no usable checkpoint is left.")
        if history:
            print(history)
        if resumes:
            print(f"\n{_resumes(resumes)}")
    return 0 if healthy else 1


def _examine(folder: RunFolder, name: Name, status: str) -> dict[str, Any]:
    row: dict[str, Any] = {
        "step": None if name == ITSELF else name.step,
        "path": folder.url_of(name),
        "status": status,
        **dict.fromkeys(["time", "bytes", "layout", "best", "problem"]),
        "metrics": {},
    }
    if status == "set aside":
        reason = folder.storage.read(f"{name.folder}/{SET_ASIDE}", 2**20)
        row["problem"] = reason.decode(errors="replace").strip()
    if status != "ok":
        return row
    try:
        checkpoint = folder.open(name)
        manifest, progress = checkpoint.manifest, checkpoint.manifest.progress
        row.update(step=manifest.step, time=manifest.time, layout=manifest.layout)
        row["bytes"] = sum(file.size for file in manifest.files.values())
        row["metrics"] = progress.metrics if progress.evaluated_step == manifest.step else {}
        row["best"] = progress.best and progress.best.model_dump()
        checkpoint.verify()
    except StorageError:
        raise
    except CheckpointError as error:
        if name not in folder.contents().committed:  # a live run has just pruned it
            return row | {"status": "pruned"}
        row.update(status="damaged" if isinstance(error, Damaged) else "unreadable")
        row.update(problem=str(error))
    return row


def _table(rows: list[dict[str, Any]]) -> str:
    best = next((row["best"] for row in reversed(rows) if row["best"]), None)
    lines = [["step", "time", "size", "metric", "layout", "status"]]
    for row in rows:
        name = best["metric"] if best else next(iter(row["metrics"]), None)
        metric = f"{name} {row['metrics'][name]:.4g}" if name in row["metrics"] else ""
        if best and metric and best["step"] == row["step"]:
            metric += " (best)"
        size = "" if row["bytes"] is None else tqdm.format_sizeof(row["bytes"], "B")
        status = ": ".join(filter(None, [row["status"], row["problem"]]))
        cells = [row["step"], row["time"] or "", size, metric, row["layout"] or "", status]
        lines.append([str(cell) for cell in cells])
    return _aligned(lines)


def _resumes(resumes: list[Restart]) -> str:
    lines = [["resumed at", "next batch", "steps done again", "changed"]]
    for each in resumes:
        lines.append([str(each.step), each.next_batch, each.redone_steps, "; ".join(each.changed)])
    return _aligned(lines)


def _aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def rewind(location: str, step: int) -> int:
    folder = RunFolder(location)
    with contextlib.closing(Lease(folder)) as lease:
        lease.lock()
        names = folder.listing().committed
        target = next((name for name in names if name.step == step), None)
        if target is None:
            steps = sorted({name.step for name in names})
            raise ConfigError(f"{folder.url} has no checkpoint at step {step}. It has: {steps}")
        for name in names:
            if name > target and folder.storage.is_link(name.folder):
                raise ConfigError(
                    f"{folder.url_of(name)} is a link, and setting it aside would change the "
                    "folder that it points to. Remove the link first."
                )
        try:
            checkpoint = folder.open(target)
            checkpoint.verify()
        except Damaged as error:
            raise CheckpointError(f"{target} is damaged, so nothing was changed: {error}") from None

        lease.acquire()  # this also stops a live writer in a bucket
        later = [name for name in folder.listing().committed if name > target]
        lease.set_aside(dict.fromkeys(later, f"rewound to step {target.step}"))
        folder.storage.replace(METRICS, rows_of(checkpoint))
    best = checkpoint.manifest.progress.best
    if best and all(name.step != best.step for name in names):
        warn(f"the best step up to there was {best.step}, but that checkpoint is no longer there")
    print(f"The next launch goes on from step {target.step}. Checkpoints set aside: {len(later)}.")
    return 0


def plot(locations: list[str], output: str) -> int:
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
