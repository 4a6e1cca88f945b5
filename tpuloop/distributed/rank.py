"""Where a supervised rank starts."""

import mmap
import os
import pickle
import signal
import sys

from tpuloop.distributed import output
from tpuloop.errors import describe
from tpuloop.process import die_with_parent, quick_imports


@output.guarded()
def main() -> None:
    job, parent = map(int, sys.argv[1:])
    die_with_parent(parent)  # before the slow imports
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # an early Ctrl-C needs no traceback from each

    with quick_imports():
        import torch._dynamo  # noqa: F401 (every torch optimizer will)
        import torch.distributed as dist

        from tpuloop.distributed import torch_settings
        from tpuloop.distributed.group import FAILURE, Board

    try:
        with mmap.mmap(job, 0, access=mmap.ACCESS_READ) as data:  # the ranks share its offset
            settings, work = pickle.loads(data)
        torch_settings.adopt(settings)
        work()
    except Exception as error:  # too early for the watchdog
        status, text = describe(error)
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        Board(store).post(FAILURE, (status, text))
        sys.exit(status)
