"""The notebook example in a real kernel, on each TPU runtime, with a real interrupt."""

import os
import re
import sys
from pathlib import Path

import pytest
from harness import ROOT, isolated, python, tpu_host

import tpuloop


def run_cells(device):
    """What each cell shows. The first `fit()` is interrupted once it has logged a step."""
    import nbformat
    from jupyter_client.manager import start_new_kernel

    book = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    manager, client = start_new_kernel(startup_timeout=120)
    shown = []

    def take(message):
        content = message["content"]
        text = content.get("text") or content.get("data", {}).get("text/plain", "")
        shown[-1] += text + content.get("ename", "") + content.get("evalue", "")
        if len(shown) == 3 and re.search(r"(\| +|step )[1-9]\d*/1000", text) and not interrupts:
            interrupts.append(manager.interrupt_kernel())

    interrupts = []
    for cell in book.cells:
        if cell.cell_type == "code":
            shown.append("")
            code = cell.source.replace('"device": "auto"', f'"device": "{device}"')
            client.execute_interactive(code, output_hook=take, timeout=200, stop_on_error=False)
    manager.shutdown_kernel(now=True)
    return shown


@pytest.mark.parametrize(
    ("device", "host", "layout"),
    [
        pytest.param("xla", {"CPU_NUM_DEVICES": 4}, "SPMD over 4 devices", marks=pytest.mark.xla),
        pytest.param("auto", tpu_host(2), "(TPU), 2 processes", marks=pytest.mark.torchtpu),
    ],
    ids=["xla", "torchtpu"],
)
def test_it_installs_nothing_else_and_resumes_after_an_interrupt(device, host, layout):
    python("-m", "pip", "wheel", "--no-deps", ROOT).ok()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**host, "PATH": path, "IPYTHONDIR": Path("ipython").absolute()}
    env |= {"PIP_DRY_RUN": 1, "PYTHONPATH": ""}
    install, _, stopped, resumed, on_cpu, is_equal = isolated(run_cells, device, env=env)

    assert "Requirement already satisfied: torch>=" in install and "ERROR" not in install
    assert set(re.findall(r"Would install (.*\S)", install)) <= {
        f"tpuloop-{tpuloop.__version__}"
    }, install
    assert layout in stopped and "KeyboardInterrupt" in stopped, stopped
    (step,) = re.findall(r"Stopped by SIGINT at step (\d+)", stopped)
    assert f"Resumed at step {step}" in resumed and "Changed" not in resumed, resumed
    assert "Finished at step 1000" in resumed and "warning" not in resumed, resumed
    assert "CPU, 2 processes" in on_cpu and "State(step=1050" in on_cpu, on_cpu
    assert is_equal == "True"
