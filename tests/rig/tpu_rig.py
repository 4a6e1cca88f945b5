"""With RIG_CHIPS=N, `import torch` finds a host with N chips, and the real TorchTPU runs on them.

Its operators, generator, caches and compiler back end are its own. The chips are XLA's CPU plugin,
and the wire between them is tpu_wire.py. Run install.py once in the environment.
"""

import os


def start():
    chips = int(os.environ.get("RIG_CHIPS", 0))
    if not chips:
        return
    # With a thread for each core, the plugin deadlocks once the host runs ahead of it.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", PJRT_NPROC="16")

    import libtpu
    import torch
    import tpu_wire
    from torch_tpu import _loader
    from torch_tpu._internal.distributed import tpu_distributed
    from torch_tpu._internal.utils import hardware

    libtpu.configure_library_path()
    hardware._scan_pci_tpus = lambda: (chips, hardware._V4_TOPOLOGY)  # which has a slice of two
    tpu_distributed.create_process_group = tpu_wire.connect
    if "WORLD_SIZE" in os.environ:  # each plugin is alone. Python still sees the true size
        os.putenv("WORLD_SIZE", "1")
    _loader.load()
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "1"  # for its ranks, whatever this one began with

    # The fused attention kernels exist only for TPUs.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch._C._set_sdp_use_overrideable(False)
