"""`python -m rankmap.check`, which is `rankmap check`."""

import sys

from rankmap import _cli

__all__: list[str] = []

if __name__ == "__main__":
    sys.exit(_cli.main(["check", *sys.argv[1:]]))
