"""The page that compares several defenses."""

from collections.abc import Iterator
from itertools import product

from fedasr.errors import counted
from fedasr.report import figures
from fedasr.report.page import Detail, Page, Section
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import cautions, in_words, marked, qualified, unit, with_interval
from fedasr.results.defenses import Change, Comparison, DefenseResult, Scale, Wer, papers_scores

_BEST = (
    *("Defense", "Attribute", "Verdict"),
    *("Best score", "Change", "Its attack", "Bound", "Worst-case test"),
)
_ATTACKERS = (
    *("Defense", "Attribute", "Best attack, adaptive", "Best attack, stale"),
    *("Paper's attack, adaptive", "Paper's attack, stale", "Change of the paper's, adaptive"),
)


def comparison_headline(comparison: Comparison) -> str:
    sentences = [*_conclusion(comparison), comparison.priced]
    if any(audit.synthetic for audit in comparison.undefended.audits.values()):
        sentences.append("The voices are synthetic.")
    return " ".join(sentences)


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
    price = (
        f"{first.wer:.1%}, against {comparison.undefended.wer:.1%} undefended and {untrained:.1%} "
        "without any training"
    )
    if len(winners) == 1:
        yield f"The cheapest that keeps {goal} is {first.spec}. Its {metric} is {price}."
    else:
        specs = "; ".join(comparison.cheapest)
        yield f"These keep {goal}, and the data cannot tell their {metric} apart: {specs}."
        yield f"The lowest is {price}."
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
    rows = list(comparison.by_spec.values())
    sections = [_tradeoffs(comparison), _leakage(comparison), _cost(comparison, rows)]
    sections += [_by_class(comparison, rows), Detail("Notes", points=_notes(rows))]
    sections.append(Detail("Reproduce it", code=comparison.command))
    return Page(f"fedasr comparison: {comparison.config['model']}", comparison.headline, sections)


def _tradeoffs(comparison: Comparison) -> Section:
    metric, untrained, pictures = comparison.metric, comparison.untrained.value, []
    for number, (name, plain) in enumerate(comparison.undefended.audits.items(), start=1):
        points = []
        for spec, row in comparison.by_spec.items():
            if audit := row.audits.get(name):
                best = audit.best.balanced_accuracy, audit.best.ci95
                points.append(figures.Tradeoff(in_words(spec), row.wer, row.wer_detail.ci95, *best))
        file, title = f"tradeoff-{number}", f"Leakage of {name} against {metric}"
        pictures.append(figures.tradeoff(file, title, points, plain.chance, untrained, metric))
    text = (
        "Lower and further left is better. The line joins the points that no other beats on both "
        "counts. Bars are 95% intervals."
    )
    return Detail(f"Leakage against {unit(metric)} error rate", text, pictures)


def _leakage(comparison: Comparison) -> Section:
    bests: list[list[Cell]] = []
    attackers: list[list[Cell]] = []
    for name, defense in product(comparison.undefended.audits, comparison.by_spec.values()):
        row = [in_words(defense.spec), name]
        if not (audit := defense.audits.get(name)):
            bests.append([*row, "inconclusive", "stopped by the guard", "", "", "", ""])
            continue
        score = with_interval(audit.best), _leak_change(defense.change.get(name))
        attack, verdict = marked(audit.best_attack, audit.best.shadows), audit.verdict
        limits = audit.bound or "", audit.ceiling or ""
        bests.append([*row, qualified(verdict, audit), *score, attack, *limits])
        kinds = audit.adaptive_attacks or audit.attacks, audit.stale_attacks
        scores = [max(each.values(), key=lambda a: a.rank, default=None) for each in kinds]
        cells = [with_interval(each) if each else "" for each in (*scores, *papers_scores(audit))]
        attackers.append([*row, *cells, _leak_change(defense.papers_change.get(name))])
    text = (
        "Scores are balanced accuracies with 95% intervals, on the same target speakers in every "
        "row. A change is from no defense, and for an attribute it is paired by speaker. Adaptive "
        "shadows go through the defense, and stale ones do not. A score above the bound is "
        "sampling error. In the worst-case distinguishing test, the server knows two recordings. "
        "For the speaker, the score is 1 - equal error rate. For the text, it is pairwise accuracy."
    )
    tables = {
        "leakage": Table(_BEST, bests).without_blank_columns(),
        "attackers": Table(_ATTACKERS, attackers, "By kind of shadows").without_blank_columns(),
    }
    return Section("What leaks", text, tables=tables)


def _leak_change(change: Change | None) -> str:
    if change is None:
        return ""
    return f"{change.value:+z.2f} ({change.ci95[0]:+z.2f} to {change.ci95[1]:+z.2f})"


def _cost(comparison: Comparison, rows: list[DefenseResult]) -> Section:
    def cells(row: DefenseResult) -> list[Cell]:
        change = _change(row.wer_detail, rows[0].wer_detail)
        epsilon = "" if row.epsilon is None else f"{row.epsilon:g}"
        marks = ["yes" if mark else "no" for mark in (row.meets_limit, row.on_front)]
        if row is rows[0]:
            marks[1] = ""
        wer = ("diverged", "") if row.diverged else (f"{100 * row.wer:.1f}", change)
        rate, megabytes = f"{row.server_rate:g}", row.bytes_sent / 1e6
        return [in_words(row.spec), *wer, rate, megabytes, epsilon, *marks]

    metric, untrained = comparison.metric, comparison.untrained
    price = [metric, "Change", "Server rate", "MB sent"]
    header = ["Defense", *price, "Epsilon", "Meets limit", "Best trade-off"]
    first = ["no training", f"{100 * untrained.value:.1f}", _change(untrained, rows[0].wer_detail)]
    text = (
        f"{metric} in percent, on {comparison.test_words} {unit(metric)}s of "
        f"{comparison.test_speakers} held-out speakers. The change is from undefended training, "
        f"in points, with a 95% interval that is paired by speaker. {comparison.priced}"
    )
    tables = {"cost": Table(header, [[*first, *[""] * 5], *map(cells, rows)])}
    return Section("What it costs", text, tables=tables, points=comparison.warnings)


def _by_class(comparison: Comparison, rows: list[DefenseResult]) -> Section:
    models = [("no training", comparison.untrained_by_class)]
    models += [(in_words(row.spec), row.wer_by_class) for row in rows]
    cells = [
        [group, name, f"{100 * rates[group].value:.1f}", _change(rates[group], undefended)]
        for group, undefended in rows[0].wer_by_class.items()
        for name, rates in models
    ]
    table = Table(["Class", "Defense", comparison.metric, "Change"], cells)
    return Detail(f"{comparison.metric} by class", tables={"wer-by-class": table})


def _change(wer: Wer, undefended: Wer) -> str:
    """The interval has no width where there is one speaker, or where nobody's errors changed."""
    if wer is undefended:
        return ""
    change, (low, high) = 100 * (wer.value - undefended.value), wer.change_ci95
    interval = f" ({100 * low:+z.1f} to {100 * high:+z.1f})" if high - low > 1e-9 else ""
    return f"{change:+z.1f}{interval}"


def _notes(rows: list[DefenseResult]) -> list[str]:
    notes = ["Central DP adds its noise after the server has seen each update: it does not help."]
    for row in rows:
        if row.ideal:
            notes.append(f"{row.spec} is simulated as ideal: no dropouts, rounding or collusion.")
        if guarantee := next((audit.guarantee for audit in row.audits.values()), None):
            notes.append(f"The bound of {row.spec} assumes that {'; '.join(guarantee.assumes)}.")
        notes += [f"Under {row.spec}: {stopped.headline}" for stopped in row.stopped.values()]
        if row.diverged:
            notes.append(f"Under {row.spec}, training diverged at every server rate.")
        if row.failed_updates:
            failed = counted(row.failed_updates, "update")
            notes.append(f"Under {row.spec}, {failed} of the training failed.")
        for name, audit in row.audits.items():
            notes += [f"{name.capitalize()}: {line}" for line in cautions(audit)]
    return list(dict.fromkeys(notes))
