"""The result of one call under several seeds, and its page."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any, Generic, Literal, TypeVar, get_args

from fedasr.errors import counted, listing
from fedasr.report import figures
from fedasr.report.page import Page, Picture, Section
from fedasr.report.report import Measurement, Nested, Record, Report
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import SYNTHETIC, in_words
from fedasr.results.comparison import Comparison
from fedasr.results.findings import Findings
from fedasr.statistics.verdict import Verdict

_Run = TypeVar("_Run", bound=Report)
_ACCURACY = "balanced_accuracy"
_HEADINGS = {"auc": "AUC", "eer": "EER", "wer": "WER", "top1": "Top-1", "word_f1": "Word F1"}


@dataclass(frozen=True)
class Spread:
    """A spread gathers one row of a result under all seeds."""

    names: Mapping[str, str]
    values: Mapping[str, Sequence[float]]
    """This has each figure's values, under the seeds that gave one."""
    seeds: int
    verdicts: Counter[str]
    """This counts the seeds by verdict. It is empty for a row without one, such as a baseline's."""

    def mean(self, figure: str) -> float:
        return fmean(values) if (values := self.values[figure]) else math.nan

    def deviation(self, figure: str) -> float:
        return stdev(values) if len(values := self.values[figure]) > 1 else math.nan

    @property
    def record(self) -> Record:
        numbers: dict[str, float | None] = {}
        for name in self.values:
            numbers |= {f"{name}_mean": self.mean(name), f"{name}_std": self.deviation(name)}
        counts = {
            verdict.replace(" ", "_"): self.verdicts[verdict] if self.verdicts else None
            for verdict in get_args(Verdict)
        }
        return Measurement(self.names, numbers, {"seeds": self.seeds, **counts}).record


class Repeats(Report, Generic[_Run]):
    """Repeats hold the results of one call under several seeds.

    They have no verdict of their own: the best of several seeds would overstate what leaks.
    """

    kind: Literal["repeats"] = "repeats"
    runs: dict[int, Nested[_Run]]
    """This has each seed's result, which is also in the folder `seed-N`."""

    def summary(self) -> list[Record]:
        """Returns rows that have each figure's mean and standard deviation over the seeds."""
        return [spread.record for spread in self._spreads()]

    def page(self) -> Page:
        return _page(self._spreads(), self.runs)

    def measurements(self) -> Iterator[Measurement]:
        for seed, run in self.runs.items():
            yield from (replace(m, details={**m.details, "seed": seed}) for m in run.measurements())

    def _spreads(self) -> list[Spread]:
        alike = defaultdict(list)
        for row in (row for run in self.runs.values() for row in run.measurements()):
            alike[tuple(row.names.items())].append(row)
        return list(map(_spread, alike.values()))


def _spread(rows: Sequence[Measurement]) -> Spread:
    names = dict.fromkeys(name for row in rows for name in row.figures)
    values = {n: [v for row in rows if (v := row.figures.get(n)) is not None] for n in names}
    verdicts = Counter(str(row.details["verdict"]) for row in rows if row.details.get("verdict"))
    return Spread(rows[0].names, values, len(rows), verdicts)


def _page(spreads: Sequence[Spread], runs: Mapping[int, Any]) -> Page:
    first = next(iter(runs.values()))
    terms = (
        "Each figure is a mean ± a standard deviation. All seeds draw on one corpus, so this "
        "spread is no confidence interval: each seed's own report has those."
    )
    if any(spread.values.get(_ACCURACY) and spread.values.get("bound") for spread in spreads):
        terms += " A score above the proven bound is luck."
    headlines = _by_seed({seed: [run.headline] for seed, run in runs.items()})
    sections = [
        Section(
            "Over the seeds",
            terms,
            list(_pictures(list(runs.values()), spreads)),
            {"summary": _table(spreads, len(runs), getattr(first, "metric", "WER"))},
        ),
        Section("Conclusions", points=headlines, in_terminal=True),
        Section(
            "Notes", points=_by_seed({n: _notes(r) for n, r in runs.items()}), in_terminal=True
        ),
        Section("Reproduce it", code="\n".join(run.command for run in runs.values())),
    ]
    lead = f"Seeds: {listing(runs)}."
    if hasattr(first, "verdict"):
        lead += f" Verdicts: {_tally(Counter(run.verdict for run in runs.values()))}."
    if any(audit.synthetic for audit in _audits(first)):
        lead += f" {SYNTHETIC}"
    title = f"fedasr over {counted(len(runs), 'seed')}: {first.config['model']}"
    return Page(title, lead, sections)


def _tally(verdicts: Counter[str]) -> str:
    return ", ".join(f"{verdict} ({count})" for verdict, count in verdicts.most_common())


def _table(spreads: Sequence[Spread], seeds: int, metric: str) -> Table:
    def cell(spread: Spread, figure: str) -> str:
        if not (values := spread.values.get(figure)):
            return ""
        deviation = f" ± {spread.deviation(figure):.3f}" if len(values) > 1 else ""
        partly = f" ({len(values)} of {seeds} seeds)" if len(values) < seeds else ""
        return f"{spread.mean(figure):.3f}{deviation}{partly}"

    names = list(dict.fromkeys(name for spread in spreads for name in spread.names))
    shown = list(dict.fromkeys(n for s in spreads for n, values in s.values.items() if values))
    headings = _HEADINGS | {"wer": metric}
    header = [headings.get(name, name.replace("_", " ").capitalize()) for name in names + shown]
    rows: list[list[Cell]] = [
        [
            *(_label(name, spread.names.get(name, "")) for name in names),
            *(cell(spread, figure) for figure in shown),
            _tally(spread.verdicts),
        ]
        for spread in spreads
    ]
    if any(spread.verdicts for spread in spreads):
        return Table([*header, "Verdicts"], rows)
    return Table(header, [row[:-1] for row in rows])


def _label(column: str, name: str) -> str:
    return in_words(name) if column == "defense" else name


def _pictures(runs: Sequence[object], spreads: Sequence[Spread]) -> Iterator[Picture]:
    def reach(spread: Spread, figure: str) -> tuple[float, float]:
        return min(spread.values[figure]), max(spread.values[figure])

    if isinstance(runs[0], Findings):
        estimates = [
            figures.Estimate(
                s.names["attack"], s.mean(_ACCURACY), *reach(s, _ACCURACY), s.names["role"]
            )
            for s in spreads
        ]
        title = "Attacks and baselines: mean and range over the seeds"
        yield figures.intervals("attacks", title, estimates, runs[0].chance, "Balanced accuracy")
    if comparisons := [run for run in runs if isinstance(run, Comparison)]:
        untrained = fmean(comparison.untrained.value for comparison in comparisons)
        for number, audit in enumerate(comparisons[0].undefended.audits.values(), start=1):
            points = [
                figures.TradeoffPoint(
                    in_words(s.names["defense"]),
                    s.mean("wer"),
                    reach(s, "wer"),
                    s.mean(_ACCURACY),
                    reach(s, _ACCURACY),
                )
                for s in spreads
                if s.names["attribute"] == audit.attribute
            ]
            metric = comparisons[0].metric
            title = f"Leakage of {audit.attribute} against {metric}: mean and range over the seeds"
            name = f"tradeoff-{number}"
            yield figures.tradeoff(name, title, points, audit.chance, untrained, metric)


def _by_seed(lines: Mapping[int, Sequence[str]]) -> list[str]:
    """Each line once. One that does not hold for all seeds names its own."""
    seeds = defaultdict(list)
    for seed, own in lines.items():
        for line in dict.fromkeys(own):
            seeds[line].append(seed)
    return [
        line if len(some) == len(lines) else f"Seed {listing(some)}: {line}"
        for line, some in seeds.items()
    ]


def _notes(run: object) -> list[str]:
    of_audits = (line for audit in _audits(run) for line in audit.cautions())
    return [*getattr(run, "warnings", ()), *of_audits]


def _audits(run: object) -> list[Findings]:
    if isinstance(run, Comparison):
        return [a for each in (run.undefended, *run.defenses) for a in each.audits.values()]
    return [run] if isinstance(run, Findings) else []
