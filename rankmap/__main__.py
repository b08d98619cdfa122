"""`python -m rankmap`, which is `rankmap`."""

import sys

from rankmap import _cli

if __name__ == "__main__":
    sys.exit(_cli.main())
