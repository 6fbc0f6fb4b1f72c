"""The version of this release, and of the libraries that decide a result."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

VERSION = "0.3.0"
_LIBRARIES = ("flwr", "numpy", "scikit-learn", "torch", "torchaudio", "transformers")


def versions() -> dict[str, str]:
    found = {"fedasr": VERSION}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found[library] = version(library)
    return found
