"""Which utterances take part, and which class each belongs to."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedasr.corpora.table_files import read_table
from fedasr.corpora.utterances import Utterance, Utterances
from fedasr.corpora.values import (
    as_number,
    attributes_from,
    canonical,
    column_name,
    kind_of,
    matches,
    meaning,
    spoken_words,
    tidy,
)
from fedasr.errors import InputError, Problems, UnusableUtterance, failing_as, listing
from fedasr.options.base import Speech
from fedasr.options.lists import quoted
from fedasr.planning.speaker_ids import rounding_in

MAX_CLASSES = 100
_PAPER_AGE_BANDS = ("18-24", "35-44")


@dataclass(frozen=True)
class Labeling:
    attribute: str
    column: str
    classes: tuple[str, ...]

    def is_known(self, attributes: Mapping[str, str]) -> bool:
        """Not so for an empty cell, or for a word among ages."""
        value = attributes.get(self.column)
        banded = all(re.match(r"\d.*[-+]", name) for name in self.classes)
        return value is not None and (not banded or value[0].isdigit())

    def label(self, attributes: Mapping[str, str]) -> str | None:
        value = canonical(self.attribute, attributes.get(self.column, ""))
        return next((name for name in self.classes if matches(value, name)), None)


def choose_labeling(
    described: Sequence[Mapping[str, str]], attribute: str, classes: Sequence[str]
) -> Labeling:
    available = sorted({name for attributes in described for name in attributes})
    # Where an attribute's own column lacks the classes that were asked for, others may have them.
    kinds = (kind_of(attribute), "native_language" if attribute == "accent" else None)
    columns = [column for kind in kinds for column in available if kind_of(column) == kind]
    columns.sort(key=lambda column: column != attribute)
    if not columns:
        raise InputError(f"Unknown attribute {attribute!r}. Choose from: {listing(available)}.")
    values = {
        column: sorted({canonical(attribute, a[column]) for a in described if column in a})
        for column in columns
    }
    wanted = tuple(dict.fromkeys(canonical(attribute, name) for name in classes))
    wanted = wanted or _default_classes(attribute, values[columns[0]])

    def unknown(column: str) -> list[str]:
        return [name for name in wanted if not any(matches(v, name) for v in values[column])]

    column = min(columns, key=lambda column: len(unknown(column)))
    choices = listing(quoted(value) for column in columns for value in values[column])
    problems = Problems()
    if len(wanted) > MAX_CLASSES:
        raise InputError(
            f"{attribute} has {len(wanted)} classes, over the limit of {MAX_CLASSES}. "
            "Pick some with --classes; numbers can be banded, as in 18-24,35-44."
        )
    for name in unknown(column):
        problems.add(f"No {attribute} is {name!r}. The values are: {choices}.")
    if len(wanted) < 2:
        problems.add(f"An audit needs two classes or more. The values of {attribute}: {choices}.")
    for value in values[column]:
        if len(holders := [name for name in wanted if matches(value, name)]) > 1:
            problems.add(f"The classes {listing(holders)} overlap.")
    problems.raise_any()
    return Labeling(attribute, column, wanted)


def _default_classes(attribute: str, values: Sequence[str]) -> tuple[str, ...]:
    numbers = sum(as_number(value) is not None for value in values)
    if kind_of(attribute) == "age" and numbers > len(values) / 2:
        return _PAPER_AGE_BANDS
    return tuple({meaning(value): value for value in values}.values())


def apply_filters(utterances: Sequence[Utterance], filters: Sequence[str]) -> Utterances:
    problems, everyone, passes = Problems(), Utterances.of(utterances), []
    for source in filters:
        with problems.gather():
            passes.append(_passes(everyone, source))
    problems.raise_any()
    kept = [group for group, *own in zip(everyone.groups, *passes, strict=True) if all(own)]
    if filters and not kept:
        raise InputError(f"No utterance passes all of the filters {listing(filters)}.")
    return everyone.only(kept)


def _passes(everyone: Utterances, source: str) -> list[bool]:
    """Returns whether each group passes."""
    if not (parts := re.fullmatch(r"(.+?)(!?=)(.+)", source)):
        raise InputError(
            f"Filter {source!r} should read COLUMN=VALUE, or COLUMN=A|B for either. "
            "Put a whole filter in double quotes if its value has a comma."
        )
    column, negated = column_name(parts[1]), parts[2] == "!="
    values = [
        canonical(column, group.speaker) if column == "speaker" else group.attributes.get(column)
        for group in everyone.groups
    ]
    present = sorted({value for value in values if value is not None})
    if not present:
        columns = sorted({"speaker", *everyone.columns})
        raise InputError(f"Filter {source!r}: no such column. Choose from: {listing(columns)}.")
    chosen: set[str] = set()
    for wanted in parts[3].split("|"):
        if not (hits := [v for v in present if matches(v, canonical(column, wanted))]):
            raise InputError(
                f"Filter {source!r}: no {column} is {wanted!r}. The values are: {listing(present)}."
            )
        chosen.update(hits)
    return [(value in chosen) != negated for value in values]


def speaker_key(id_: str) -> str:
    return tidy(id_).lower()


def read_rows(path: Path, columns: Sequence[str], with_text: bool = False) -> dict[Utterance, int]:
    """Reads a user's table of speakers, and maps each different row to its first line."""
    required, lines = ["speaker", "text"] if with_text else ["speaker"], dict[Utterance, int]()
    for line, cells in read_table(path, required, columns):
        if all(cells[name] for name in required):
            with failing_as(f"{path}, line {line}", UnusableUtterance):
                text = tidy(spoken_words(cells["text"])) if with_text else ""
            labels = {k: v for k, v in cells.items() if k not in ("speaker", "path", "text")}
            row = Utterance(path, text, speaker_key(cells["speaker"]), attributes_from(labels))
            lines.setdefault(row, line)
    if cause := rounding_in({row.speaker for row in lines}):
        raise InputError(f"The speaker ids of {path} do not name people: {cause}.")
    return lines


def read_labels(table: Speech) -> tuple[Labeling, dict[str, str | None], set[str]]:
    """Returns the class of each speaker, and the speakers whom the filters leave out."""
    lines = read_rows(path := Path(table.corpus), table.columns)
    rows = apply_filters(list(lines), table.where)
    labeling = choose_labeling([row.attributes for row in rows], table.attribute, table.classes)
    labels: dict[str, str | None] = {}
    for row in rows:
        key, label = row.speaker, labeling.label(row.attributes)
        if label and labels.get(key) not in (None, label):
            raise InputError(f"{path}, line {lines[row]}: {key!r} was already given another class.")
        labels[key] = labels.get(key) or label
    return labeling, labels, {row.speaker for row in lines} - set(labels)
