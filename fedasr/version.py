"""The version of this release, and of the libraries that decide a result."""

from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from fedasr.errors import InputError

VERSION = "0.3.0"
_FLOWER_FOR_THE_ENGINE = (1, 42)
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


def check_flower_engine() -> None:
    """The mods work with older releases of Flower than the launcher and the ServerApp do."""
    installed = version("flwr")
    if tuple(int(part) for part in installed.split(".")[:2]) < _FLOWER_FOR_THE_ENGINE:
        least = ".".join(map(str, _FLOWER_FOR_THE_ENGINE))
        raise InputError(
            f"The flower engine needs Flower {least}, and {installed} is installed. Use --engine "
            f"local, which gives the same result, or run: pip install 'flwr[simulation]=={least}.*'"
        )
