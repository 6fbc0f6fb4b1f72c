"""A result in the terminal."""

from collections.abc import Sequence
from pathlib import Path

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from fedasr.corpora.values import tidy
from fedasr.errors import Skipped
from fedasr.report.audit_page import attack_table
from fedasr.report.overview_page import overview_table, untested
from fedasr.report.page import Page
from fedasr.report.speech_pages import SPEAKER_TERMS, TEXT_TERMS, speaker_table, text_table
from fedasr.report.tables import Table
from fedasr.report.wording import ONE_QUESTION, cautions, limits
from fedasr.result import RESULT_FILE, Findings, Overview, Result, SpeakerResult, TextResult

_STYLES = {"leaks": "bold red", "not detected": "bold green", "inconclusive": "bold yellow"}
_SKIPS_SHOWN = 3


def plain_console(*, stderr: bool = False, width: int | None = None) -> Console:
    """Users' text is never read as markup."""
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_table(table: Table, console: Console) -> None:
    view = rich.table.Table(*table.header, box=box.SIMPLE_HEAD, pad_edge=False)
    for column in view.columns:
        column.overflow = "fold"
    for row in table.text_rows:
        view.add_row(*row)
    console.print(view)


def print_skipped(skipped: Sequence[Skipped], console: Console, most: int = _SKIPS_SHOWN) -> None:
    for skip in skipped[:most]:
        console.print(tidy(f"Skipped {skip.path}: {skip.reason}"), soft_wrap=True)
    if len(skipped) > most:
        console.print(f"... and {len(skipped) - most} more.")


def print_page(page: Page, folder: Path, console: Console) -> None:
    """The sections that are not only detail, and then the conclusion."""
    for section in page.sections:
        if section.in_terminal:
            console.print(Text(f"\n{section.title}", "bold"))
            for table in section.tables.values():
                print_table(table, console)
            for point in section.points:
                console.print(point)
    console.print(f"\n{page.lead}")
    _print_paths(folder, console)


def print_overview(overview: Overview, folder: Path, console: Console) -> None:
    print_table(overview_table(overview), console)
    for line in untested(overview):
        console.print(f"Not tested: {line}")
    _print_verdict(overview, folder, console)


def print_result(result: Findings, folder: Path, console: Console) -> None:
    """Ends with the verdict and the result's path."""
    if isinstance(result, SpeakerResult):
        print_table(speaker_table(result), console)
        console.print(f"{SPEAKER_TERMS}\n")
    elif isinstance(result, TextResult):
        for said, read in result.examples:
            console.print(f"Said: {tidy(said)}\nRead: {read}")
        print_table(text_table(result), console)
        console.print(f"{TEXT_TERMS}\n")
    elif isinstance(result, Result):
        print_table(attack_table(result), console)
        console.print(
            "Balanced accuracy is the share of correct guesses, with each class counting the same; "
            f"guessing gives {result.chance:.2f}. p is how often luck does as well. "
            f"Baselines see no update. {ONE_QUESTION}\n"
        )
    for line in limits(result):
        console.print(line)
    for caution in cautions(result):
        console.print(f"Note: {caution}")
    print_skipped(result.skipped, console)
    _print_verdict(result, folder, console)


def _print_verdict(result: Findings | Overview, folder: Path, console: Console) -> None:
    console.print(Text.assemble("\nVerdict: ", (result.verdict, _STYLES[result.verdict])))
    console.print(result.headline)
    _print_paths(folder, console)


def _print_paths(folder: Path, console: Console) -> None:
    console.print(f"Report: {folder / 'report.html'}", soft_wrap=True)
    console.print(f"Result: {folder / RESULT_FILE}", soft_wrap=True)
