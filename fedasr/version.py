"""The version of this release, and of the libraries that decide a result."""

from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

VERSION = "0.3.0"
_LIBRARIES = ("flwr", "numpy", "scikit-learn", "torch", "torchaudio", "transformers")


def versions() -> dict[str, str]:
    return {"fedasr": VERSION, **library_versions(_LIBRARIES)}


@cache
def library_versions(libraries: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for library in libraries:
        with suppress(PackageNotFoundError):
            found[library] = version(library)
    return found
