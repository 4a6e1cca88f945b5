"""Train what a config describes, or go on from its last checkpoint."""

import argparse

from tpuloop.process import quick_imports


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", default=[], metavar="dotted.key=value")


def run(options: argparse.Namespace) -> int:
    from tpuloop.config.loader import load_config

    load_config(options.config, *options.overrides)  # a typo need not wait for torch to import
    with quick_imports():
        from tpuloop.engine import Engine
        from tpuloop.training import launch

    engine = Engine(options.config, *options.overrides)
    if launch.needs_processes(engine.config) and type(engine).fit is Engine.fit:
        launch.run_in_processes(engine.config, engine.fit)  # here, fit() would also load the result
    else:
        engine.fit()
    return 0
