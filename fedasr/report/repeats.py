"""The page of one call under several seeds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fedasr.errors import counted, listing
from fedasr.report.defenses import tradeoffs
from fedasr.report.page import Detail, Page, Section
from fedasr.report.tables import Row, Table
from fedasr.report.wording import LOWER_LEAKS, SYNTHETIC, cautions, grouped, in_words, marked
from fedasr.results.defenses import Comparison
from fedasr.results.findings import Findings
from fedasr.results.summaries import Repeats, Spread

_LABELS: dict[str, Any] = {"defense": in_words, "attack": marked}
_HEADINGS = {"auc": "AUC", "eer": "EER", "top1": "Top-1", "word_f1": "Word F1"}


def page(result: Repeats[Any]) -> Page:
    spreads, runs = result.spreads(), result.runs
    first = next(iter(runs.values()))
    terms = (
        "Each figure is a mean ± a standard deviation. All seeds draw on one corpus, so this "
        "spread is no confidence interval: each seed's own report has those."
    )
    if any(s.values.get("balanced_accuracy") and s.values.get("bound") for s in spreads):
        terms += " A score above the proven bound is sampling error."
    if first.kind in ("speaker", "text", "audio", "overview"):
        terms += f" For an equal or word error rate, {LOWER_LEAKS}."
    headlines = _by_seed({seed: [run.headline] for seed, run in runs.items()})
    notes = _by_seed({seed: _notes(run) for seed, run in runs.items()})
    tables = {"summary": _table(spreads, len(runs), getattr(first, "metric", "WER"))}
    drawn = tradeoffs(list(runs.values())) if isinstance(first, Comparison) else Section("")
    sections = [
        Detail("Over the seeds", f"{terms} {drawn.text}".strip(), drawn.figures, tables),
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


def _by_seed(lines: Mapping[int, Sequence[str]]) -> list[str]:
    """A line that does not hold for all seeds names its own."""
    seeds = grouped((line, seed) for seed, own in lines.items() for line in own)
    return [
        line if len(some) == len(lines) else f"Seed {listing(some)}: {line}"
        for line, some in seeds.items()
    ]


def _audits_in(run: object) -> list[Findings]:
    if isinstance(run, Comparison):
        return [audit for each in run.by_spec.values() for audit in each.audits.values()]
    return [run] if isinstance(run, Findings) else []


def _notes(run: object) -> list[str]:
    return [*getattr(run, "warnings", ()), *(line for a in _audits_in(run) for line in cautions(a))]
