"""Corpora that one table describes: a manifest of the user's own, or Common Voice."""

from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from fedasr.corpora.table_files import read_table
from fedasr.corpora.utterances import Corpus, Utterance
from fedasr.corpora.values import attributes_from, tidy
from fedasr.errors import Skipped

MANIFEST_SUFFIXES = (".csv", ".tsv", ".jsonl")
_REQUIRED = ("path", "text", "speaker")


def read_manifest(path: Path, columns: Mapping[str, str]) -> Corpus:
    """With the columns `path`, `text` and `speaker`, and one for each attribute."""
    utterances, skipped = [], []
    # "Anna" and "anna" must not end up on both sides of a split.
    spellings: dict[str, str] = {}
    for row in read_table(path, _REQUIRED, columns):
        if empty := [name for name in _REQUIRED if not row.cells[name]]:
            where = row.cells["path"] or str(path)
            skipped.append(Skipped(where, f"line {row.line} has no {' and no '.join(empty)}"))
            continue
        speaker = tidy(row.cells["speaker"])
        utterances.append(
            Utterance(
                path=_locate(row.cells["path"], path.parent),
                text=tidy(row.cells["text"]),
                speaker=spellings.setdefault(speaker.lower(), speaker),
                attributes=attributes_from(
                    {name: cell for name, cell in row.cells.items() if name not in _REQUIRED}
                ),
            )
        )
    return Corpus(utterances, skipped)


def _locate(cell: str, folder: Path) -> Path:
    written = PureWindowsPath(cell)
    return Path(written.as_posix()) if written.drive else folder / written.as_posix()


def read_commonvoice(location: Path) -> Corpus:
    """A folder with `validated.tsv` and `clips/`, or one of its TSVs."""
    table = location / "validated.tsv" if location.is_dir() else location
    utterances = []
    # Its sentences hold bare quotation marks, which are text and not CSV quoting.
    for row in read_table(table, ["client_id", "path", "sentence"], quoted=False):
        cells = {name: row.cells.get(name, "") for name in ("gender", "age", "locale")}
        # The column was renamed between releases.
        cells["accent"] = row.cells.get("accents") or row.cells.get("accent", "")
        clip = table.parent / "clips" / row.cells["path"]
        utterances.append(
            Utterance(
                path=clip if clip.suffix else clip.with_suffix(".mp3"),
                text=tidy(row.cells["sentence"]),
                speaker=row.cells["client_id"],
                attributes=attributes_from(cells),
            )
        )
    return Corpus(utterances)
