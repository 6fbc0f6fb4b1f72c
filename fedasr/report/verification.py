"""The page of `fedasr verify`."""

from fedasr.report.page import Page, Section
from fedasr.report.tables import Table
from fedasr.results.verification import Verification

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


def headline(result: Verification) -> str:
    if result.passed:
        return "The capture shows the protection that the spec states."
    first = next(check for check in result.checks if not check.passed)
    return f"The capture does not show that {first.claim.lower()}. {first.finding}"


def page(result: Verification) -> Page:
    rows = [[c.claim, "passed" if c.passed else "failed", c.finding] for c in result.checks]
    facts = [f"The spec is {result.defense}, and the run is {result.capture}."]
    if result.values:
        facts.append(
            f"The noise should have a deviation of {result.noise_expected:.3g}. The "
            f"{result.values:,} values that the server saw have {result.noise_measured:.3g}."
        )
    if result.without_update:
        facts.append(f"Replies that were errors or never came: {result.without_update}.")
    tables = {"checks": Table(["Check", "Result", "Finding"], rows)}
    sections = [
        Section("Checks", tables=tables, points=facts, in_terminal=True),
        Section("What a capture cannot show", points=_UNSEEN, in_terminal=True),
    ]
    verdict = "passed" if result.passed else "failed"
    return Page("Verification of a defense", result.headline, sections, verdict)
