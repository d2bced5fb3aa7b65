import sys

from latentsp.cli.main import main

sys.exit(main())
