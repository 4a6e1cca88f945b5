"""Start a launch and wind it up. Nothing in run_dir changes until all is built and checked."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tpuloop import backends, config_file
from tpuloop.checkpoint.folder import RunFolder
from tpuloop.checkpoint.launch import CONFIG, Launch, Lock, check_is_ours
from tpuloop.checkpoint.manifest import About
from tpuloop.checkpoint.reading import Checkpoint
from tpuloop.config import Config, settings
from tpuloop.errors import ConfigError, Error, Interrupted
from tpuloop.loop import building, hosts, plan, resuming, saving
from tpuloop.loop.observing import Observer
from tpuloop.loop.recording import Recorder
from tpuloop.loop.run import Run
from tpuloop.process import interactive
from tpuloop.report import summary
from tpuloop.runtime import phases
from tpuloop.runtime.ranks import Ranks
from tpuloop.runtime.requests import Requests
from tpuloop.runtime.signals import Signals
from tpuloop.runtime.supervisor import supervised
from tpuloop.runtime.watchdog import Watchdog

if TYPE_CHECKING:
    from tpuloop.engine import Engine


@contextlib.contextmanager
def training(engine: Engine) -> Iterator[Run]:
    """A run that is ready for its next step. On the way out, its last save is committed."""
    config = engine.config
    with _connected(engine, config) as run:
        folder = RunFolder(config.run_dir, run.patience_s)
        signals = Signals(
            announce=run.ranks.rank == 0 and not supervised(), supervised=supervised()
        )
        run.requests = Requests(run.ranks, signals)
        with contextlib.closing(Lock(folder)) as lock:
            _prepare(engine, run, folder, lock)
            with signals, _settled(run):
                yield run
    if run.requests.signal == signal.SIGINT and interactive():
        raise KeyboardInterrupt
    if run.requests.signal:
        raise Interrupted(run.requests.signal)


def restored(engine: Engine, on_cpu: bool) -> Run:
    """The run as its last checkpoint has it, for looking at. It changes nothing in run_dir."""
    config = engine.config
    if on_cpu:
        train = config.train.model_copy(update={"precision": "fp32"})
        config = config.model_copy(update={"device": "cpu", "train": train})
    with _connected(engine, config) as run:
        run.requests = Requests(run.ranks, Signals())
        origin = resuming.find_origin(run, RunFolder(config.run_dir, run.patience_s))
        _build(engine, run, origin)
        if origin is not None:
            resuming.restore(run, origin, training=False)
    return run


@contextlib.contextmanager
def _connected(engine: Engine, config: Config) -> Iterator[Run]:
    timeout_s = config.parallel.timeout_s
    with Watchdog(timeout_s) as watchdog:
        ranks = Ranks.join(timeout_s, cuda=backends.resolve(config.device)[0] == "cuda")
        watchdog.watch(ranks)
        hosts.check_processes(config)
        hosts.check_configs(config, ranks)
        backend = backends.open_backend(config.device, config.parallel.shard, ranks.group)
        if backend.group is not ranks.group:  # a pod's hosts meet through the TPU's runtime
            ranks = Ranks.join(timeout_s)
            watchdog.watch(ranks)
            hosts.check_configs(config, ranks)

        plan.check_batch_size(config.data.batch_size, config.train.accumulate, backend.chips)
        if config.train.precision not in backend.precisions:
            raise ConfigError(
                f"train.precision: {config.train.precision} needs CUDA without parallel.shard, "
                f"and this is {backend.layout}. Use bf16."
            )
        if config.train.compile_cache:
            backend.keep_compiled_in(Path(config.train.compile_cache).expanduser().absolute())
        run = Run(config, backend, ranks, watchdog)
        engine._run, engine.state = run, run.state
        yield run


def _build(engine: Engine, run: Run, origin: resuming.Origin | None) -> None:
    saved = origin.newest(run) if origin else None
    run.watchdog.phase(phases.BUILDING, bounded=False)
    building.build(engine, run, saved)
    resuming.set_length(run, saved.manifest if saved else About(step=0))
    hosts.check_equal(run.ranks, "the length of data.train", run.length)
    hosts.check_equal(run.ranks, "what is tracked", sorted(run.state._objects()))


def _prepare(engine: Engine, run: Run, folder: RunFolder, lock: Lock) -> None:
    leads = run.ranks.rank == 0
    if leads:
        check_is_ours(folder)
        lock.acquire(create=False)  # a live run is refused before the slow work
    origin = resuming.find_origin(run, folder)
    if origin is not None and origin.own:
        hosts.check_all_see(run, folder, origin)
    _build(engine, run, origin)
    saving.check_can_save(run)
    checkpoint, news = resuming.restore(run, origin, training=True) if origin else (None, [])
    building.check_schedule_length(run)
    extras = saving.collect_extras(engine.save_extras) if leads else {}
    run.recorder = Recorder(run.config.log) if leads else None
    run.count_compiles("starting")

    launch = _claim(run, folder, lock)
    # Until that claim, an earlier launch was free to save. Now it is not, so look once more.
    again = resuming.find_origin(run, folder)
    if again and again.own and (origin is None or not origin.own or origin.names != again.names):
        origin = again
        checkpoint, news = resuming.restore(run, origin, training=True)
    if run.recorder:
        if origin is not None and origin.own:
            launch.set_aside({name: why for name, why in origin.damaged.items() if name})
        folder.storage.replace(CONFIG, config_file.dump(settings(run.config)).encode())
        run.recorder.start(launch, run.state.step, checkpoint.metrics() if checkpoint else b"")
    run.saver = saving.Saver(run, launch, extras)
    run.observer = Observer(run, folder.storage)
    if checkpoint is not None and origin is not None and origin.own:
        run.saver.note_resumed(checkpoint.url, run.state.step, checkpoint.manifest.progress)
    _introduce(run, checkpoint, news)


def _claim(run: Run, folder: RunFolder, lock: Lock) -> Launch:
    ticket = None
    if run.ranks.rank == 0:
        lock.acquire(create=True)
        launch = Launch.take(folder)
        ticket = launch.number, launch.token
    launch = Launch(folder, *run.ranks.first(ticket))
    hosts.wait_to_see(run, folder, launch.is_visible)
    return launch


@contextlib.contextmanager
def _settled(run: Run) -> Iterator[None]:
    """However the loop ends, the save in flight is worth having."""
    try:
        yield
    except (Exception, SystemExit):
        try:
            run.saver.wait()
        except Error as second:
            run.console.warn(str(second))
        raise
    except GeneratorExit:  # the caller left steps() early
        run.saver.wait()
        raise
    finally:
        run.console.end()
        run.observer.close()
        if run.recorder:
            run.recorder.close()
    run.saver.wait()
    run.watchdog.phase(phases.AGREEING)
    run.requests.interrupted()  # one may have come during that wait
    run.console.say(
        summary.ending(run.state.step, run.progress, run.requests.signal, run.saver.latest)
    )
    restarts = run.recorder.restarts if run.recorder else []
    run.console.say(summary.time_spent(run.seconds(), run.state.step, restarts))


def _introduce(run: Run, checkpoint: Checkpoint | None, news: list[str]) -> None:
    config, say = run.config, run.console.say
    say(f"Training on {run.backend.layout}: {summary.parameters(run.state.model)}")
    say(
        summary.batches(
            config.data.batch_size,
            config.train.accumulate,
            run.backend.chips,
            run.length,
            run.known_steps,
        )
    )
    if config.parallel.shard and not run.backend.shards:
        run.console.warn("parallel.shard is set, but there is only one device to shard over")
    if config.eval.batch_size not in (None, run.eval_batch_size):
        say(f"eval.batch_size is rounded up to {run.eval_batch_size}, to fill every device.")
    if checkpoint is not None:
        say(f"Resumed at step {run.state.step} from {checkpoint.url}")
        for line in news:
            say(f"  {line}")
