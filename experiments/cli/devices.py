"""The commands that prepare a real device."""

from pathlib import Path
from typing import Annotated

import typer

from fedasr.errors import counted, printable


def ledger(
    folder: Annotated[Path, typer.Argument(help="The node's fedasr-budget, on a disk that lasts.")],
) -> None:
    """Create a device's privacy ledger, or show what it has spent."""
    from fedasr.defenses.ledger import create_or_describe

    typer.echo(printable(create_or_describe(folder.expanduser().absolute())))


def enroll(
    authority: Annotated[Path, typer.Argument(help="Its folder. Keep it from the server.")],
    devices: Annotated[
        list[Path] | None, typer.Argument(help="Each device's folder, which also has its ledger.")
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="Until a certificate ends.")] = 365,
) -> None:
    """Make an authority unless it exists, and have it certify devices for secure aggregation."""
    from fedasr.defenses import enrollment

    folders = list(dict.fromkeys(each.expanduser().resolve() for each in devices or ()))
    enrollment.enroll(authority := authority.expanduser().resolve(), folders, days)
    typer.echo(
        printable(f"The authority in {authority} certified {counted(len(folders), 'device')}.")
    )
    if folders:
        typer.echo("Each device also needs a ledger in its folder: fedasr ledger FOLDER")
