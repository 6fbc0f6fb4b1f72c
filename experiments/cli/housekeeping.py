"""`fedasr data`, `report` and `cache`."""

import re
import shutil
from pathlib import Path
from typing import Annotated

import typer

from experiments.cli.framework import console
from fedasr.corpora.reading import absolute_spec, check_columns, read_corpus
from fedasr.errors import InputError, counted
from fedasr.options.lists import split_commas
from fedasr.storage.files import cache_dir

_SKIPS_SHOWN = 20
_HOW_TO_GET = """\
RAVDESS (Livingstone and Russo, 2018), CC BY-NC-SA 4.0, 199 MiB:
    fedasr data ravdess --download DIR        then use ravdess:DIR

Speech Accent Archive (Weinberger, George Mason University), CC BY-NC-SA 2.0:
    Download "Speech Accent Archive" from Kaggle, which takes an account, and unpack it so that
    DIR holds speakers_all.csv, reading-passage.txt and recordings/. Then use saa:DIR

TORGO (Rudzicz, Namasivayam and Wolff, 2012), for academic use, not to be redistributed:
    Get F, FC, M and MC from its page at the University of Toronto, under the terms given there,
    and unpack them into one folder. Then use torgo:DIR

`fedasr data CORPUS` summarizes a corpus."""


def data(
    corpus: Annotated[str | None, typer.Argument(help="A corpus to summarize.")] = None,
    download: Annotated[Path | None, typer.Option(help="Fetch ravdess into this folder.")] = None,
    url: Annotated[str | None, typer.Option(help="A mirror. The checksum still holds.")] = None,
    columns: Annotated[str, typer.Option(help="A manifest's own names: text=sentence.")] = "",
) -> None:
    """Say how to get the paper's corpora, download RAVDESS, or summarize a corpus."""
    name = (corpus or "").strip().lower()
    if download and name != "ravdess":
        raise InputError("Only ravdess can be downloaded. For the others, see `fedasr data`.")
    if url and not download:
        raise InputError("--url is where to download from, so it needs --download.")
    explains = corpus is None or name in ("ravdess", "saa", "torgo")
    check_columns(split_commas(columns), [None if explains else absolute_spec(str(corpus))])
    if corpus is None or (explains and not download):
        typer.echo(_HOW_TO_GET)
        return

    from experiments.cli import datasets
    from fedasr.corpora.demo import demo_manifest

    if download:
        source = datasets.Download(url or datasets.RAVDESS.url, datasets.RAVDESS.checksum)
        count = datasets.download(source, download.expanduser().absolute())
        typer.echo(f"{count} files, under CC BY-NC-SA 4.0. Use --corpus ravdess:{download}")
        return
    found = read_corpus(absolute_spec(corpus), split_commas(columns))
    table, skipped = datasets.summarize(found)
    console().print_table(table)
    for note in found.notes:
        console().print(f"Note: {note}")
    if found.synthetic:
        console().print(f"Synthetic voices. Their manifest: {demo_manifest(found)}", soft_wrap=True)
    console().print_skipped(skipped, most=_SKIPS_SHOWN)


def report(
    folder: Annotated[Path, typer.Argument(help="A folder with a result.json.")],
    show_speech: Annotated[
        bool, typer.Option("--show-speech", help="Show what people said.")
    ] = False,
) -> None:
    """Draw the report, figures and tables again from a stored result."""
    from fedasr.report.output import redraw

    redraw(folder, show_speech)
    typer.echo(f"Report: {folder / 'report.html'}")


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the stored features.")] = False,
) -> None:
    """Show or clear the store. Its features are personal data."""
    store = cache_dir() / "store"
    # FEDASR_CACHE may name a folder that has a store/ of the user's own.
    versions = [part for part in store.glob("*") if re.fullmatch(r"v\d+", part.name)]
    files = [path for part in versions for path in part.rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in files)
    updates = sum(1 for part in versions for _ in part.glob("updates/*/receipt.json"))
    # The store may be a link to another disk, and stays one.
    for part in versions if clear else ():
        if part.is_symlink():
            part.unlink()
        else:
            shutil.rmtree(part)
    contents = f"{store}: {counted(updates, 'update')}, {size / 1e6:,.1f} MB"
    typer.echo(f"Cleared {contents}" if clear else contents)
