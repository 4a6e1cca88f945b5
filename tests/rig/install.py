"""Install the rig into this environment, which has torch-tpu and xla-cpu-pjrt but no libtpu."""

import subprocess
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
SITE = Path(sysconfig.get_path("purelib"))
CPU = SITE / "xla_plugins/xla_cpu_pjrt"

# TorchTPU asks the libtpu package for the path of its plugin.
LIBTPU = """import os


def configure_library_path():
    os.environ["TPU_LIBRARY_PATH"] = os.path.join(os.path.dirname(__file__), "tpu_rig_plugin.so")
"""

if __name__ == "__main__":
    where = f'-DCPU_PLUGIN="{CPU / "xla_cpu_pjrt.so"}"'
    flags = ["-shared", "-fPIC", where, "-I", CPU / "include", "-o", SITE / "tpu_rig_plugin.so"]
    subprocess.run(["cc", *flags, HERE / "plugin.c", "-ldl"], check=True)
    (SITE / "libtpu.py").write_text(LIBTPU)

    # `import torch` calls this entry point, as it does TorchTPU's own.
    (SITE / "tpu_rig.pth").write_text(f"{HERE}\n")
    record = SITE / "tpu_rig-0.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: tpu-rig\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[torch.backends]\ntpu_rig = tpu_rig:start\n")
