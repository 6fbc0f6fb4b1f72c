"""Tables that render as CSV, Markdown, HTML or terminal text, with users' text kept as text."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from fedasr.report.wording import BASELINES, span
from fedasr.result import AttackResult, Result

Cell = str | int | float


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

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
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def attack_table(result: Result) -> Table:
    def row(name: str, attack: AttackResult, verdict: str) -> list[Cell]:
        p_value = f"{attack.p_value:.3f}"
        return [name, attack.balanced_accuracy, span(attack), attack.auc, p_value, verdict]

    return Table(
        ["Attack", "Balanced accuracy", "95% interval", "AUC", "p", "Verdict"],
        [row(name, attack, attack.verdict) for name, attack in result.attacks.items()]
        + [row(f"{name} (stale)", a, a.verdict) for name, a in result.stale_attacks.items()]
        + [row(BASELINES[name], a, "baseline") for name, a in result.baselines.items()],
    )


def class_table(result: Result) -> Table:
    return Table(
        ["Class", "Target speakers", "Target updates", "Shadow speakers"],
        [[n, c.target_speakers, c.targets, c.shadow_speakers] for n, c in result.classes.items()],
    )


def confusion_table(result: Result) -> Table:
    rows = zip(result.classes, result.best.confusion, strict=True)
    return Table(["True class", *result.classes], [[name, *counts] for name, counts in rows])


def skipped_table(result: Result) -> Table:
    rows = [[skip.path, skip.label or "", skip.reason] for skip in result.skipped]
    return Table(["Path", "Class", "Reason"], rows)


def _inert(cell: Cell) -> Cell:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@\t\r]", cell) else cell


def _plain(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&$~])", r"\\\1", " ".join(text.split()))
