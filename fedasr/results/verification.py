"""The result of `fedasr verify`, and its page."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, computed_field

from fedasr.report.page import Page, Section
from fedasr.report.report import Report
from fedasr.report.tables import Table

_UNSEEN = (
    "Whether the noise is secret and drawn afresh each time. Only its size is measured, and an "
    "array of a few values can lack it unnoticed.",
    "Whether the devices clip their updates, where the noise is larger than an unclipped update.",
    "Whether the devices in a sum are real and honest, and whether the masks of the sum hold. The "
    "capture begins where the sum has been opened.",
    "What the devices sent in other runs, under other ids, or in messages that passed the "
    "strategy by.",
    "What the text of an error, the time of a reply, or taking part at all gives away.",
)


class Check(BaseModel):
    """A check holds one claim about a capture, whether it passed, and what was found."""

    claim: str
    passed: bool
    finding: str

    @classmethod
    def of(cls, claim: str, faults: Sequence[str], otherwise: str) -> "Check":
        return cls(claim=claim, passed=not faults, finding=" ".join(faults) or otherwise)


class Verification(Report):
    """A verification says whether a capture shows the protection that a spec states."""

    kind: Literal["verification"] = "verification"
    capture: str
    defense: str
    passed: bool
    summed: bool
    """If true, every update was a sum of at least the spec's cohort. `local-dp` needs no sum."""
    noise_expected: float | None
    """The spec gives this deviation to each value that the server saw: in a sum, to the mean."""
    noise_measured: float | None
    """This is the root mean square of those values, which also hold the clipped updates."""
    values: int
    without_update: int
    """This many replies were errors or never came."""
    checks: list[Check]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def headline(self) -> str:
        """Returns the outcome in words, with the first check that failed."""
        if self.passed:
            return "The capture shows the protection that the spec states."
        first = next(check for check in self.checks if not check.passed)
        return f"The capture does not show that {first.claim.lower()}. {first.finding}"

    def rows(self) -> list[dict[str, str | float]]:
        """Returns a row for each check."""
        return [check.model_dump() for check in self.checks]

    def page(self) -> Page:
        rows = [[c.claim, "passed" if c.passed else "failed", c.finding] for c in self.checks]
        facts = [f"The spec is {self.defense}, and the run is {self.capture}."]
        if self.values:
            facts.append(
                f"The noise should have a deviation of {self.noise_expected:.3g}. The "
                f"{self.values:,} values that the server saw have {self.noise_measured:.3g}."
            )
        if self.without_update:
            facts.append(f"Replies that were errors or never came: {self.without_update}.")
        tables = {"checks": Table(["Check", "Result", "Finding"], rows)}
        sections = [
            Section("Checks", tables=tables, points=facts, in_terminal=True),
            Section("What a capture cannot show", points=_UNSEEN, in_terminal=True),
        ]
        verdict = "passed" if self.passed else "failed"
        return Page("Verification of a defense", self.headline, sections, verdict)
