"""The parts that the pages of all questions are made of."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedasr.errors import listing
from fedasr.report.figures import Estimate
from fedasr.results.findings import AnyScore, Findings
from fedasr.statistics.scores import ADAPTIVE

BASELINES = {
    "duration": "duration alone",
    "transcript": "transcript alone",
    "loss": "loss alone",
    "audio": "audio itself",
}


@dataclass(frozen=True)
class Words:
    """These are the phrases in which one kind of question differs from the others."""

    subject: str
    """This names what may leak, such as "the text"."""
    leak: str
    """This is what the server can do if it leaks, such as "read what was said"."""
    figure: str
    evidence: str
    """This gives the main figures in a sentence or two."""
    explanations: Sequence[str] = ()
    example: str = ""
    """This is something that the server learned of one person. It is personal data."""


def best_attack(result: Findings) -> str:
    shadows = "" if result.best.shadows == ADAPTIVE else f", with {result.best.shadows} shadows"
    return f"The best attack ({result.best_attack}{shadows})"


def causes(result: Findings) -> list[str]:
    """Returns why attacks are inconclusive. Each cause is given once."""
    attacks = defaultdict(list)
    for name, attack in result.attacks.items():
        for cause in attack.causes:
            attacks[cause].append(name)
    everyone = list(result.attacks)
    whom = {c: listing(n) if n != everyone else "every attack" for c, n in attacks.items()}
    return [f"Inconclusive for {names}: {cause}." for cause, names in whom.items()]


def estimates(
    result: Findings[AnyScore], measure: Callable[[AnyScore], tuple[float, tuple[float, float]]]
) -> list[Estimate]:
    """`measure` picks the figure to plot, and its interval, from each attack and baseline."""
    groups = {
        "attack, with its best shadows": result.attacks,
        "with stale shadows": result.stale_attacks,
        "baseline, sees no update": {BASELINES[n]: b for n, b in result.baselines.items()},
    }
    return [
        Estimate(name, value, *interval, group)
        for group, scores in groups.items()
        for name, (value, interval) in zip(scores, map(measure, scores.values()), strict=True)
    ]
