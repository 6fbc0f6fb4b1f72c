"""Results as rows of numbers, and their spread over seeds."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch
from statistics import fmean, stdev
from typing import get_args

from fedasr.results.findings import (
    Comparison,
    Findings,
    LinkResult,
    Overview,
    PickResult,
    Record,
    Report,
    Score,
    TextResult,
)
from fedasr.results.recommendation import Cost, Recommendation
from fedasr.results.repeats import Repeats
from fedasr.results.reproduction import Reproduction
from fedasr.statistics.verdict import Verdict


@dataclass(frozen=True)
class Row:
    names: Mapping[str, str]
    """What was measured. They are the same under every seed."""
    figures: Mapping[str, float | None]
    details: Mapping[str, str | float | None] = field(default_factory=dict)
    """What has no mean: verdicts, intervals, p-values."""

    @property
    def record(self) -> Record:
        """A missing number is NaN, so that its column stays numeric."""
        cells = {**self.names, **self.figures, **self.details}
        return {key: math.nan if cell is None else cell for key, cell in cells.items()}


@dataclass(frozen=True)
class Spread:
    """One row under all seeds."""

    names: Mapping[str, str]
    values: Mapping[str, Sequence[float]]
    """Of each figure, under the seeds that gave one."""
    seeds: int
    verdicts: Counter[str]
    """Empty where there is none, as for a baseline."""

    def mean(self, figure: str) -> float:
        return fmean(values) if (values := self.values[figure]) else math.nan

    def deviation(self, figure: str) -> float:
        return stdev(values) if len(values := self.values[figure]) > 1 else math.nan

    @property
    def record(self) -> Record:
        figures: dict[str, float | None] = {}
        for name in self.values:
            figures |= {f"{name}_mean": self.mean(name), f"{name}_std": self.deviation(name)}
        counts = {
            verdict.replace(" ", "_"): self.verdicts[verdict] if self.verdicts else None
            for verdict in get_args(Verdict)
        }
        return Row(self.names, figures, {"seeds": self.seeds, **counts}).record


def over_seeds(repeats: Repeats) -> list[Spread]:
    alike = defaultdict(list)
    for row in (row for run in repeats.runs.values() for row in rows_of(run)):
        alike[tuple(row.names.items())].append(row)
    return list(map(_spread, alike.values()))


def _spread(rows: Sequence[Row]) -> Spread:
    names = dict.fromkeys(name for row in rows for name in row.figures)
    values = {n: [v for row in rows if (v := row.figures.get(n)) is not None] for n in names}
    verdicts = Counter(str(row.details["verdict"]) for row in rows if row.details.get("verdict"))
    return Spread(rows[0].names, values, len(rows), verdicts)


@singledispatch
def rows_of(report: Report) -> Iterator[Row]:
    raise TypeError(f"{type(report).__name__} has no rows")


@rows_of.register
def _findings(result: Findings) -> Iterator[Row]:
    roles = {"attack": result.attacks, "stale": result.stale_attacks, "baseline": result.baselines}
    for role, scores in roles.items():
        for name, score in scores.items():
            names = {"attribute": result.attribute, "attack": name, "role": role}
            # A baseline sees no update, so nothing can leak to it.
            details = _details(score) | ({"verdict": None} if role == "baseline" else {})
            yield Row(names, _figures(result, score), details)


@rows_of.register
def _overview(overview: Overview) -> Iterator[Row]:
    for name, question in overview.questions.items():
        yield Row({"attribute": name}, question.numbers, {"verdict": question.verdict})


@rows_of.register
def _comparison(comparison: Comparison) -> Iterator[Row]:
    defenses = {each.spec: each for each in (comparison.undefended, *comparison.defenses)}
    for spec, defense in defenses.items():
        for attribute, audit in defense.audits.items():
            figures = {
                "balanced_accuracy": audit.best.balanced_accuracy,
                "wer": defense.wer,
                "bound": audit.bound,
                "ceiling": audit.ceiling,
            }
            details = _best_details(audit) | {
                **_ends("wer_ci95", defense.wer_detail.ci95),
                "untrained_wer": comparison.untrained.value,
                "epsilon": defense.epsilon,
                "bytes_sent": defense.bytes_sent,
                "meets_limit": defense.meets_limit,
            }
            yield Row({"defense": spec, "attribute": attribute}, figures, details)


@rows_of.register
def _recommendation(result: Recommendation) -> Iterator[Row]:
    def row(training: str, cost: Cost) -> Row:
        figures = {"wer": cost.wer, "gain": cost.gain}
        details = _ends("wer_ci95", cost.wer_ci95) | _ends("gain_ci95", cost.gain_ci95)
        return Row({"training": training}, figures, details)

    yield Row({"training": "none"}, {"wer": result.wer_untrained})
    yield row("undefended", result.undefended)
    if recipe := result.recommended:
        cost = row("recommended", recipe)
        figures = {**cost.figures, "share_kept": recipe.share_kept, "bound": recipe.bound}
        details = {**cost.details, "epsilon": recipe.epsilon, "spec": recipe.spec}
        yield Row(cost.names, figures, details)


@rows_of.register
def _reproduction(reproduction: Reproduction) -> Iterator[Row]:
    for cell in reproduction.cells:
        names = {"experiment": cell.experiment, "task": cell.task, "model": cell.model}
        for row in rows_of(cell.audit) if cell.audit else [Row({}, {})]:
            yield Row({**names, **row.names}, row.figures, {**row.details, "status": cell.status})


@rows_of.register
def _repeats(repeats: Repeats) -> Iterator[Row]:
    for seed, run in repeats.runs.items():
        yield from (replace(row, details={**row.details, "seed": seed}) for row in rows_of(run))


def best_figures(result: Findings) -> dict[str, float | None]:
    return _figures(result, result.best) | {"bound": result.bound, "ceiling": result.ceiling}


def _figures(result: Findings, score: Score) -> dict[str, float | None]:
    figures: dict[str, float | None] = {"balanced_accuracy": score.balanced_accuracy}
    figures["auc"] = score.auc
    if isinstance(score, PickResult):
        figures["top1"] = score.top1
    if isinstance(score, LinkResult):
        figures["eer"] = score.eer
    if isinstance(result, TextResult):
        figures |= {"wer": result.wer, "word_f1": result.word_f1}
    return figures


def _ends(name: str, interval: tuple[float, float]) -> dict[str, str | float | None]:
    return {f"{name}_low": interval[0], f"{name}_high": interval[1]}


def _details(score: Score) -> dict[str, str | float | None]:
    return _ends("ci95", score.ci95) | {"p_value": score.p_value, "verdict": score.verdict}


def _best_details(result: Findings) -> dict[str, str | float | None]:
    best = {"attack": result.best_attack, "shadows": result.best.shadows}
    return _details(result.best) | {"verdict": result.verdict, "chance": result.chance, **best}
