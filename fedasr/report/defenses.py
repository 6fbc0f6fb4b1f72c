"""The page that compares several defenses."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from statistics import fmean

from fedasr.errors import counted
from fedasr.report import figures, wording
from fedasr.report.page import Detail, Page, Section
from fedasr.report.tables import Row, Table
from fedasr.report.wording import cautions, in_words, marked, percent, qualified, with_interval
from fedasr.results.defenses import Change, Comparison, DefenseResult, Scale, Wer
from fedasr.results.findings import Findings
from fedasr.results.recommendation import Interval
from fedasr.results.summaries import PAPERS_ATTACK

_YES = {True: "yes", False: "no"}


def comparison_headline(comparison: Comparison) -> str:
    is_synthetic = any(audit.synthetic for audit in comparison.undefended.audits.values())
    headline = " ".join([*_conclusion(comparison), comparison.priced])
    return f"{headline} {wording.SYNTHETIC}" if is_synthetic else headline


def priced(scale: Scale) -> str:
    trained = f"{counted(scale.rounds, 'round')} of {scale.clients} clients"
    if not scale.deployment:
        return (
            f"Priced at {trained}. Noise costs far less in a larger federation: to price one, give "
            "--devices and --per-round."
        )
    sentence = (
        f"Priced for {scale.deployment}, by extrapolation: {trained} were trained, with the noise "
        "that the mean of all of the deployment's updates would have."
    )
    if scale.audits_sum_fewer:
        sentence += f" The audits sum only {scale.clients} updates, with the same noise."
    if scale.own_noise:
        sentence += " Noise that a defense of your own adds is priced at the small size."
    return sentence


def _conclusion(comparison: Comparison) -> Iterator[str]:
    goal, metric = f"every attack within {comparison.limit:.2f} of chance", comparison.metric
    if not (winners := [comparison.by_spec[spec] for spec in comparison.cheapest]):
        yield f"No defense was shown to keep {goal}."
        return
    first, untrained = winners[0], comparison.untrained.value
    specs = "; ".join(comparison.cheapest)
    ties = f" The data cannot tell their {metric} apart." if len(winners) > 1 else ""
    yield (
        f"The cheapest way to keep {goal}: {specs}.{ties} The {metric} is {first.wer:.1%}, against "
        f"{comparison.undefended.wer:.1%} undefended and {untrained:.1%} without any training."
    )
    if first.wer >= untrained:
        yield "That is no better than not training at all."
    for winner in winners:
        spec, audits = winner.spec, winner.audits.values()
        if audits and all(audit.is_proven(comparison.limit) for audit in audits):
            yield f"For {spec} the limit is proven."
        elif any(audit.is_distinguishable for audit in audits):
            yield f"Under {spec} the speech still gets through, and only these attacks failed."
        else:
            yield f"For {spec} the limit is measured on these attacks, and not proven."


def comparison_page(comparison: Comparison) -> Page:
    notes = Detail("Notes", points=_notes(comparison.by_spec.values()))
    sections = [tradeoffs([comparison]), _leakage(comparison), *_cost(comparison), notes]
    sections.append(Detail("Reproduce it", code=comparison.command))
    return Page(f"fedasr comparison: {comparison.config['model']}", comparison.headline, sections)


def tradeoffs(runs: Sequence[Comparison]) -> Section:
    """The runs differ only in their seeds."""
    metric, untrained, pictures = runs[0].metric, fmean(run.untrained.value for run in runs), []
    for number, (name, plain) in enumerate(runs[0].undefended.audits.items(), start=1):
        points = []
        for spec in runs[0].by_spec:
            if rows := [run.by_spec[spec] for run in runs if name in run.by_spec[spec].audits]:
                bests = (row.audits[name].best for row in rows)
                wer = _pooled([(row.wer, row.wer_detail.ci95) for row in rows])
                accuracy = _pooled([(best.balanced_accuracy, best.ci95) for best in bests])
                points.append(figures.Tradeoff(in_words(spec), *wer, *accuracy))
        file, title = f"tradeoff-{number}", f"Leakage of {name} against {metric}"
        pictures.append(figures.tradeoff(file, title, points, plain.chance, untrained, metric))
    bars = "95% intervals" if len(runs) == 1 else "ranges over the seeds, around their means"
    text = f"Lower and further left is better. No point beats those on the line. Bars are {bars}."
    return Detail(f"Leakage against {metric}", text, pictures)


def _pooled(estimates: Sequence[tuple[float, Interval]]) -> tuple[float, Interval]:
    values = [value for value, _ in estimates]
    return estimates[0] if len(values) == 1 else (fmean(values), (min(values), max(values)))


def _leakage(comparison: Comparison) -> Section:
    bests, attackers = list[Row](), list[Row]()
    for name, defense in product(comparison.undefended.audits, comparison.by_spec.values()):
        row: Row = {"Defense": in_words(defense.spec), "Attribute": name}
        if not (audit := defense.audits.get(name)):
            bests.append(row | {"Verdict": "inconclusive", "Best score": "stopped by the guard"})
            continue
        papers = {"Change of the paper's, adaptive": _change(defense.papers_change.get(name))}
        attackers.append(row | by_shadows(audit) | papers)
        row |= {
            "Verdict": qualified(audit.verdict, audit),
            "Best score": with_interval(audit.best),
            "Change": _change(defense.change.get(name)),
            "Its attack": marked(audit.best_attack, audit.best.shadows),
        }
        bests.append(row | {"Bound": audit.bound or "", "Worst-case test": audit.ceiling or ""})
    text = (
        "Scores are balanced accuracies with 95% intervals, on the same target speakers in every "
        "row. For the speaker, that is 1 - equal error rate, and for the text, pairwise accuracy. "
        "A change is from no defense, and for an attribute it is paired by speaker. A score above "
        "the bound is sampling error."
    )
    tables = {"leakage": Table.of(bests), "attackers": Table.of(attackers, "By kind of shadows")}
    return Section("What leaks", text, tables=tables)


def by_shadows(audit: Findings) -> Row:
    row: Row = {}
    for kind, attacks in audit.by_shadows.items():
        best = max(attacks.values(), key=lambda attack: attack.rank, default=None)
        row[f"Best attack, {kind}"] = with_interval(best)
        row[f"Paper's attack, {kind}"] = with_interval(attacks.get(PAPERS_ATTACK))
    return row


def _change(change: Change | None) -> str:
    if change is None:
        return ""
    return f"{change.value:+z.2f} ({change.ci95[0]:+z.2f} to {change.ci95[1]:+z.2f})"


def _cost(comparison: Comparison) -> list[Section]:
    metric, plain = comparison.metric, comparison.undefended

    def errors(name: str, wer: Wer, undefended: Wer) -> Row:
        change = percent(wer.value - undefended.value, wer.change_ci95, "+")
        row: Row = {"Defense": name, metric: percent(wer.value)}
        return row | {"Change": "" if wer is undefended else change}

    rows = [errors("no training", comparison.untrained, plain.wer_detail)]
    classes = [("no training", comparison.untrained_by_class)]
    for spec, each in comparison.by_spec.items():
        classes.append((in_words(spec), each.wer_by_class))
        row = errors(in_words(spec), each.wer_detail, plain.wer_detail)
        row |= {
            "Server rate": f"{each.server_rate:g}",
            "MB sent": each.bytes_sent / 1e6,
            "Epsilon": "" if each.epsilon is None else f"{each.epsilon:g}",
            "Meets limit": _YES[each.meets_limit],
            "Best trade-off": "" if each is plain else _YES[each.on_front],
        }
        rows.append(row | {metric: "diverged at each rate", "Change": ""} if each.diverged else row)
    by_class = [
        {"Class": group, **errors(name, rates[group], undefended)}
        for group, undefended in plain.wer_by_class.items()
        for name, rates in classes
    ]
    text = (
        f"{metric} in percent, on {wording.tested_on(comparison)}. The change is from undefended "
        f"training, in points, with a 95% interval that is paired by speaker. {comparison.priced}"
    )
    cost = Section("What it costs", text, [], {"cost": Table.of(rows)}, comparison.warnings)
    return [cost, Detail(f"{metric} by class", tables={"wer-by-class": Table.of(by_class)})]


def _notes(rows: Iterable[DefenseResult]) -> list[str]:
    notes = ["Central DP adds its noise after the server has seen each update: it does not help."]
    for row in rows:
        if row.ideal:
            notes.append(f"{row.spec} is simulated as ideal: no dropouts, rounding or collusion.")
        if guarantee := next((audit.guarantee for audit in row.audits.values()), None):
            notes.append(f"The bound of {row.spec} assumes that {'; '.join(guarantee.assumes)}.")
        notes += [f"Under {row.spec}: {stopped.headline}" for stopped in row.stopped.values()]
        if row.failed_updates:
            failed = counted(row.failed_updates, "update")
            notes.append(f"Under {row.spec}, {failed} of the training failed.")
        for name, audit in row.audits.items():
            notes += [f"{name.capitalize()}: {line}" for line in cautions(audit)]
    return list(dict.fromkeys(notes))
