"""Python runs this in each interpreter that a test starts, since this folder is on its path."""

import gc

gc.set_threshold(50_000)  # by default, a third of the time to import torch goes to the collector
