"""The report of one call under several seeds."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from fedasr.errors import counted, listing
from fedasr.repeats import Repeats
from fedasr.report import figures
from fedasr.report.page import Page, Picture, Section
from fedasr.report.rows import Spread, over_seeds
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import SYNTHETIC, cautions
from fedasr.result import Comparison, Findings

_ACCURACY = "balanced_accuracy"
_HEADINGS = {"auc": "AUC", "eer": "EER", "wer": "WER", "top1": "Top-1", "word_f1": "Word F1"}


def repeats_page(repeats: Repeats) -> Page:
    spreads, runs = over_seeds(repeats), repeats.runs
    first = next(iter(runs.values()))
    sections = [
        Section(
            "Over the seeds",
            "Each figure is a mean ± a standard deviation. All seeds draw on one corpus, so this "
            "spread is no confidence interval: each seed's own report has those.",
            list(_pictures(list(runs.values()), spreads)),
            {"summary": _table(spreads, getattr(first, "metric", "WER"))},
            in_terminal=True,
        ),
        Section("Seed by seed", points=[f"Seed {n}: {run.headline}" for n, run in runs.items()]),
        Section("Notes", points=_notes(list(runs.values())), in_terminal=True),
        Section("Reproduce it", code="\n".join(run.command for run in runs.values())),
    ]
    lead = f"The seeds were {listing(runs)}."
    if hasattr(first, "verdict"):
        leaks = sum(run.verdict == "leaks" for run in runs.values())
        lead += f" The verdict is leaks under {leaks} of them."
    if any(audit.synthetic for audit in _audits(first)):
        lead += f" {SYNTHETIC}"
    title = f"fedasr over {counted(len(runs), 'seed')}: {first.config['model']}"
    return Page(title, lead, [s for s in sections if s.points or s.tables or s.code])


def _table(spreads: Sequence[Spread], metric: str) -> Table:
    def cell(spread: Spread, figure: str) -> str:
        if not (values := spread.values.get(figure)):
            return ""
        deviation = f" ± {spread.deviation(figure):.3f}" if len(values) > 1 else ""
        return f"{spread.mean(figure):.3f}{deviation}"

    names = list(dict.fromkeys(name for spread in spreads for name in spread.names))
    shown = list(dict.fromkeys(n for s in spreads for n, values in s.values.items() if values))
    headings = _HEADINGS | {"wer": metric}
    header = [headings.get(name, name.replace("_", " ").capitalize()) for name in names + shown]
    rows: list[list[Cell]] = [
        [
            *(spread.names.get(name, "") for name in names),
            *(cell(spread, figure) for figure in shown),
            "" if spread.leaks is None else f"{spread.leaks} of {spread.seeds}",
        ]
        for spread in spreads
    ]
    return Table([*header, "Leaks"], rows)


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
                    s.names["defense"],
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


def _notes(runs: Sequence[object]) -> list[str]:
    """Each once, whichever seeds it came from."""
    own = (line for run in runs for line in getattr(run, "warnings", ()))
    audits = (audit for run in runs for audit in _audits(run))
    of_audits = (line for audit in audits for line in cautions(audit, about_run=False))
    return list(dict.fromkeys([*own, *of_audits]))


def _audits(run: object) -> list[Findings]:
    if isinstance(run, Comparison):
        return [a for each in (run.undefended, *run.defenses) for a in each.audits.values()]
    return [run] if isinstance(run, Findings) else []
