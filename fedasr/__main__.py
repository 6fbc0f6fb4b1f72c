"""The `fedasr` command."""

import atexit
import gc
import importlib
import os

from fedasr.plugins import ROOT, packages_of


def main() -> None:
    # Before torch loads: waiting threads would otherwise spin, and starve a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # The libraries make a million objects, which would be searched for garbage again and again.
    gc.set_threshold(700, 10, 1000)
    atexit.register(gc.freeze)
    with packages_of(ROOT):
        importlib.import_module("experiments.cli").main()


if __name__ == "__main__":
    main()
