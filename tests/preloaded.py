"""A fork server's last import. Its children then never scan, and so never copy, what it holds."""

import gc

gc.freeze()
