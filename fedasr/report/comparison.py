"""The page of a comparison of defenses."""

from collections.abc import Iterator, Mapping

from fedasr.errors import counted
from fedasr.report import figures
from fedasr.report.page import Page, Picture, Section
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import cautions, in_words, qualified, unit, with_interval
from fedasr.results.comparison import Comparison, DefenseResult, Scale, Wer

_NO_TRAINING = "no training"


def headline(comparison: Comparison) -> str:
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


def page(comparison: Comparison) -> Page:
    rows = list(comparison.by_spec.values())
    attributes = list(comparison.undefended.audits)
    metric, word = comparison.metric, unit(comparison.metric)
    sections = [
        Section(
            f"Leakage against {word} error rate",
            "Lower and further left is better. The line joins the defenses that no other beats on "
            "both counts. Bars are 95% intervals.",
            [_tradeoff(comparison, name, number) for number, name in enumerate(attributes, 1)],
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


def _tradeoff(comparison: Comparison, name: str, number: int) -> Picture:
    points = []
    for spec, row in comparison.by_spec.items():
        if audit := row.audits.get(name):
            wer = row.wer, row.wer_detail.ci95
            leakage = audit.best.balanced_accuracy, audit.best.ci95
            points.append(figures.TradeoffPoint(in_words(spec), *wer, *leakage))
    chance, metric = comparison.undefended.audits[name].chance, comparison.metric
    title, untrained = f"Leakage of {name} against {metric}", comparison.untrained.value
    return figures.tradeoff(f"tradeoff-{number}", title, points, chance, untrained, metric)


def _leakage(rows: list[DefenseResult], attributes: list[str]) -> Table:
    def cells(row: DefenseResult, name: str) -> list[Cell]:
        if not (audit := row.audits.get(name)):
            return ["stopped by the guard", "", "", "", "", "", "inconclusive"]
        best = with_interval(audit.best), audit.best_attack, audit.best.shadows
        stale = max((a.balanced_accuracy for a in audit.stale_attacks.values()), default="")
        verdict = qualified(audit.verdict, audit)
        return [*best, stale, audit.bound or "", audit.ceiling or "", verdict]

    best = ["Best score", "Its attack", "Its shadows", "With stale shadows"]
    return Table(
        ["Defense", "Attribute", *best, "Bound", "Ceiling", "Verdict"],
        [[in_words(row.spec), name, *cells(row, name)] for name in attributes for row in rows],
    )


def _cost(comparison: Comparison, rows: list[DefenseResult]) -> Table:
    def cells(row: DefenseResult) -> list[Cell]:
        change = _change(row.wer_detail) if row is not rows[0] else ""
        epsilon = "" if row.epsilon is None else f"{row.epsilon:g}"
        marks = ["yes" if mark else "no" for mark in (row.meets_limit, row.on_front)]
        wer = ("diverged", "") if row.diverged else (f"{100 * row.wer:.1f}", change)
        rate, megabytes = f"{row.server_rate:g}", row.bytes_sent / 1e6
        return [in_words(row.spec), *wer, rate, megabytes, epsilon, *marks]

    price = [comparison.metric, "Change", "Server rate", "MB sent"]
    header = ["Defense", *price, "Epsilon", "Meets limit", "Best trade-off"]
    untrained = comparison.untrained
    first = [_NO_TRAINING, f"{100 * untrained.value:.1f}", _change(untrained), "", "", "", "", ""]
    return Table(header, [first, *map(cells, rows)])


def _by_class(comparison: Comparison, rows: list[DefenseResult]) -> Table:
    def cells(rates: Mapping[str, Wer]) -> list[Cell]:
        return [f"{100 * wer.value:.1f} {_change(wer)}" for wer in rates.values()]

    return Table(
        ["Defense", *comparison.untrained_by_class],
        [[_NO_TRAINING, *cells(comparison.untrained_by_class)]]
        + [[in_words(row.spec), *cells(row.wer_by_class)] for row in rows],
    )


def _change(wer: Wer) -> str:
    low, high = wer.change_ci95
    return f"({100 * low:+.1f} to {100 * high:+.1f})"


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
