"""The report of one audit."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

from fedasr.report import figures
from fedasr.report.figures import Estimate
from fedasr.report.page import Page, Section
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import BASELINES, ONE_QUESTION, causes, cautions, limits, span
from fedasr.results.findings import AttackResult, Findings, Result
from fedasr.skips import by_cause


def audit_page(result: Result) -> Page:
    details = [_best(result), *_studies(result), Section("Not tested here", ONE_QUESTION)]
    return findings_page(result, _attacks(result), details, {"classes": class_table(result)})


def findings_page(
    result: Findings, scores: Section, details: list[Section], counts: dict[str, Table]
) -> Page:
    """The frame of every question's report."""
    title = f"fedasr audit: {result.attribute}, {result.config['model']}"
    title += ", synthetic voices" if result.synthetic else ""
    sections = [scores, *_limits(result), *details, _data(result, counts), _rerun(result)]
    return Page(title, result.headline, sections, result.verdict)


def estimates_of(
    result: Findings, measure: Callable[[Any], tuple[float, tuple[float, float]]]
) -> list[Estimate]:
    """Of every attack and baseline. `measure` picks a figure and its interval from a score."""
    groups = {
        "attack, with its best shadows": result.attacks,
        "with stale shadows": result.stale_attacks,
        "baseline, sees no update": {BASELINES[n]: b for n, b in result.baselines.items()},
    }
    return [
        Estimate(name, value, *interval, group)
        for group, attacks in groups.items()
        for name, (value, interval) in zip(attacks, map(measure, attacks.values()), strict=True)
    ]


def _attacks(result: Result) -> Section:
    estimates = estimates_of(result, lambda attack: (attack.balanced_accuracy, attack.ci95))
    title = "Attacks and baselines, with 95% intervals"
    return Section(
        "Attacks against chance",
        "Each attack learns from shadows, the updates of other speakers whose class it is told. "
        "Balanced accuracy is the share of correct guesses, with each class counting the same. "
        "p is how often the best of all these attacks does as well on shuffled labels. A baseline "
        "near the attacks is a simpler explanation; the audio itself shows what there is to leak.",
        [figures.intervals("attacks", title, estimates, result.chance, "Balanced accuracy")],
        {"attacks": attack_table(result)},
        causes(result),
    )


def _limits(result: Findings) -> Iterator[Section]:
    if lines := limits(result):
        yield Section(
            "What any attack could do",
            "No list of attacks can show that nothing leaks. A proven bound holds for all of them. "
            "The ceiling says whether anything gets through at all."
            + ("" if result.guarantee else " This channel proves no bound."),
            points=lines,
            in_terminal=True,
        )


def _best(result: Result) -> Section:
    best, classes = result.best, list(result.classes)
    points = [
        f"It finds {rate:.0%} of the {classes[1]} targets when it may mistake {float(limit):.0%} "
        "of the others for them."
        for limit, rate in best.tpr_at_fpr.items()
    ]
    if best.brier is not None:
        guessing = (1 - result.chance) / 2
        points.append(
            f"Its probabilities' Brier score is {best.brier:.3f}; guessing: {guessing:.3f}."
        )
    return Section(
        f"The best attack: {result.best_attack}",
        "It was picked by its score on these targets, so its own figures lean a little high. "
        "The p-value allows for that.",
        [
            figures.confusion("confusion", "Confusion matrix", classes, best.confusion),
            figures.roc("roc", "ROC, a class against the rest", best.roc),
        ],
        {"confusion": confusion_table(result)},
        points,
    )


def _studies(result: Result) -> Iterator[Section]:
    layers = {name: attack.by_layer for name, attack in result.attacks.items() if attack.by_layer}
    if layers:
        yield Section(
            "Leakage by layer",
            "Each attack, refitted on one layer's tensors alone. These are single estimates, "
            "as uncertain as those above.",
            [figures.lines("layers", "Leakage by layer", layers, result.chance, "Layer")],
        )
    shadows = {name: a.by_shadows for name, a in result.attacks.items() if len(a.by_shadows) > 1}
    if shadows:
        title, axis = "Accuracy against the number of shadows", "Shadow speakers a class"
        yield Section(
            "How many shadows it takes",
            "An attack that is still rising would do better with more labeled speech.",
            [figures.lines("shadows", title, shadows, result.chance, axis)],
        )


def _data(result: Findings, counts: dict[str, Table]) -> Section:
    skipped = {"skipped": skipped_table(result)} if result.skipped else {}
    return Section(
        "Data and warnings",
        "" if cautions(result) else "There are no warnings, and nothing was skipped.",
        tables=counts | skipped,
        points=cautions(result),
        in_terminal=True,
    )


def _rerun(result: Findings) -> Section:
    versions = ", ".join(f"{name} {number}" for name, number in result.versions.items())
    hardware = f"Trained on {result.device} in {result.precision}. " if result.device else ""
    return Section(
        "Reproduce it",
        f"{hardware}{versions}. The global model's SHA-256 is {result.model_hash}.",
        code=result.command,
    )


def attack_table(result: Result) -> Table:
    def row(name: str, attack: AttackResult, verdict: str) -> list[Cell]:
        p_value = f"{attack.p_value:.3f}"
        return [name, attack.balanced_accuracy, span(attack.ci95), attack.auc, p_value, verdict]

    rows = [row(name, attack, attack.verdict) for name, attack in result.attacks.items()]
    rows += [row(f"{name} (stale)", a, a.verdict) for name, a in result.stale_attacks.items()]
    rows += [row(BASELINES[name], a, "baseline") for name, a in result.baselines.items()]
    header = ["Attack", "Balanced accuracy", "95% interval", "AUC", "p", "Verdict"]
    if not result.adaptive_attacks:
        return Table(header, rows)
    kinds = [attack.shadows for attack in result.attacks.values()]
    rows = [[*row, kind] for row, kind in zip_longest(rows, kinds, fillvalue="")]
    return Table([*header, "Best shadows"], rows)


def class_table(result: Result) -> Table:
    return Table(
        ["Class", "Target speakers", "Target updates", "Shadow speakers"],
        [[n, c.target_speakers, c.targets, c.shadow_speakers] for n, c in result.classes.items()],
    )


def confusion_table(result: Result) -> Table:
    rows = zip(result.classes, result.best.confusion, strict=True)
    return Table(["True class", *result.classes], [[name, *counts] for name, counts in rows])


def skipped_table(result: Findings) -> Table:
    rows: list[list[Cell]] = []
    for cause in by_cause(result.skipped):
        examples = (
            skip.path if skip.reason == cause.reason else f"{skip.path} ({skip.reason})"
            for skip in cause.examples
        )
        rows.append([cause.reason, cause.count, "; ".join(examples)])
    return Table(["Cause", "Skipped", "Examples"], rows)
