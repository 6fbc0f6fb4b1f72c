"""The `fedasr` command."""

import importlib

from fedasr.imports import ROOT, packages_of


def main() -> None:
    with packages_of(ROOT):
        importlib.import_module("experiments.cli").main()


if __name__ == "__main__":
    main()
