"""`tpuloop train`: run a config's engine, here or in several processes."""

from tpuloop.config.loader import load_config
from tpuloop.distributed import output
from tpuloop.process import quick_imports


@output.guarded()
def run(config: str, overrides: list[str]) -> int:
    load_config(config, *overrides)  # a typo need not wait for torch to import
    with quick_imports():
        import torch._dynamo  # noqa: F401 (every torch optimizer will)

        from tpuloop.engine import Engine
        from tpuloop.training import launch

    engine = Engine(config, *overrides)
    if launch.needs_processes(engine.config) and type(engine).fit is Engine.fit:
        launch.run_in_processes(engine.config, engine.fit)  # here, fit() would also load the result
    else:
        engine.fit()
    return 0
