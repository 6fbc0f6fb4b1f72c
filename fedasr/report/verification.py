"""The page of `fedasr verify`, for a privacy lead to file."""

from fedasr.report.page import Page, Section
from fedasr.report.tables import Table
from fedasr.report.wording import guaranteed
from fedasr.results.defenses import Verification

_UNSEEN = (
    "Whether the devices run the spec that they name. The size of their noise bears it out, but "
    "an array of a few values can lack noise unnoticed.",
    "Whether the noise is secret and drawn afresh each time.",
    "Whether the devices clip their updates, where the noise is larger than an unclipped update.",
    "Whether the devices are real and honest, check certificates and keep a ledger, and whether "
    "the masks hold. Simulated nodes have no certificates, and keep a ledger for one run.",
    "What the devices sent in other runs, under other ids, or in messages that passed the "
    "strategy by.",
    "What the text of an error, the time of a reply, or taking part at all gives away.",
)


def headline(result: Verification) -> str:
    if result.passed:
        return "The capture shows the protection that the spec states."
    open_checks = [check for check in result.checks if not check.passed]
    first = max(open_checks, key=lambda check: check.conclusive)
    lead = "does not show that" if first.conclusive else "cannot tell whether"
    return f"The capture {lead} {first.claim.lower()}. {first.finding}"


def page(result: Verification) -> Page:
    facts = []
    if result.values:
        facts.append(
            f"The spec requires a noise deviation of {result.noise_expected:.3g}. The "
            f"{result.values:,} values that the server saw have {result.noise_measured:.3g}."
        )
    if result.without_update:
        facts.append(f"Replies that were errors or never came: {result.without_update}.")
    rows = [[check.claim, check.outcome, check.finding] for check in result.checks]
    tables = {"checks": Table(["Check", "Result", "Finding"], rows)}
    checks = Section("Checks", tables=tables, points=facts)
    sections = [_subject(result), checks, Section("What a capture cannot show", points=_UNSEEN)]
    return Page("Verification of a defense", result.headline, sections, result.verdict)


def _subject(result: Verification) -> Section:
    date = f"{result.recorded:%Y-%m-%d %H:%M} UTC" if result.recorded else "not recorded"
    rows = [["App", result.app or "not recorded"], ["Date of the run", date]]
    rows += [["Capture", result.capture], ["Spec", result.defense]]
    if guarantee := result.guarantee:
        rows.append(["The spec's guarantee", guaranteed(guarantee, guarantee.bound(0.5))])
    return Section("What was checked", tables={"subject": Table(["Subject", "This run"], rows)})
