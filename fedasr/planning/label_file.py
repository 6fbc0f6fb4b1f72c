"""A table that gives each of a user's speaker ids its attributes."""

from collections.abc import Sequence
from pathlib import Path

from fedasr.corpora.tables import parse_columns, read_table
from fedasr.corpora.values import attributes_from, tidy
from fedasr.errors import InputError, listing
from fedasr.planning.labels import Labeling, choose_labeling


def speaker_key(id_: str) -> str:
    return tidy(id_).lower()


def read_labels(
    path: Path, attribute: str | None, classes: Sequence[str], columns: Sequence[str]
) -> tuple[Labeling, dict[str, str | None]]:
    """The class of each speaker. The attribute may be left out where the file has only one."""
    rows = [
        row for row in read_table(path, ["speaker"], parse_columns(columns)) if row.cells["speaker"]
    ]
    described = [
        attributes_from(
            {k: v for k, v in row.cells.items() if k not in ("speaker", "path", "text")}
        )
        for row in rows
    ]
    names = sorted({name for attributes in described for name in attributes})
    if attribute is None and len(names) != 1:
        raise InputError(f"Give --attribute. {path} has: {listing(names)}.")
    labeling = choose_labeling(described, attribute or names[0], classes)
    labels: dict[str, str | None] = {}
    for row, attributes in zip(rows, described, strict=True):
        key, label = speaker_key(row.cells["speaker"]), labeling.label(attributes)
        if label and labels.get(key) not in (None, label):
            raise InputError(f"{path}, line {row.line}: {key!r} was already given another class.")
        labels[key] = labels.get(key) or label
    return labeling, labels
