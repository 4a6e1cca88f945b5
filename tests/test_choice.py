"""The runtime, the layout and the meeting place that each real environment gets."""

import pytest

from tpuloop.backends import choice
from tpuloop.backends.choice import Host
from tpuloop.distributed import cluster
from tpuloop.distributed.cluster import Hosts
from tpuloop.distributed.group import gloo_interface
from tpuloop.errors import ConfigError

pytestmark = pytest.mark.core

TORCHTPU = dict.fromkeys(["installed", "loaded"], frozenset({"torch_tpu", "libtpu"}))
XLA = {"installed": frozenset({"torch_xla", "libtpu"})}
XLA_IMPORTED = {**XLA, "loaded": XLA["installed"]}

KAGGLE = {
    "KAGGLE_KERNEL_RUN_TYPE": "Interactive",
    "PJRT_DEVICE": "TPU",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_PROCESS_ADDRESSES": "local",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
GKE_POD = {
    "KUBERNETES_SERVICE_HOST": "10.96.0.1",
    "JOB_COMPLETION_INDEX": "2",
    "TPU_WORKER_ID": "2",
    "TPU_WORKER_HOSTNAMES": "job-0.svc,job-1.svc,job-2.svc,job-3.svc",
}
MULTISLICE = {
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "MEGASCALE_NUM_SLICES": "2",
    "MEGASCALE_SLICE_ID": "1",
    "MEGASCALE_COORDINATOR_ADDRESS": "job-slice-0-0.job:8080",
}
MEETING = {"MASTER_ADDR": "first", "MASTER_PORT": "23456"}
# Kubeflow's PyTorchJob: the second of two pods, with nprocPerNode: 4.
KUBEFLOW = {**MEETING, "RANK": "1", "WORLD_SIZE": "8", "PET_NNODES": "2", "PET_NODE_RANK": "1"}


def srun(tasks_on_a_node, exports=True):
    """The last task of two nodes. Job scripts commonly export torch's names for Slurm's."""
    size = 2 * tasks_on_a_node
    env = {"SLURM_PROCID": size - 1, "SLURM_NTASKS": size, "SLURM_LOCALID": tasks_on_a_node - 1}
    env["SLURM_STEP_TASKS_PER_NODE"] = f"{tasks_on_a_node}(x2)"
    env |= {**MEETING, "RANK": size - 1, "WORLD_SIZE": size} if exports else {}
    return {name: str(value) for name, value in env.items()}


def torchrun(nodes, on_each):
    """The last rank."""
    env = {"RANK": nodes * on_each - 1, "WORLD_SIZE": nodes * on_each, "GROUP_RANK": nodes - 1}
    env |= {"LOCAL_RANK": on_each - 1, "LOCAL_WORLD_SIZE": on_each, **MEETING}
    env |= {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    return {name: str(value) for name, value in env.items()}


AFTER_SPMD = {"PJRT_DEVICE": "TPU", "XLA_USE_SPMD": "1"}

# With device, train.compile and parallel.processes all auto: the runtime, the role, the processes.
AUTO = {
    "a laptop": (Host({}), "cpu alone 1"),
    "a laptop with torch_xla": (Host({"PJRT_DEVICE": "CPU"}, **XLA_IMPORTED), "cpu alone 1"),
    "Colab": (Host({"COLAB_RELEASE_TAG": "x"}, 1, **TORCHTPU), "tpu alone 1"),
    "Colab's earlier image": (Host({"PJRT_DEVICE": "TPU"}, 1, **XLA), "xla alone 1"),
    "Colab with a GPU": (Host({}, gpus=1), "cuda alone 1"),
    "Kaggle": (Host(KAGGLE, 8, **XLA), "xla spmd 1"),
    "Kaggle, fitting again": (Host(KAGGLE | AFTER_SPMD, 8, **XLA_IMPORTED), "xla spmd 1"),
    "Kaggle with two GPUs": (Host({}, gpus=2), "cuda supervisor 2"),
    "a TPU VM with torch_xla": (Host({}, 4, **XLA), "xla spmd 1"),
    "a TPU VM with TorchTPU": (Host({}, 8, **TORCHTPU), "tpu supervisor 8"),
    "a stale PJRT_DEVICE": (Host({"PJRT_DEVICE": "CPU"}, 4, **TORCHTPU), "tpu supervisor 4"),
    "a pod, fitting again": (Host(AFTER_SPMD, 4, **XLA_IMPORTED, group_size=4), "xla spmd 1"),
    "slices of one chip, again": (Host(AFTER_SPMD, 1, **XLA_IMPORTED, group_size=2), "xla spmd 1"),
    "a pod with MASTER_ADDR": (Host({"MASTER_ADDR": "localhost"}, 4, **XLA), "xla spmd 1"),
    "GKE with torch_xla": (Host(GKE_POD, 4, **XLA), "xla spmd 1"),
    "GKE with TorchTPU": (Host(GKE_POD, 4, **TORCHTPU), "tpu supervisor 4"),
    "multislice": (Host(MULTISLICE, 4, **XLA), "xla spmd 1"),
    "Kubeflow with torch_xla": (Host(KUBEFLOW, 4, **XLA), "xla spmd 1"),
    "Kubeflow with TorchTPU": (Host(KUBEFLOW, 4, **TORCHTPU), "tpu supervisor 4"),
    "Kubeflow with GPUs": (Host(KUBEFLOW, gpus=4), "cuda supervisor 4"),
    "Kubeflow with a GPU each": (Host(KUBEFLOW | {"WORLD_SIZE": "2"}, gpus=1), "cuda replica 1"),
    "Slurm, a task a TPU host": (Host(srun(1), 4, **XLA), "xla spmd 1"),
    "Slurm, a task a chip": (Host(srun(4), 4, **XLA), "xla replica 1"),
    "Slurm, a task a GPU host": (Host(srun(1), gpus=4), "cuda supervisor 4"),
    "Slurm, a task a GPU": (Host(srun(4), gpus=4), "cuda replica 1"),
    "Slurm, separate runs": (Host(srun(4, exports=False), gpus=1), "cuda alone 1"),
    "torchrun in Slurm": (Host(srun(1) | torchrun(2, 8), gpus=8), "cuda replica 1"),
    "torchrun on CPUs": (Host(torchrun(2, 1)), "cpu replica 1"),
    "torchrun with TorchTPU": (Host(GKE_POD | torchrun(4, 4), 4, **TORCHTPU), "tpu replica 1"),
    "torchrun, a rank a chip": (Host(torchrun(1, 4), 4, **XLA), "xla replica 1"),
    "torchrun, a rank a TPU host": (Host(torchrun(4, 1), 4, **XLA), "xla spmd 1"),
    "the user's own group": (Host({}, gpus=2, group_size=2), "cuda replica 1"),
    "torch_xla.launch": (
        Host({"PJRT_LOCAL_PROCESS_COUNT": "4"}, 4, **XLA_IMPORTED, group_size=4),
        "xla replica 1",
    ),
}


@pytest.mark.parametrize("name", AUTO)
def test_auto_uses_every_chip_without_a_warning(name):
    host, expected = AUTO[name]
    processes = choice.auto_processes("auto", host)
    chosen = choice.choose("auto", processes, host)
    assert f"{chosen.runtime} {chosen.role} {processes}" == expected and chosen.warning is None
    on_tpu = expected.startswith(("xla", "tpu"))
    assert choice.auto_compile("auto", host) is on_tpu
    if on_tpu:
        assert choice.choose("tpu", processes, host) == chosen


FOUR_CPUS = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "4"}


@pytest.mark.parametrize(
    ("device", "processes", "host", "expected", "warning"),
    [
        ("auto", 1, Host({}, 8, **TORCHTPU), "tpu alone", "1 of this host's 8 TPU chips"),
        ("cuda", 1, Host({}, gpus=2), "cuda alone", "1 of this host's 2 GPUs"),
        ("auto", 1, Host(torchrun(2, 1), gpus=8), "cuda replica", "--nproc-per-node=8"),
        ("auto", 1, Host(KUBEFLOW, gpus=4), "cuda replica", "1 of this host's 4 GPUs"),
        ("auto", 1, Host({"PJRT_DEVICE": "CPU"}, 4, **XLA), "cpu alone", "PJRT_DEVICE=CPU is set"),
        ("auto", 2, Host({"PJRT_DEVICE": "CPU"}, 4), "cpu supervisor", "this host has a TPU"),
        ("cuda:1", 1, Host({}, gpus=2), "cuda alone", None),
        ("cpu", 1, Host({}, 8, **TORCHTPU), "cpu alone", None),
        ("xla:7", 1, Host(KAGGLE, 8, **XLA), "xla alone", None),
        ("xla", 8, Host(KAGGLE, 8, **XLA), "xla supervisor", None),
        ("xla", 1, Host(FOUR_CPUS | KUBEFLOW, **XLA), "xla spmd", None),
        ("xla", 1, Host(FOUR_CPUS | torchrun(2, 1), **XLA), "xla replica", None),
        ("cpu", 4, Host(torchrun(2, 4)), "cpu replica", None),
    ],
)
def test_chips_are_left_idle_only_by_name_or_with_a_warning(
    device, processes, host, expected, warning
):
    chosen = choice.choose(device, processes, host)
    assert f"{chosen.runtime} {chosen.role}" == expected
    assert chosen.warning is None if warning is None else warning in chosen.warning


ONLY_XLA = frozenset({"torch_xla"})


@pytest.mark.parametrize(
    ("device", "processes", "host", "message"),
    [
        ("tpu", 1, Host({}), "this host has no TPU"),
        ("tpu", 1, Host(FOUR_CPUS, gpus=1, **XLA), "this host has no TPU"),
        ("tpu", 1, Host({"PJRT_DEVICE": "CPU"}, 4, **XLA), "PJRT_DEVICE=CPU keeps torch_xla off"),
        ("xla", 1, Host({}), "needs torch_xla here.*`xla` extra"),
        ("xla", 1, Host({}, 1, **TORCHTPU), "Set device=tpu"),
        ("auto", 1, Host({}, 4), "neither TorchTPU nor torch_xla"),
        ("auto", 1, Host({}, 4, installed=TORCHTPU["installed"]), "did not load with torch"),
        ("auto", 1, Host({}, 4, installed=ONLY_XLA), "a TPU but no libtpu"),
        ("auto", 1, Host({"PJRT_DEVICE": "CPU"}, 4, 1, ONLY_XLA, ONLY_XLA), "a TPU but no libtpu"),
        ("auto", 1, Host({"PJRT_DEVICE": "CPU"}, 4, **XLA, loaded=ONLY_XLA), "imported before"),
        ("auto", 2, Host({}, 8, **TORCHTPU), "on one chip or on all, and this host has 8"),
        ("auto", 4, Host(MULTISLICE, 4, **TORCHTPU), "MEGASCALE_NUM_SLICES"),
        ("auto", 1, Host(KUBEFLOW, 4, **TORCHTPU), "Set parallel.processes=auto"),
        ("cuda:0", 2, Host({}, gpus=2), "is one chip"),
        ("cpu", 2, Host(torchrun(1, 4)), "torchrun started 4 on this host"),
        ("cpu", 1, Host({"RANK": "one", "WORLD_SIZE": "2"}), "RANK should be a number, not 'one'"),
        ("cpu", 1, Host({"RANK": "2", "WORLD_SIZE": "2"}), "RANK goes from 0 to 1, not to 2"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(device, processes, host, message):
    with pytest.raises(ConfigError, match=message):
        choice.choose(device, processes, host)


def test_spmd_without_other_hosts_goes_on_only_where_no_other_rank_can_be_waiting():
    assert choice.check_lone_host(Host(KAGGLE)) is None
    assert "trains alone" in choice.check_lone_host(Host(KUBEFLOW | {"RANK": "0"}))
    for host in (Host(KUBEFLOW), Host(torchrun(2, 1) | {"RANK": "0"}), Host({}, group_size=2)):
        with pytest.raises(ConfigError, match="cannot join separate TPUs"):
            choice.check_lone_host(host)


@pytest.mark.parametrize(
    ("env", "gpus", "index"),
    [(torchrun(2, 4), 4, 3), (torchrun(2, 4), 1, 3), (srun(4), 4, 3), (srun(4), 1, 0)],
)
def test_a_replica_takes_its_own_gpu(env, gpus, index):
    assert choice.own_gpu(Host(env, gpus=gpus)) == index


@pytest.mark.parametrize(
    ("env", "by_schedule", "by_pod"),
    [
        ({}, None, None),
        (KAGGLE, None, None),
        ({"MASTER_ADDR": "localhost"}, None, None),
        (srun(1, exports=False), None, None),
        (KUBEFLOW | {"RANK": "0", "PET_NNODES": "1"}, None, None),
        (KUBEFLOW, Hosts(2, 1, "first", 23456, False), None),
        (srun(1) | {"RANK": "0"}, Hosts(2, 0, "first", 23456, True), None),
        (torchrun(2, 1) | {"RANK": "0"}, Hosts(2, 0, "first", 23456, False), None),
        (GKE_POD, None, Hosts(4, 2, "job-0.svc", 29500, False)),
        (GKE_POD | {"TPU_WORKER_ID": "0"}, None, Hosts(4, 0, "job-0.svc", 29500, True)),
        (MULTISLICE, None, Hosts(2, 1, "job-slice-0-0.job", 29500, False)),
        (MULTISLICE | GKE_POD, None, Hosts(8, 6, "job-slice-0-0.job", 29500, False)),
    ],
)
def test_hosts_meet_at_the_first_of_them(env, by_schedule, by_pod):
    assert (cluster.scheduled_hosts(env), cluster.pod_hosts(env)) == (by_schedule, by_pod)
    assert cluster.supervised_hosts(env, by_pod=False) == by_schedule
    assert cluster.supervised_hosts(env, by_pod=True) == (by_pod or by_schedule)


def test_a_pods_host_that_does_not_know_its_number_is_not_taken_for_a_lone_one():
    with pytest.raises(ConfigError, match="TPU_WORKER_ID"):
        cluster.supervised_hosts({"TPU_WORKER_HOSTNAMES": "a,b"}, by_pod=True)


# A default route over eth0, 172.17.0.0/16 over docker0, and 10.1.0.0/16 over ib0.
ROUTES = """Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT
wlan0 00000000 0101A8C0 0003 0 0 600 00000000 0 0 0
eth0 00000000 0100000A 0003 0 0 100 00000000 0 0 0
docker0 000011AC 00000000 0001 0 0 0 0000FFFF 0 0 0
ib0 0000010A 00000000 0001 0 0 0 0000FFFF 0 0 0
"""


@pytest.mark.parametrize(
    ("own", "name", "meeting", "interface"),
    [
        ("127.0.1.1", "node0", "10.1.0.5", "ib0"),
        ("127.0.1.1", "node0", "10.2.0.5", "eth0"),
        ("127.0.1.1", "node0", "127.0.1.1", "eth0"),  # this is node0
        (None, "10.1.0.5", "10.1.0.5", "ib0"),
        ("10.1.0.6", "node0", "10.1.0.5", ""),
        ("127.0.1.1", "localhost", "127.0.0.1", ""),
        ("127.0.1.1", "127.0.0.1", "127.0.0.1", ""),
    ],
)
def test_gloo_is_kept_off_the_loopback_between_hosts(own, name, meeting, interface):
    assert gloo_interface(own, name, meeting, ROUTES) == interface
