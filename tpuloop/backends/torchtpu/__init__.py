"""TorchTPU, the successor of torch_xla: an eager device, with one process for each chip."""
