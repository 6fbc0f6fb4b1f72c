"""The result of an audit of an attribute, and its part of the page."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Literal

from pydantic import BaseModel

from fedasr.errors import counted
from fedasr.report import figures
from fedasr.report.page import Section
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import span, within
from fedasr.results.findings import BASELINES, Findings
from fedasr.statistics.matched import Matched
from fedasr.statistics.scores import AttackResult

_ONE_QUESTION = (
    "This result does not test who spoke or what was said. An audit without --attribute asks both."
)


class ClassCount(BaseModel):
    """A class count says how many speakers and target updates one class has."""

    target_speakers: int
    shadow_speakers: int
    targets: int


class Result(Findings[AttackResult]):
    """A result says whether an attribute leaks, and how each attack did.

        result = fedasr.Result.load("results/a")
        print(result.verdict, result.best_attack, result.best.balanced_accuracy)

    `load` also reads the results of all other commands, which their `kind` tells apart.
    """

    kind: Literal["audit"] = "audit"
    classes: dict[str, ClassCount]
    makeup_correlation: float | None = None
    """This is the correlation of the best attack's scores with the cohorts' class shares.

    Only an audit of one round under secure aggregation has it.
    """
    matched: dict[str, Matched] = {}
    """This has the best attack's score on targets that are alike in a baseline.

    It has one for each of the duration, the transcript and the loss that beats chance.
    """

    def rivals(self) -> list[str]:
        return [n for n in super().rivals() if not (n in self.matched and self.matched[n].holds)]

    def other_explanations(self) -> Iterator[str]:
        yield from super().other_explanations()
        for name, matched in self.matched.items() if self.verdict == "leaks" else ():
            if matched.holds:
                score = self.baselines[name].balanced_accuracy
                yield f"The {BASELINES[name]} gives {score:.0%}, but more than that leaks."
            if matched.holds or name in self.rivals():
                yield _on_matched(name, matched)

    @property
    def subject(self) -> str:
        return self.attribute

    @property
    def leak(self) -> str:
        return f"infer {self.attribute} from the model updates"

    @property
    def figure(self) -> str:
        return f"{self.best.balanced_accuracy:.0%} right (guessing: {self.chance:.0%})"

    def evidence(self) -> str:
        return (
            f"{self._the_best_attack} was right {self.best.balanced_accuracy:.0%} of the time "
            f"{within(self.best.ci95)} on {self.n_speakers} speakers that it had not seen, where "
            f"guessing gives {self.chance:.0%}."
        )

    def cautions(self) -> list[str]:
        if (correlation := self.makeup_correlation) is None:
            return super().cautions()
        return [*super().cautions(), f"Scores and cohorts' makeup correlate at {correlation:.2f}."]

    def sections(self) -> list[Section]:
        classes = Section("Who took part", tables={"classes": _class_table(self)}, in_terminal=True)
        untested = Section("Not tested here", _ONE_QUESTION, in_terminal=True)
        return [_attacks(self), _best(self), *_studies(self), classes, untested]


def _attacks(result: Result) -> Section:
    estimates = result.estimates(lambda attack: (attack.balanced_accuracy, attack.ci95))
    title = "Attacks and baselines, with 95% intervals"
    return Section(
        "Attacks against chance",
        "Each attack learns from shadows, the updates of other speakers whose class it is told. "
        "Balanced accuracy is the share of correct guesses, with each class counting the same. "
        "p is how often the best of all these attacks does as well on shuffled labels. If the "
        "duration, transcript or loss does as well as the attacks, it may explain the leak. The "
        "audio itself is only a reference: what someone who has the recording could tell.",
        [figures.intervals("attacks", title, estimates, result.chance, "Balanced accuracy")],
        {"attacks": _attack_table(result)},
        [*result.causes(), *(_on_matched(*each) for each in result.matched.items())],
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
    return Section(
        f"The best attack: {result.best_attack}",
        "It was picked by its score on these targets, so its own figures lean a little high. "
        "The p-value allows for that.",
        [
            figures.confusion("confusion", "Confusion matrix", classes, best.confusion),
            figures.roc("roc", "ROC, a class against the rest", best.roc),
        ],
        {"confusion": _confusion_table(result)},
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


def _class_table(result: Result) -> Table:
    return Table(
        ["Class", "Target speakers", "Target updates", "Shadow speakers"],
        [[n, c.target_speakers, c.targets, c.shadow_speakers] for n, c in result.classes.items()],
    )


def _confusion_table(result: Result) -> Table:
    rows = zip(result.classes, result.best.confusion, strict=True)
    return Table(["True class", *result.classes], [[name, *counts] for name, counts in rows])
