"""`python -m headway`."""

import sys

from headway.lab.cli import main

if __name__ == "__main__":
    sys.exit(main())
