"""Which runtime and which layout a job gets, as pure functions of the host's facts."""

from typing import Literal, NamedTuple

from tpuloop.distributed import cluster
from tpuloop.distributed.cluster import Environment
from tpuloop.errors import ConfigError

_RESTART = "restart the process (in a notebook, the kernel)"


class Host(NamedTuple):
    """What can be known of a machine and a process without opening a device."""

    env: Environment
    tpu_chips: int = 0
    gpus: int = 0
    installed: frozenset[str] = frozenset()  # of torch_tpu, torch_xla and libtpu
    loaded: frozenset[str] = frozenset()  # of the same
    group_size: int = 1  # of a process group that is open already


class Choice(NamedTuple):
    runtime: str  # torch's name for the device: cpu, cuda, xla, or tpu for TorchTPU
    # "spmd": this process drives all of its host's chips. "replica": it is one of several that
    # have a chip each. "supervisor": it starts those.
    role: Literal["alone", "spmd", "replica", "supervisor"]
    warning: str | None = None


def runtime(device: str, host: Host) -> str:
    """The type of device that the `device` setting means here. `choose` says if it can work."""
    kind = device.partition(":")[0]
    if kind not in ("auto", "tpu"):
        return kind
    if "torch_tpu" in host.loaded:
        return "tpu"
    if kind == "tpu" or _xla_device(host) == "TPU" or _xla_missed_the_tpu(host):
        return "xla"
    return "cuda" if host.gpus else "cpu"


def auto_compile(device: str, host: Host) -> bool:
    return runtime(device, host) in ("xla", "tpu")


def auto_processes(device: str, host: Host) -> int:
    """One for each chip, unless a launcher has started them, or one process can drive them all."""
    kind = runtime(device, host)
    if kind not in ("tpu", "cuda") or ":" in device:
        return 1
    if cluster.rank_info(host.env).has_own_chip or host.group_size > 1:
        return 1
    return max(chips_of(kind, host), 1)


def choose(device: str, processes: int, host: Host) -> Choice:
    """Refuses what cannot work, and warns of chips that would be left idle."""
    kind, place = runtime(device, host), cluster.rank_info(host.env)
    if problem := _runtime_problem(device, kind, host):
        raise ConfigError(f"device: {device}: {problem}")
    chips, named = chips_of(kind, host), ":" in device
    warning = None
    if device == "auto" and host.tpu_chips and kind not in ("xla", "tpu"):
        warning = (
            f"this host has a TPU, but PJRT_DEVICE={host.env['PJRT_DEVICE']} is set, so the run "
            f"uses {kind}. Unset it to use the TPU, or set device={kind}."
        )

    if processes > 1 and not place.has_own_chip:
        _check_count(device, kind, processes, host)
        return Choice(kind, "supervisor", warning)
    if place.size > 1 and processes not in (1, place.local_size):
        raise ConfigError(
            f"parallel.processes is {processes}, but torchrun started {place.local_size} on this "
            "host. Leave it at 1 under torchrun, or set it to auto."
        )
    if kind == "xla" and not named and place.local_size == 1 and _can_run_spmd(chips, host):
        return Choice(kind, "spmd")

    several = max(place.size, host.group_size) > 1
    if kind == "tpu" and place.size > 1 and not place.has_own_chip and chips > 1:
        raise ConfigError(
            f"RANK and WORLD_SIZE give this host one process, but TorchTPU needs one for each of "
            f"its {chips} chips. Set parallel.processes=auto."
        )
    if kind in ("tpu", "cuda") and not named and chips > 1 and (advice := _to_use_all(chips, host)):
        what = "GPUs" if kind == "cuda" else "TPU chips"
        warning = f"the run uses 1 of this host's {chips} {what}. {advice}"
    return Choice(kind, "replica" if several else "alone", warning)


def check_lone_host(host: Host) -> str | None:
    """For SPMD, once the runtime has found no other host. Returns a warning, if one is due."""
    place = cluster.rank_info(host.env)
    size = max(place.size, host.group_size)
    if size == 1:
        return None
    if place.rank > 0 or place.has_own_chip or host.group_size > 1:
        raise ConfigError(
            f"this process is one of {size} ranks, and has all of its host's chips, which means "
            "SPMD. But XLA's devices have no other host, and SPMD cannot join separate TPUs. Use "
            "a pod, or one process for each chip. To train on this host alone, unset RANK."
        )
    return (
        f"WORLD_SIZE is {size}, but XLA's devices have no other host, so this process trains "
        "alone, on all of its chips."
    )


def own_gpu(host: Host) -> int:
    """A replica's GPU. A scheduler that sets no LOCAL_RANK may show each task only its own."""
    shown_one = host.gpus == 1 and "LOCAL_RANK" not in host.env
    return 0 if shown_one else cluster.rank_info(host.env).local_rank


def _runtime_problem(device: str, kind: str, host: Host) -> str | None:
    if kind != "xla":
        return None
    if "torch_tpu" in host.loaded:
        return "this host has TorchTPU, which replaces torch_xla. Set device=tpu."
    if device == "tpu" and not host.tpu_chips and _xla_device(host) != "TPU":
        return "this host has no TPU. In a notebook, choose a TPU runtime. Or set device=auto."
    if "torch_xla" not in host.installed:
        if host.tpu_chips and "torch_tpu" in host.installed:
            return (
                "TorchTPU is installed, but it did not load with torch. It needs the TPU's files "
                "in /dev/vfio, and TORCH_DEVICE_BACKEND_AUTOLOAD must not be 0. If it was "
                f"installed just now, {_RESTART}."
            )
        if host.tpu_chips:
            return f"this host has a TPU, but neither TorchTPU nor torch_xla. {_install('tpu')}"
        return f"it needs torch_xla here. {_install('xla')}"
    if _xla_missed_the_tpu(host) and "libtpu" in host.installed:
        return f"torch_xla was imported before libtpu was installed: {_RESTART}."
    if host.tpu_chips and "libtpu" not in host.installed:
        return f"this host has a TPU but no libtpu, so XLA would use the CPU. {_install('tpu')}"
    if device == "tpu" and _xla_device(host) != "TPU":
        return f"PJRT_DEVICE={_xla_device(host)} keeps torch_xla off the TPU. Unset it."
    return None


def _check_count(device: str, kind: str, processes: int, host: Host) -> None:
    chips = chips_of(kind, host)
    if ":" in device:
        raise ConfigError(f"device: {device} is one chip, so it cannot serve several processes")
    if kind == "tpu" and processes != chips:
        raise ConfigError(
            f"parallel.processes is {processes}, but TorchTPU runs on one chip or on all, and this "
            f"host has {chips}. Set it to auto."
        )
    if kind == "tpu" and cluster.slices(host.env) > 1:
        raise ConfigError(
            "parallel.processes starts TorchTPU on one slice, and MEGASCALE_NUM_SLICES says that "
            "there are several. Start the ranks with torchrun."
        )


def _can_run_spmd(chips: int, host: Host) -> bool:
    if host.env.get("XLA_USE_SPMD") == "1":  # torch_xla notes there that it has begun to
        return True
    has_peers = cluster.rank_info(host.env).has_own_chip or host.group_size > 1
    return chips > 1 and (_xla_device(host) == "TPU" or not has_peers)  # CPUs cannot span hosts


def chips_of(kind: str, host: Host) -> int:
    if kind == "xla" and _xla_device(host) != "TPU":
        return int(host.env.get("CPU_NUM_DEVICES") or 1)
    return {"cpu": 1, "cuda": host.gpus}.get(kind, host.tpu_chips)


def _xla_device(host: Host) -> str:
    return host.env.get("PJRT_DEVICE") or ("TPU" if host.tpu_chips else "CPU")


def _xla_missed_the_tpu(host: Host) -> bool:
    """If torch_xla finds no libtpu when it is imported, it sets PJRT_DEVICE=CPU itself."""
    return host.tpu_chips > 0 and "torch_xla" in host.loaded and "libtpu" not in host.loaded


def _install(extra: str) -> str:
    return (
        f'Install tpuloop\'s `{extra}` extra (pip install ".[{extra}]" in its checkout), and '
        f"{_RESTART}. Or set device=cpu."
    )


def _to_use_all(chips: int, host: Host) -> str | None:
    """None if other ranks may have the other chips."""
    place = cluster.rank_info(host.env)
    if place.size > 1 and host.env.get("LOCAL_WORLD_SIZE") == "1":
        return f"Give torchrun --nproc-per-node={chips}."
    if place.has_own_chip or (place.size == 1 and host.group_size > 1):
        return None
    return "Set parallel.processes=auto to use them all."
