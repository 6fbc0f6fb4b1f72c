"""The page of one call under several seeds."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from fedasr.errors import counted, listing
from fedasr.report import figures
from fedasr.report.figures import Estimate
from fedasr.report.page import Detail, Page, Picture, Section
from fedasr.report.tables import Table
from fedasr.report.wording import LOWER_LEAKS, SYNTHETIC, cautions, in_words, marked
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
    sections = [
        Detail("Over the seeds", terms, list(_pictures(list(runs.values()), spreads)), tables),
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

    names = list(dict.fromkeys(name for spread in spreads for name in spread.names))
    shown = list(dict.fromkeys(n for spread in spreads for n in spread.values))
    headings = _HEADINGS | {"wer": metric, "ceiling": "Worst-case test"}
    header = [headings.get(name, name.replace("_", " ").capitalize()) for name in names + shown]
    rows = []
    for spread in spreads:
        labels = {n: _LABELS.get(n, str)(value) for n, value in spread.names.items()}
        cells = [labels.get(name, "") for name in names] + [cell(spread, name) for name in shown]
        rows.append([*cells, _tally(spread.verdicts)])
    return Table([*header, "Verdicts"], rows).without_blank_columns()


def _pictures(runs: Sequence[Any], spreads: Sequence[Spread]) -> Iterator[Picture]:
    def reach(spread: Spread, figure: str = _ACCURACY) -> tuple[float, tuple[float, float]]:
        return spread.mean(figure), (min(spread.values[figure]), max(spread.values[figure]))

    if isinstance(first := runs[0], Findings):
        means = [Estimate(marked(s.names["attack"]), *reach(s), s.names["role"]) for s in spreads]
        title = "Attacks and baselines: mean and range over the seeds"
        yield figures.intervals("attacks", title, means, first.chance, "Balanced accuracy")
    if isinstance(first, Comparison):
        untrained, metric = fmean(run.untrained.value for run in runs), first.metric
        for number, audit in enumerate(first.undefended.audits.values(), start=1):
            points = [
                figures.Tradeoff(in_words(s.names["defense"]), *reach(s, "wer"), *reach(s))
                for s in spreads
                if s.names["attribute"] == audit.attribute and s.values.get(_ACCURACY)
            ]
            title = f"Leakage of {audit.attribute} against {metric}: mean and range over the seeds"
            name = f"tradeoff-{number}"
            yield figures.tradeoff(name, title, points, audit.chance, untrained, metric)


def _by_seed(lines: Mapping[int, Sequence[str]]) -> list[str]:
    """A line that does not hold for all seeds names its own."""
    seeds = defaultdict(list)
    for seed, own in lines.items():
        for line in dict.fromkeys(own):
            seeds[line].append(seed)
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
