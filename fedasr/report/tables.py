"""Tables for CSV, Markdown, LaTeX, HTML or a terminal, with users' text kept as text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedasr.errors import printable

Cell = str | int | float
Row = dict[str, Cell]

_LATEX = str.maketrans(
    {
        **{sign: "\\" + sign for sign in "#$%&_{}"},
        # At the start of a row, these would join the command that ends the one before.
        **{sign: f"{{{sign}}}" for sign in "[*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        **dict.fromkeys(map(chr, [*range(32), 127]), " "),
    }
)


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    """Where it is empty, the table's files take the title of its section."""

    def __post_init__(self) -> None:
        """Users and their clients choose ids and labels, and any table may be printed."""
        header, *rows = (
            [printable(cell) if isinstance(cell, str) else cell for cell in row]
            for row in (self.header, *self.rows)
        )
        vars(self).update(header=header, rows=rows, caption=printable(self.caption))

    @classmethod
    def of(cls, rows: Sequence[Row], caption: str = "") -> "Table":
        """Each row names its columns, and may lack some. A blank column is left out."""
        names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
        header = [name for name in names if any(row.get(name, "") != "" for row in rows)]
        return cls(header, [[row.get(name, "") for name in header] for row in rows], caption)

    @property
    def text_rows(self) -> list[list[str]]:
        return [[f"{c:.2f}" if isinstance(c, float) else str(c) for c in row] for row in self.rows]

    def to_csv(self) -> str:
        text = io.StringIO()
        csv.writer(text).writerows(map(_inert, row) for row in [self.header, *self.rows])
        return text.getvalue()

    def to_markdown(self) -> str:
        lines = [[_plain(cell) for cell in row] for row in [self.header, *self.text_rows]]
        lines.insert(1, ["---"] * len(self.header))
        table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        return f"{table}\nTable: {_plain(self.caption)}\n" if self.caption else table

    def to_latex(self) -> str:
        """A `tabular` that needs no package, inside a `table` if it has a caption."""
        cells = [self.header, *self.text_rows]
        header, *rows = (" & ".join(map(_typeset, row)) + r" \\" for row in cells)
        begin = r"\begin{tabular}{" + "l" * len(self.header) + "}"
        lines = [begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        if self.caption:
            caption = rf"\caption{{{_typeset(self.caption)}}}"
            lines = [r"\begin{table}", r"\centering", caption, *lines, r"\end{table}"]
        return "\n".join([*lines, ""])


def _typeset(text: str) -> str:
    """Two hyphens would become a dash."""
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX))


def _inert(cell: Cell) -> Cell:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@\t\r]", cell) else cell


def _plain(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def inference_table(
    columns: Sequence[str],
    updates: Sequence[Sequence[Cell]],
    classes: Sequence[str],
    scores: Mapping[str, np.ndarray],
) -> Table:
    """A row for each attack and update. Scores that are all zero predict nothing."""
    rows: list[list[Cell]] = []
    for attack, by_update in scores.items():
        for update, row in zip(updates, by_update, strict=True):
            predicted = classes[row.argmax()] if row.any() else ""
            rows.append([*update, attack, predicted, *(float(f"{score:.4g}") for score in row)])
    return Table([*columns, "attack", "predicted", *(f"score:{name}" for name in classes)], rows)
