"""The `fedasr` command."""

import importlib
import sys

from fedasr.imports import ROOT


def main() -> None:
    # First, so that a `server.py` or `experiments.py` of the user's does not hide our packages.
    sys.path.insert(0, str(ROOT))
    importlib.import_module("experiments.cli").main()


if __name__ == "__main__":
    main()
