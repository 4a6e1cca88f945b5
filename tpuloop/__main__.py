import sys

from tpuloop.cli import main

sys.exit(main())
