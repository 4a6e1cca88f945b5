"""A run that goes on in another folder: find the earlier one, and bring along what it needs."""

import contextlib
import fnmatch
import functools
import os
from collections.abc import Iterator

import torch

from tpuloop.checkpoint.history import rows_of, run_storage
from tpuloop.checkpoint.load import find
from tpuloop.checkpoint.manifest import MANIFEST, METRICS, File, checksum
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.run_folder import (
    BROUGHT,
    RESTARTS,
    SPEED,
    WANDB_ID,
    Candidates,
    Lease,
    Name,
    RunFolder,
    open_storage,
)
from tpuloop.checkpoint.slices import deferred
from tpuloop.checkpoint.storage import Storage
from tpuloop.checkpoint.write import Chunks
from tpuloop.errors import ConfigError, some
from tpuloop.process import say
from tpuloop.state import Best

_MOST_BYTES = 2**34


def newest_match(pattern: str, own: RunFolder, retry_s: float) -> str | None:
    """Of the folders that match, the one with the highest step. `own` does not count."""
    fixed = pattern[: pattern.partition("*")[0].rfind("/") + 1]
    storage = open_storage(fixed or ".", retry_s)
    if storage.local and not os.path.isdir(storage.root):  # it may be a disk that is not mounted
        raise ConfigError(f"resume_from: there is no folder {storage.root} to look in")
    parts = [part for part in pattern.removeprefix(fixed).split("/") if part]
    found = map(storage.url, _matches(storage, "", parts))
    urls = {os.path.realpath(url) if storage.local else url: url for url in sorted(found)}
    urls.pop(os.path.realpath(own.url) if own.storage.local else own.url, None)
    if not urls:
        there = some(sorted(storage.list("")), 20) or "nothing"
        say(f"Nothing matches {pattern}, so the run starts afresh. {storage.root} has {there}.")
        return None

    newest = {}
    for url in urls.values():
        folder = RunFolder(url, retry_s)
        if not (listing := folder.contents()).has_saved:
            raise ConfigError(
                f"resume_from: {url} matches {pattern}, but has no checkpoint. Take it away, or "
                "narrow the pattern."
            )
        newest[url] = Candidates(folder, listing.committed).newest().manifest
    if len({manifest.lineage for manifest in newest.values()}) > 1:
        steps = some((f"{url} (step {each.step})" for url, each in newest.items()), 20)
        raise ConfigError(
            f"resume_from: {pattern} matches runs that began separately: {steps}. Take away "
            "those that you do not want to go on from, or narrow the pattern."
        )
    return max(newest, key=lambda url: (newest[url].step, newest[url].time))


def _matches(storage: Storage, folder: str, parts: list[str]) -> Iterator[str]:
    """`*` stands for any text within a name, and `**` for any number of folders."""
    if not parts:
        yield folder
        return
    first, *rest = parts
    if first == "**":
        yield from _matches(storage, folder, rest)
    for name in storage.folders(folder):
        path = f"{folder}/{name}".lstrip("/")
        if first == "**" and not storage.is_link(path):
            yield from _matches(storage, path, parts)
        elif fnmatch.fnmatchcase(name, first.replace("[", "[[]")):
            yield from _matches(storage, path, rest)


def copy_records(source: Checkpoint, lease: Lease) -> None:
    """What a run keeps beside its checkpoints, so that its new folder tells the whole story."""
    for path in (METRICS, SPEED, RESTARTS, WANDB_ID):
        with contextlib.suppress(FileNotFoundError):
            lease.folder.storage.replace(path, source.storage.read(path, _MOST_BYTES))


def copy_best(source: Checkpoint, best: Best, lease: Lease) -> None:
    """Copy the best checkpoint of `source`'s run, as one that this launch has written."""
    checkpoint = find(run_storage(source).root, best.step)
    manifest = checkpoint.manifest.model_copy(deep=True)
    if manifest.progress.best != best:
        raise ConfigError(f"{checkpoint.url} has another score")
    storage, folder = lease.folder.storage, Name(best.step, lease.number).folder
    pieces = sorted(manifest.pieces())

    def copy(file: str) -> None:
        parts = [
            deferred([piece.size], torch.uint8, functools.partial(checkpoint.piece, piece))
            for piece in pieces
            if piece.file == file
        ]
        storage.write(f"{folder}/{file}", Chunks(b"", parts))

    storage.map(copy, [file for file in manifest.files if file != METRICS])
    rows = rows_of(checkpoint)  # all of them, since the new folder has other segments
    storage.write(f"{folder}/{METRICS}", [rows])
    manifest.files[METRICS] = File(size=len(rows), head=len(rows), checksum=checksum(rows))
    manifest.earlier_metrics, manifest.launch = None, lease.token
    manifest.origin = source.manifest.lineage
    storage.write(f"{folder}/{BROUGHT}", [])
    storage.replace(f"{folder}/{MANIFEST}", manifest.to_bytes())
