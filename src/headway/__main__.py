"""`python -m headway`."""

import sys

from headway.lab.cli.parser import main

if __name__ == "__main__":
    sys.exit(main())
