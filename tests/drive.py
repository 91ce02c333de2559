"""The real command line, with the stand-in for SAM: python drive.py LOG SECONDS priors build …"""

import sys

from helpers import Regions

from priorsam.cli.main import main
from priorsam.pipeline.priors.build import BuildOptions

if __name__ == "__main__":
    BuildOptions.engine = Regions(sys.argv.pop(1), float(sys.argv.pop(1)))
    main()
