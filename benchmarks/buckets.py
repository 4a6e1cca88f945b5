"""Saving to and resuming from a store on loopback that gives each connection 8 MB/s."""

import os
import sys
import time
from pathlib import Path

import torch.distributed.checkpoint as dcp
from checkpoints import Heavy, apart, heavy, scratch, timed
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import stores

MB, RATE = 400, 8e6


def ours(url):
    """The seconds from the end of the build to the end of a launch that takes one step at most."""

    class Timed(Heavy):
        def setup(self):
            self.began = time.perf_counter()

    engine = Timed(heavy("", MB).config.model_dump(), f"run_dir={url}", "train.steps=1")
    engine.fit()
    return time.perf_counter() - engine.began


def torchs(url):
    state = heavy("", MB).build_model().state_dict()
    save = timed(lambda: dcp.save(state, storage_writer=FsspecWriter(url, sync_files=False)))
    return save, timed(lambda: dcp.load(state, storage_reader=FsspecReader(url)))


def measure():
    with (
        scratch() as folder,
        stores.serving("s3", folder) as port,
        stores.new_bucket("s3", port) as link,
    ):
        link.rate = RATE
        os.environ.update(link.env)
        own = apart(ours, link.url), apart(ours, link.url)
        theirs = apart(torchs, f"{link.url}-dcp")
    for what, seconds, other in zip(("save", "resume"), own, theirs, strict=True):
        what = f"speed of a {MB} MB {what} in a bucket"
        yield what, "one stream's limit", MB * 1e6 / RATE / seconds, ">=", 4
        yield what, "torch.distributed.checkpoint", other / seconds, "", None
