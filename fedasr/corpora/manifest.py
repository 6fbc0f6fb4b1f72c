"""A user's own corpus: a table with `path`, `text`, `speaker` and a column for each attribute."""

from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from fedasr.corpora.records import Corpus, Skipped, Utterance
from fedasr.corpora.tables import read_table
from fedasr.corpora.values import attributes_from, tidy

MANIFEST_SUFFIXES = (".csv", ".tsv", ".jsonl")
_REQUIRED = ("path", "text", "speaker")


def read_manifest(path: Path, columns: Mapping[str, str]) -> Corpus:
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
