"""The `fedasr` command."""

import importlib
import os

from fedasr.plugins import ROOT, packages_of


def main() -> None:
    # Before torch loads: waiting threads would otherwise spin, and starve a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with packages_of(ROOT):
        importlib.import_module("experiments.cli").main()


if __name__ == "__main__":
    main()
