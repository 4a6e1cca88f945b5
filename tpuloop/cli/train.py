"""Train what a config describes, or go on from its last checkpoint."""

import argparse

from tpuloop.process import quick_imports


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", default=[], metavar="dotted.key=value")


def run(options: argparse.Namespace) -> int:
    from tpuloop.config import load_config

    load_config(options.config, *options.overrides)  # a typo need not wait for torch to import
    with quick_imports():
        from tpuloop.engine import Engine

    engine = Engine(options.config, *options.overrides)
    if engine._needs_launch() and not engine._overrides("fit"):
        engine._launch()  # fit() would also load the result, for nobody
    else:
        engine.fit()
    return 0
