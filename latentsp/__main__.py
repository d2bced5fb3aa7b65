"""Run the `latentsp` command for `python -m latentsp`."""

import sys

from latentsp.cli.main import main

sys.exit(main())
