"""What a page says of an attribute."""

from collections.abc import Iterator
from itertools import zip_longest

from fedasr.errors import counted
from fedasr.report import figures
from fedasr.report.page import Section
from fedasr.report.question import BASELINES, Words, best_attack, causes, estimates
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import span, within
from fedasr.results.questions import Result
from fedasr.statistics.matched import Matched
from fedasr.statistics.scores import AttackResult

_ONE_QUESTION = (
    "This result does not test who spoke or what was said. An audit without --attribute asks both."
)


def words(result: Result) -> Words:
    best, explanations = result.best, []
    for name, matched in result.matched.items() if result.verdict == "leaks" else ():
        if matched.holds:
            gives = f"{BASELINES[name]} gives {result.baselines[name].balanced_accuracy:.0%}"
            explanations.append(f"The {gives}, but more than that leaks.")
        if matched.holds or name in result.rivals():
            explanations.append(_on_matched(name, matched))
    return Words(
        subject=result.attribute,
        leak=f"infer {result.attribute} from the model updates",
        figure=f"{best.balanced_accuracy:.0%} right (guessing: {result.chance:.0%})",
        evidence=f"{best_attack(result)} was right {best.balanced_accuracy:.0%} of the time "
        f"{within(best.ci95)} on {result.n_speakers} speakers that it had not seen, where "
        f"guessing gives {result.chance:.0%}.",
        explanations=explanations,
    )


def sections(result: Result) -> list[Section]:
    header = ["Class", "Target speakers", "Target updates", "Shadow speakers"]
    rows = [[n, c.target_speakers, c.targets, c.shadow_speakers] for n, c in result.classes.items()]
    classes = Section("Who took part", tables={"classes": Table(header, rows)}, in_terminal=True)
    untested = Section("Not tested here", _ONE_QUESTION, in_terminal=True)
    return [_attacks(result), _best(result), *_studies(result), classes, untested]


def _attacks(result: Result) -> Section:
    points = estimates(result, lambda attack: (attack.balanced_accuracy, attack.ci95))
    title = "Attacks and baselines, with 95% intervals"
    return Section(
        "Attacks against chance",
        "Each attack learns from shadows, the updates of other speakers whose class it is told. "
        "Balanced accuracy is the share of correct guesses, with each class counting the same. "
        "p is how often the best of all these attacks does as well on shuffled labels. If the "
        "duration, transcript or loss does as well as the attacks, it may explain the leak. The "
        "audio itself is only a reference: what someone who has the recording could tell.",
        [figures.intervals("attacks", title, points, result.chance, "Balanced accuracy")],
        {"attacks": _attack_table(result)},
        [*causes(result), *(_on_matched(*each) for each in result.matched.items())],
        in_terminal=True,
    )


def _on_matched(name: str, matched: Matched) -> str:
    if matched.accuracy is None:
        return f"The classes differ too much in {name} to compare targets that are alike in it."
    return (
        f"In {counted(matched.pairs, 'pair')} of targets that are alike in {name}, the best attack "
        f"tells which is which {matched.accuracy:.0%} of the time {within(matched.ci95)}."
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
    rows = [[name, *counts] for name, counts in zip(classes, best.confusion, strict=True)]
    return Section(
        f"The best attack: {result.best_attack}",
        "It was picked by its score on these targets, so its own figures lean a little high. "
        "The p-value allows for that.",
        [
            figures.confusion("confusion", "Confusion matrix", classes, best.confusion),
            figures.roc("roc", "ROC, a class against the rest", best.roc),
        ],
        {"confusion": Table(["True class", *classes], rows)},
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


def _attack_table(result: Result) -> Table:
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
