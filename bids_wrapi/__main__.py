"""Run the command line with `python -m bids_wrapi`."""

import sys

from bids_wrapi.cli.main import main

sys.exit(main())
