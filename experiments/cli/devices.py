"""The commands that prepare a real device."""

from pathlib import Path
from typing import Annotated

import typer

from fedasr.errors import counted, printable


def ledger(
    folder: Annotated[Path, typer.Argument(help="The node's fedasr-budget, on a disk that lasts.")],
) -> None:
    """Create or show a device's ledger of its privacy budget."""
    from fedasr.defenses.ledger import create_or_describe

    typer.echo(printable(create_or_describe(folder.expanduser().absolute())))


def enroll(
    authority: Annotated[Path, typer.Argument(help="A folder to keep from the server.")],
    devices: Annotated[
        list[Path] | None, typer.Argument(help="Each device's folder, which also has its ledger.")
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="A certificate's lifetime.")] = 365,
) -> None:
    """Certify devices for secure aggregation. It creates the authority if that does not exist."""
    from fedasr.defenses import enrollment

    folders = list(dict.fromkeys(each.expanduser().resolve() for each in devices or ()))
    enrollment.enroll(authority := authority.expanduser().resolve(), folders, days)
    typer.echo(
        printable(f"The authority in {authority} certified {counted(len(folders), 'device')}.")
    )
    if folders:
        typer.echo("Each device also needs a ledger in its folder: fedasr ledger FOLDER")
