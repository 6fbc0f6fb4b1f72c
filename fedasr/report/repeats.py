"""The page of one call under several seeds."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from fedasr.errors import counted, listing
from fedasr.report import figures
from fedasr.report.page import Detail, Page, Picture, Section
from fedasr.report.tables import Row, Table
from fedasr.report.wording import LOWER_LEAKS, SYNTHETIC, cautions, grouped, in_words, marked
from fedasr.results.defenses import Comparison
from fedasr.results.findings import Findings
from fedasr.results.summaries import Repeats, Spread

_ACCURACY = "balanced_accuracy"
_LABELS: dict[str, Any] = {"defense": in_words, "attack": marked}
_HEADINGS = {"auc": "AUC", "eer": "EER", "top1": "Top-1", "word_f1": "Word F1"}


def page(result: Repeats[Any]) -> Page:
    spreads, runs = result.spreads(), result.runs
    first = next(iter(runs.values()))
    terms = (
        "Each figure is a mean ± a standard deviation. All seeds draw on one corpus, so this "
        "spread is no confidence interval: each seed's own report has those."
    )
    if any(spread.values.get(_ACCURACY) and spread.values.get("bound") for spread in spreads):
        terms += " A score above the proven bound is sampling error."
    if first.kind in ("speaker", "text", "audio", "overview"):
        terms += f" For an equal or word error rate, {LOWER_LEAKS}."
    headlines = _by_seed({seed: [run.headline] for seed, run in runs.items()})
    notes = _by_seed({seed: _notes(run) for seed, run in runs.items()})
    tables = {"summary": _table(spreads, len(runs), getattr(first, "metric", "WER"))}
    pictures = _tradeoffs(list(runs.values()), spreads) if isinstance(first, Comparison) else ()
    sections = [
        Detail("Over the seeds", terms, list(pictures), tables),
        Section("Conclusions", points=headlines),
        Section("Notes", points=notes),
        Detail("Reproduce it", code="\n".join(run.command for run in runs.values())),
    ]
    lead = f"Seeds: {listing(runs)}."
    if hasattr(first, "verdict"):
        lead += f" Verdicts: {_tally(Counter(run.verdict for run in runs.values()))}."
    if any(audit.synthetic for audit in _audits_in(first)):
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

    headings = _HEADINGS | {"wer": metric, "ceiling": "Worst-case test"}
    rows: list[Row] = []
    for spread in spreads:
        cells = {name: _LABELS.get(name, str)(value) for name, value in spread.names.items()}
        cells |= {name: cell(spread, name) for name in spread.values}
        cells["verdicts"] = _tally(spread.verdicts)
        rows.append({headings.get(n, n.replace("_", " ").capitalize()): cells[n] for n in cells})
    return Table.of(rows)


def _tradeoffs(runs: Sequence[Comparison], spreads: Sequence[Spread]) -> Iterator[Picture]:
    def reach(spread: Spread, figure: str) -> tuple[float, tuple[float, float]]:
        return spread.mean(figure), (min(spread.values[figure]), max(spread.values[figure]))

    untrained, metric = fmean(run.untrained.value for run in runs), runs[0].metric
    for number, (name, audit) in enumerate(runs[0].undefended.audits.items(), start=1):
        points = [
            figures.Tradeoff(in_words(s.names["defense"]), *reach(s, "wer"), *reach(s, _ACCURACY))
            for s in spreads
            if s.names["attribute"] == name and s.values.get(_ACCURACY)
        ]
        title = f"Leakage of {name} against {metric}: mean and range over the seeds"
        yield figures.tradeoff(f"tradeoff-{number}", title, points, audit.chance, untrained, metric)


def _by_seed(lines: Mapping[int, Sequence[str]]) -> list[str]:
    """A line that does not hold for all seeds names its own."""
    seeds = grouped((line, seed) for seed, own in lines.items() for line in own)
    return [
        line if len(some) == len(lines) else f"Seed {listing(some)}: {line}"
        for line, some in seeds.items()
    ]


def _notes(run: object) -> list[str]:
    return [*getattr(run, "warnings", ()), *(line for a in _audits_in(run) for line in cautions(a))]


def _audits_in(run: object) -> list[Findings]:
    if isinstance(run, Comparison):
        return [a for each in (run.undefended, *run.defenses) for a in each.audits.values()]
    return [run] if isinstance(run, Findings) else []
