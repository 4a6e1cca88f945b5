"""What ships, run as a user would run it."""

import fcntl
import os
import pty
import re
import shutil
import struct
import sys
import termios
from pathlib import Path

import pytest
from harness import ROOT, fit, isolated, python, rows


def copied(example):
    return shutil.copy(ROOT / "examples" / example, ".")


def test_the_digits_config_reaches_97_percent(device):
    config = ROOT / "configs/digits.yaml"
    out = python("-m", "tpuloop.train", config, f"device={device}").ok().out
    result = rows("runs/digits", "eval/accuracy")[-1]
    assert result["eval/accuracy"] >= 0.97 and result["eval/examples"] == 359
    assert ("XLA is compiling" in out) == (device == "xla")
    assert "step 100/1000: loss " in out and "\r" not in out


@pytest.mark.core
def test_the_digits_example_reaches_97_percent():
    python(copied("digits.py"), "device=cpu").ok()
    assert rows("runs/digits-engine", "eval/accuracy")[-1]["eval/accuracy"] >= 0.97


def test_on_a_terminal_the_bar_starts_at_the_resumed_step():
    fit("train.steps=7")

    def in_terminal():
        reader, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 120, 0, 0))
        os.dup2(terminal, 1)
        fit()
        return os.read(reader, 2**16).decode()

    shown = isolated(in_terminal)
    counts = re.findall(r"\| (\d+)/12", shown)
    assert (counts[0], counts[-1]) == ("7", "12") and "step 8/12" not in shown


@pytest.mark.xla
def test_a_real_kernel_runs_the_notebook():
    script = (
        "import nbclient, nbformat, sys; book = nbformat.read(sys.argv[1], 4);"
        "nbclient.NotebookClient(book, timeout=200).execute();"
        "[print(o.get('text') or o['data']['text/plain']) for c in book.cells "
        "for o in c.get('outputs', [])]"
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {"CPU_NUM_DEVICES": 4, "PATH": path, "IPYTHONDIR": Path("ipython").absolute()}
    out = python("-c", script, copied("notebook.ipynb"), env=env).ok().out
    for text in ("SPMD over 4 devices", "Resumed at step 50", "CPU, 2 processes", "State(step=150"):
        assert text in out
    assert out.split()[-1] == "True"
