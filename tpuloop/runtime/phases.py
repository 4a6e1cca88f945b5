"""What a rank can be doing: the words for a stall, and the account that the time goes to."""

from typing import NamedTuple


class Phase(NamedTuple):
    words: str
    account: str


STARTING = Phase("starting", "starting")
BUILDING = Phase("building the job", "starting")
RESTORING = Phase("reading a checkpoint", "starting")
DATA = Phase("waiting for data", "data")
STEP = Phase("in a step", "training")
AGREEING = Phase("waiting for the other ranks", "training")
CALLER = Phase("in the caller's loop over steps()", "training")
EVAL = Phase("in an eval", "eval")
COPYING = Phase("copying a checkpoint to the host", "saving")
WRITING = Phase("waiting for a checkpoint to be written", "saving")
