"""`fedasr verify`: whether the protection was really on."""

from pathlib import Path
from typing import Annotated

import typer

from experiments.cli.framework import LEAK


def verify(
    capture: Annotated[Path, typer.Argument(help="The `out` of a PassiveAdversary.")],
    defense: Annotated[str, typer.Option(help="The spec that the devices were given.")],
    out: Annotated[
        Path | None, typer.Option(help="A folder for the report.  [default: CAPTURE/verification]")
    ] = None,
) -> None:
    """Check a capture for the sums, the noise and the budget of a spec. Exits 3 if it fails."""
    from fedasr.report.render import render
    from fedasr.report.terminal import Console
    from server.captures.verification import verify_capture

    out = (out or capture / "verification").expanduser()
    result = verify_capture(capture.expanduser(), defense, out)
    Console().print_page(render(result), out)
    if not result.passed:
        raise typer.Exit(LEAK)
