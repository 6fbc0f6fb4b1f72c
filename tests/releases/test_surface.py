"""What a release offered stays offered. A release's folder is added once and never edited."""

import inspect
from pathlib import Path

import pytest
import typer.main
from pydantic import BaseModel

import fedasr
from attacks.catalog import choose_attacks
from experiments import cli
from fedasr.corpora.reading import LAYOUTS
from fedasr.defenses.specs import BUILT_IN as DEFENSES

RELEASES = sorted(Path(__file__).parent.glob("*/surface.txt"))
REMOVED = ("fedasr.secagg_settings",)
"""Each has its upgrade step in the changelog."""
WRITTEN_BY_USERS = {"build", "encode", "decode", "loss", "transcribe", "inputs", "normalize"}
"""A model's other methods are for audits, and may change."""


def arguments(name, function):
    """With their positions, where a caller may rely on those."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_position = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        yield f"{name}({f'{position}: ' * by_position}{parameter.name})"


def python_names():
    for name in fedasr.__all__:
        value = getattr(fedasr, name)
        yield f"fedasr.{name}"
        if inspect.isfunction(value):
            yield from arguments(f"fedasr.{name}", value)
        elif issubclass(value, BaseModel):
            yield from (f"fedasr.{name}.{field}" for field in value.model_fields)
        elif not issubclass(value, Exception):
            for method, function in vars(value).items():
                is_own = inspect.isfunction(function) and function.__module__ == value.__module__
                is_public = method[0] != "_" or method == "__init__"
                if is_own and (method in WRITTEN_BY_USERS if value is fedasr.Model else is_public):
                    yield from arguments(f"fedasr.{name}.{method}", function)


def flags():
    for name, command in typer.main.get_command(cli.commands()).commands.items():
        if not command.hidden:
            yield from (f"fedasr {name} {flag}" for each in command.params for flag in each.opts)


def offered():
    return {
        *python_names(),
        *flags(),
        *(f"attack {name}" for name in choose_attacks([]).members),
        *(f"corpus {name}" for name in LAYOUTS),
        *(f"defense {name}" for name in DEFENSES),
        *(f"defense {name}:{key}" for name, kind in DEFENSES.items() for key in kind.model_fields),
    }


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
def test_every_name_argument_and_flag_of_a_release_is_still_there(release):
    gone = set(release.read_text().splitlines()) - offered()
    assert {name for name in gone if not name.startswith(REMOVED)} == set()
