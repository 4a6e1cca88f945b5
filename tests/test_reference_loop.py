"""The loop that people paste into their own projects, run with no tpuloop to lean on."""

import os
import re
import runpy
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from harness import ROOT, Child, assert_same, free_port, isolated, until

pytestmark = pytest.mark.xla

EXAMPLE = ROOT / "examples/reference_loop.py"
FOUR_DEVICES = {"CPU_NUM_DEVICES": 4}
STEPS, BATCH_SIZE, STEPS_PER_EPOCH = 200, 128, 11


@pytest.fixture(autouse=True)
def copied_out(own_folder):
    shutil.copy(EXAMPLE, ".")


def block(package):
    """Make a package fail to import, even though this forked process may already hold it."""
    loaded = [name for name in sys.modules if name.startswith(f"{package}.")]
    sys.modules.update(dict.fromkeys([package, *loaded]))


def launch(run_dir):
    """`python reference_loop.py RUN_DIR`, without a fresh interpreter's slow start."""

    def run():
        block("tpuloop")
        sys.argv = ["reference_loop.py", run_dir]
        runpy.run_path("reference_loop.py", run_name="__main__")

    return Child(run, FOUR_DEVICES)


def imported():
    """The copy as a module, in a process of its own."""
    block("tpuloop")
    sys.path.insert(0, ".")
    import reference_loop

    return reference_loop


def opened_without_xla(run_dir):
    def read():
        block("torch_xla")
        return torch.load(f"{run_dir}/checkpoint.pt")

    return isolated(read)


def test_it_has_at_most_200_lines():
    assert len(EXAMPLE.read_text().splitlines()) <= 200


def test_a_run_killed_in_mid_epoch_ends_as_a_straight_run_does():
    straight, killed = launch("straight"), launch("run")
    killed.wait_for("step 75:")
    killed.kill()
    assert killed.wait().code == -signal.SIGKILL
    start = opened_without_xla("run")["step"]
    assert 0 < start < STEPS and start % STEPS_PER_EPOCH

    resumed, expected = launch("run").wait().ok().out, straight.wait().ok().out
    assert resumed.startswith(f"Starting at step {start} on 4 x CPU\n")
    assert resumed.splitlines()[1:] == re.split(f"step {start}: .*\n", expected)[1].splitlines()
    assert float(re.search(r"accuracy: ([\d.]+)%", resumed)[1]) >= 97

    end = opened_without_xla("run")
    assert_same(end, opened_without_xla("straight"))
    assert end["step"] == end["scheduler"]["last_epoch"] == STEPS
    assert {state["step"].item() for state in end["optimizer"]["state"].values()} == {STEPS}
    assert torch.equal(end["model"]["1.0.weight"], end["model"]["2.0.weight"])  # still tied


def test_a_resume_reads_only_new_samples_and_a_failed_read_is_not_a_finish():
    def watch():
        import torch_xla

        loop, reads, splits = imported(), [], set()
        fetch = loop.NoisyDigits.__getitem__

        def recorded(dataset, key):
            if len(reads) == limit:
                raise OSError("unreadable sample")
            reads.append(key)
            return fetch(dataset, key)

        def no_training(model, optimizer, batch):
            splits.update(map(torch_xla._XLAC._get_xla_sharding_spec, batch.values()))
            optimizer.step()

        loop.NoisyDigits.__getitem__, loop.train_step = recorded, no_training
        loop.SAVE_EVERY = 7
        launches = []
        for steps in (13, 6):  # the first gets into its second epoch, and has saved only step 7
            limit = steps * BATCH_SIZE
            with pytest.raises(RuntimeError, match="the data ended at step 13 of 200"):
                loop.main(Path("run"))
            launches.append(reads.copy())
            reads.clear()
        return *launches, splits

    first, second, splits = isolated(watch, env=FOUR_DEVICES)
    assert len(set(first)) == 13 * BATCH_SIZE
    assert second == first[7 * BATCH_SIZE :]
    assert splits == {"{devices=[4,1]0,1,2,3}", "{devices=[4]0,1,2,3}"}


def test_a_half_written_save_is_ignored():
    def die_while_saving():
        loop, path = imported(), Path("run/checkpoint.pt")
        loop.save(path, {"step": 1})

        def die_half_way(state, file):
            whole(state, file)
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

        whole, torch.save = torch.save, die_half_way
        loop.save(path, {"step": 2})

    def go_on():
        loop, path = imported(), Path("run/checkpoint.pt")
        found = loop.load(path)
        loop.save(path, {"step": 3})
        return found, loop.load(path)

    assert Child(die_while_saving).wait().code == -signal.SIGKILL
    assert len(os.listdir("run")) == 2
    assert isolated(go_on) == ({"step": 1}, {"step": 3})
    assert os.listdir("run") == ["checkpoint.pt"]


def test_two_hosts_share_the_rows_and_one_save():
    """XLA's CPU device cannot span processes, so each is told its place. They meet for real."""

    def host(index):
        loop = imported()
        loop.xr.use_spmd()
        loop.xr.process_index, loop.xr.process_count = lambda: index, lambda: 2
        loop.dist.init_process_group("gloo", init_method="xla://")
        torch.save(next(loop.batch_keys(BATCH_SIZE, 0)), f"rows-{index}")

        path = Path("shared/checkpoint.pt")
        if index == 0:  # host 1 is there first, and must wait for the file
            until(Path("rows-1").exists)
            time.sleep(0.5)
        loop.save(path, {"step": 5, "writer": torch.tensor(index).to("xla")})
        assert_same(loop.load(path), {"step": 5, "writer": torch.tensor(0)})

        unshared = Path(f"disk-{index}/checkpoint.pt")
        loop.save(unshared, {"step": 5})
        with pytest.raises(RuntimeError, match=r"found steps \[5, 0\]"):
            loop.load(unshared)

    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for child in [Child(lambda index=index: host(index), env) for index in (0, 1)]:
        child.wait().ok()
    rows = [[row for _, row in torch.load(f"rows-{index}")] for index in (0, 1)]
    assert len(rows[0]) == len(rows[1]) and sorted(rows[0] + rows[1]) == list(range(BATCH_SIZE))
