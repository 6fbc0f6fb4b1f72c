"""The result of a comparison of defenses, and its page."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from fedasr.errors import counted
from fedasr.report import figures
from fedasr.report.page import Page, Picture, Section
from fedasr.report.report import Measurement, Nested, Report, ends
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import in_words, unit, with_interval, with_proviso
from fedasr.results.findings import Findings
from fedasr.results.scored import details_of
from fedasr.statistics.verdict import Verdict, overall

_NO_TRAINING = "no training"


class Wer(BaseModel):
    """This is one model's word error rate on the test speakers, with 95% intervals."""

    value: float
    ci95: tuple[float, float]
    change_ci95: tuple[float, float]
    """This interval is of the difference from undefended training, paired by speaker."""


class DefenseResult(BaseModel):
    """A defense result says what still leaks under one defense, and what that defense costs."""

    spec: str
    audits: dict[str, Nested[Findings]]
    """This has the result of each question, by attribute."""
    wer_detail: Wer
    wer_by_class: dict[str, Wer]
    server_rate: float
    validation_wer: dict[float, float]
    """This gives the validation speakers' word error rate at each server rate that was tried."""
    failed_updates: int
    bytes_sent: int
    """One update would take this many bytes, if it were encoded compactly."""
    epsilon: float | None
    delta: float | None
    ideal: bool
    """If true, the defense rests on secure aggregation, which is simulated as ideal."""
    meets_limit: bool
    """If true, a proof or the attacks' intervals keep every question within the limit of chance."""
    on_front: bool = False
    """If true, no other defense is as good in both leakage and WER, and better in one."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        """Returns the verdict over all attributes."""
        return overall([audit.verdict for audit in self.audits.values()])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def attacks(self) -> dict[str, Any]:
        """Returns the attacks' scores on the first attribute."""
        return next(iter(self.audits.values())).attacks

    @computed_field  # type: ignore[prop-decorator]
    @property
    def wer(self) -> float:
        """Returns the word error rate after training with this defense."""
        return self.wer_detail.value

    @property
    def label(self) -> str:
        return in_words(self.spec)

    @property
    def leakage(self) -> float:
        """Returns how far the best attack is above chance, on the worst attribute."""
        return max(audit.best.balanced_accuracy - audit.chance for audit in self.audits.values())


class Comparison(Report):
    """A comparison says what still leaks under each defense, and what each costs in word errors.

        result = fedasr.compare(corpus="a.csv", defense=["clip", "lora"], out="results/compared")
        for defense in result.defenses:
            print(defense.spec, defense.verdict, defense.wer, defense.meets_limit)

    Training without a defense is always priced too, as `undefended`.
    """

    kind: Literal["comparison"] = "comparison"
    headline: str
    limit: float
    """A defense meets the limit if it keeps every attack within this much of chance."""
    cheapest: list[str]
    """These are the specs of the cheapest defenses that meet the limit.

    The first has the lowest WER, and the others cannot be told from it.
    """
    defenses: list[DefenseResult]
    undefended: DefenseResult
    untrained: Wer
    untrained_by_class: dict[str, Wer]
    test_speakers: int
    test_words: int
    metric: str = "WER"
    """The metric is "CER" where the text has no spaces. Then each `wer` counts characters."""
    priced: str = ""
    """This sentence gives the size of the federation that the WER stands for."""
    warnings: list[str]
    config: dict[str, Any]
    command: str

    def page(self) -> Page:
        return _page(self)

    def measurements(self) -> Iterator[Measurement]:
        defenses = {each.spec: each for each in (self.undefended, *self.defenses)}
        for spec, defense in defenses.items():
            for attribute, audit in defense.audits.items():
                numbers = {
                    "balanced_accuracy": audit.best.balanced_accuracy,
                    "wer": defense.wer,
                    "bound": audit.bound,
                    "ceiling": audit.ceiling,
                }
                details = details_of(audit.best) | {
                    "verdict": audit.verdict,
                    "chance": audit.chance,
                    "attack": audit.best_attack,
                    "shadows": audit.best.shadows,
                    **ends("wer_ci95", defense.wer_detail.ci95),
                    "untrained_wer": self.untrained.value,
                    "epsilon": defense.epsilon,
                    "bytes_sent": defense.bytes_sent,
                    "meets_limit": defense.meets_limit,
                }
                yield Measurement({"defense": spec, "attribute": attribute}, numbers, details)


def _page(comparison: Comparison) -> Page:
    rows = [comparison.undefended, *(d for d in comparison.defenses if d != comparison.undefended)]
    attributes = list(comparison.undefended.audits)
    metric, word = comparison.metric, unit(comparison.metric)
    sections = [
        Section(
            f"Leakage against {word} error rate",
            "Lower and further left is better. The line joins the defenses that no other beats on "
            "both counts. Bars are 95% intervals.",
            [
                _tradeoff(comparison, rows, name, number)
                for number, name in enumerate(attributes, 1)
            ],
        ),
        Section(
            "What leaks",
            "Balanced accuracy of the best attack, with the shadows that serve it best, and with "
            "stale ones that know nothing of the defense. A score above the bound is luck. The "
            "ceiling is how often a server tells apart two known recordings. For the speaker, the "
            "score is 1 - EER. For the text, it is how often the true sentence beats another.",
            tables={"leakage": _leakage(rows, attributes)},
            in_terminal=True,
        ),
        Section(
            "What it costs",
            f"{metric} in percent, on {comparison.test_words} {word}s of "
            f"{comparison.test_speakers} held-out speakers. The change is from undefended "
            f"training, paired by speaker. {comparison.priced}",
            tables={"cost": _cost(comparison, rows)},
            points=comparison.warnings,
            in_terminal=True,
        ),
        Section(f"{metric} by class", tables={"wer-by-class": _by_class(comparison, rows)}),
        Section("Notes", points=_notes(rows)),
        Section("Reproduce it", code=comparison.command),
    ]
    return Page(f"fedasr comparison: {comparison.config['model']}", comparison.headline, sections)


def _tradeoff(comparison: Comparison, rows: list[DefenseResult], name: str, number: int) -> Picture:
    points = [
        figures.TradeoffPoint(
            row.label, row.wer, row.wer_detail.ci95, best.balanced_accuracy, best.ci95
        )
        for row in rows
        for best in [row.audits[name].best]
    ]
    chance, untrained = rows[0].audits[name].chance, comparison.untrained.value
    title = f"Leakage of {name} against {comparison.metric}"
    return figures.tradeoff(
        f"tradeoff-{number}", title, points, chance, untrained, comparison.metric
    )


def _leakage(rows: list[DefenseResult], attributes: list[str]) -> Table:
    def stale(audit: Findings) -> Cell:
        return max((a.balanced_accuracy for a in audit.stale_attacks.values()), default="")

    return Table(
        [
            "Defense",
            "Attribute",
            "Best score",
            "Its attack",
            "Its shadows",
            "With stale shadows",
            "Bound",
            "Ceiling",
            "Verdict",
        ],
        [
            [
                row.label,
                name,
                with_interval(audit.best),
                audit.best_attack,
                audit.best.shadows,
                stale(audit),
                audit.bound or "",
                audit.ceiling or "",
                with_proviso(audit.verdict, audit.proviso),
            ]
            for name in attributes
            for row in rows
            for audit in [row.audits[name]]
        ],
    )


def _cost(comparison: Comparison, rows: list[DefenseResult]) -> Table:
    untrained = comparison.untrained
    return Table(
        [
            "Defense",
            comparison.metric,
            "Change",
            "Server rate",
            "MB sent",
            "Epsilon",
            "Meets limit",
            "Best trade-off",
        ],
        [[_NO_TRAINING, f"{100 * untrained.value:.1f}", _change(untrained), "", "", "", "", ""]]
        + [
            [
                row.label,
                f"{100 * row.wer:.1f}",
                _change(row.wer_detail) if row is not rows[0] else "",
                f"{row.server_rate:g}",
                row.bytes_sent / 1e6,
                "" if row.epsilon is None else f"{row.epsilon:g}",
                "yes" if row.meets_limit else "no",
                "yes" if row.on_front else "no",
            ]
            for row in rows
        ],
    )


def _by_class(comparison: Comparison, rows: list[DefenseResult]) -> Table:
    def cells(rates: Mapping[str, Wer]) -> list[Cell]:
        return [f"{100 * wer.value:.1f} {_change(wer)}" for wer in rates.values()]

    return Table(
        ["Defense", *comparison.untrained_by_class],
        [[_NO_TRAINING, *cells(comparison.untrained_by_class)]]
        + [[row.label, *cells(row.wer_by_class)] for row in rows],
    )


def _change(wer: Wer) -> str:
    low, high = wer.change_ci95
    return f"({100 * low:+.1f} to {100 * high:+.1f})"


def _notes(rows: list[DefenseResult]) -> list[str]:
    notes = ["Central DP adds its noise after the server has seen each update: it does not help."]
    for row in rows:
        if row.ideal:
            notes.append(f"{row.spec} is simulated as ideal: no dropouts, rounding or collusion.")
        if guarantee := next(iter(row.audits.values())).guarantee:
            notes.append(f"The bound of {row.spec} assumes that {'; '.join(guarantee.assumes)}.")
        if row.failed_updates:
            failed = counted(row.failed_updates, "update")
            notes.append(f"Under {row.spec}, {failed} of the training failed.")
        for name, audit in row.audits.items():
            notes += [f"{name.capitalize()}: {line}" for line in audit.cautions()]
    return list(dict.fromkeys(notes))
