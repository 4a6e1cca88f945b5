"""`tpuloop inspect`: a run's checkpoints and their health, as a table or as JSON."""

import contextlib
import json
from typing import Any

from tqdm import tqdm

from tpuloop.checkpoint.history import problem_of
from tpuloop.checkpoint.manifest import SET_ASIDE, Damaged, Pruned, jsonable
from tpuloop.checkpoint.run_folder import ITSELF, Name, RunFolder
from tpuloop.checkpoint.storage import StorageError
from tpuloop.errors import CheckpointError, ConfigError
from tpuloop.report.restarts import Restart, read_restarts


def run(location: str, as_json: bool) -> int:
    folder = RunFolder(location)
    if not folder.storage.list(""):
        raise ConfigError(f"there is no run at {folder.url}")
    survey = folder.contents()
    states = {"ok": survey.committed, "set aside": survey.set_aside, "partial": survey.partial}
    found = sorted((name, status) for status, names in states.items() for name in names)
    rows = [_examine(folder, name, status) for name, status in found]
    lost = survey.has_saved and not survey.committed

    history = None
    if whole := [name for (name, _), row in zip(found, rows, strict=True) if row["status"] == "ok"]:
        with contextlib.suppress(Pruned):
            history = problem_of(folder.open(whole[-1]))

    is_damaged = any(row["status"] in ("damaged", "unreadable") for row in rows)
    is_copy = survey.committed == [ITSELF]  # a checkpoint may be taken out of its run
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
