"""The plug-in and the mod work with older releases of Flower than its engine does."""

from importlib.metadata import version

from fedasr.errors import InputError

LEAST_FOR_THE_ENGINE = (1, 42)
"""The launcher and the ServerApp use this release's options."""


def check_flower_engine() -> None:
    installed = version("flwr")
    if tuple(int(part) for part in installed.split(".")[:2]) < LEAST_FOR_THE_ENGINE:
        least = ".".join(map(str, LEAST_FOR_THE_ENGINE))
        raise InputError(
            f"The flower engine needs Flower {least}, and {installed} is installed. Use --engine "
            f"local, which gives the same result, or run: pip install 'flwr[simulation]=={least}.*'"
        )
