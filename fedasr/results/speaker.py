"""The result of an audit of who spoke, and its part of the page."""

from typing import Literal

from pydantic import computed_field

from fedasr.report import figures
from fedasr.report.page import Section
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import rate, within
from fedasr.results.findings import BASELINES, Findings
from fedasr.statistics.scores import LinkResult

_TERMS = (
    "Each speaker sends two updates. At the equal error rate, one speaker's pairs are missed as "
    "often as two speakers' pairs are linked; guessing gives 0.50. Linked is the share that is "
    "found at 1% false links. Top-1 is how often the right partner ranks first. Only speakers of "
    "one gender are compared, where that is known."
)


class SpeakerResult(Findings[LinkResult]):
    """A speaker result says whether a server can tell that two updates are one person's."""

    kind: Literal["speaker"] = "speaker"
    candidates: int
    """The top-1 rate is among this many updates, on average."""
    may_be_the_room: bool = False
    """If true, each speaker may have their own microphone and room, which would link them too."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def eer(self) -> float:
        """Returns the best attack's equal error rate."""
        return self.best.eer

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top1(self) -> float:
        """Returns how often the best attack ranks the same speaker's other update first."""
        return self.best.top1

    @property
    def leak(self) -> str:
        is_unexplained = self.may_be_the_room and not self.proviso
        how = ", perhaps by the microphone or the room" * is_unexplained
        return f"tell that two updates are one person's{how}"

    @property
    def figure(self) -> str:
        return f"{self.eer:.0%} equal error rate"

    def evidence(self) -> str:
        return (
            f"{self._the_best_attack} has an equal error rate of {self.eer:.0%} "
            f"{within(self.best.eer_ci95)} on {self.n_speakers} speakers that it had not seen, "
            f"where guessing gives 50%. It ranks the right one first among {self.candidates} in "
            f"{self.top1:.0%} of cases."
        )

    def sections(self) -> list[Section]:
        estimates = self.estimates(lambda attack: (attack.eer, attack.eer_ci95))
        title, axis = (
            "Linking two updates, with 95% intervals",
            "Equal error rate: lower leaks more",
        )
        figure = figures.intervals("attacks", title, estimates, self.chance, axis)
        tables = {"attacks": _table(self)}
        return [Section("Who spoke", _TERMS, [figure], tables, self.causes(), in_terminal=True)]


def _table(result: SpeakerResult) -> Table:
    def row(name: str, attack: LinkResult, verdict: str) -> list[Cell]:
        rates = [(attack.eer, attack.eer_ci95), (attack.linked, attack.linked_ci95)]
        cells = [rate(*each) for each in [*rates, (attack.top1, attack.top1_ci95)]]
        return [name, *cells, f"{attack.p_value:.3f}", verdict]

    def label(name: str, attack: LinkResult) -> str:
        return f"{name} ({attack.shadows})" if result.adaptive_attacks else name

    return Table(
        ["Attack", "Equal error rate", "Linked", f"Top-1 of {result.candidates}", "p", "Verdict"],
        [row(label(name, a), a, a.verdict) for name, a in result.attacks.items()]
        + [row(BASELINES[name], a, "baseline") for name, a in result.baselines.items()],
    )
