"""python -m tpuloop.train config.yaml [dotted.key=value ...]"""

import sys

from tpuloop.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
