"""The pages of an audit: one for each question, and an overview that links to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from typing import Any

from fedasr.errors import counted, listing
from fedasr.options.audit import AuditConfig
from fedasr.report import questions
from fedasr.report.page import Card, Detail, Page, Section
from fedasr.report.questions import BASELINES, Words, clip_section, may_show_speech
from fedasr.report.tables import Table
from fedasr.report.training import remedy, rounds_section
from fedasr.report.wording import (
    NO_BOUND,
    SYNTHETIC,
    cautions,
    grouped,
    marked,
    qualified,
    title_of,
)
from fedasr.results.findings import DISTINGUISHABLE, Findings, Stopped
from fedasr.results.questions import AudioResult
from fedasr.results.summaries import Overview, OverviewRow
from fedasr.skips import by_cause, total
from fedasr.statistics.verdict import MARGIN, overall
from fedasr.storage.files import folder_name

_STILL_THERE = "The update still gives the speech away, and only these attacks failed"
_KINDS: dict[str, tuple[Callable[[Any], Words], Callable[[Any], list[Section]]]] = {
    "audit": (questions.attribute_words, questions.attribute_sections),
    "speaker": (questions.speaker_words, questions.speaker_sections),
    "text": (questions.text_words, questions.text_sections),
    "audio": (questions.audio_words, questions.audio_sections),
}


def words(result: Findings) -> Words:
    return _KINDS[result.kind][0](result)


def headline(result: Findings) -> str:
    return " ".join([claim(result), advice(result), *_grounds(result)])


def page(result: Findings) -> Page:
    title = f"fedasr audit: {result.attribute}, {result.config['model']}"
    if result.server != "honest":
        title += f", against the server {result.server}"
    if result.synthetic:
        title += ", synthetic voices"
    sections = _KINDS[result.kind][1](result)
    if result.rounds:
        sections.insert(1, rounds_section(result.rounds, known=cautions(result)))
    if result.ceiling is not None:
        proof = "No differential privacy is proven here, so nothing bounds a better attack."
        if result.guarantee and result.bound:
            proof = f"The guarantee assumes that {'; '.join(result.guarantee.assumes)}."
        test = f"Worst-case distinguishing test: {result.ceiling:.0%} accuracy (chance: 50%)."
        sections.insert(1, Section("What any attack could do", points=[proof, test]))
    versions = ", ".join(f"{name} {number}" for name, number in result.versions.items())
    hardware = f"Trained on {result.device} in {result.precision}. " if result.device else ""
    setup = f"{hardware}{versions}. The global model's SHA-256 is {result.model_hash}."
    sections += [_data(result), Detail("Reproduce it", setup, code=result.command)]
    lead = f"{claim(result)} {advice(result)}"
    return Page(title, lead, sections, result.verdict, " ".join(_grounds(result)))


def stopped_headline(result: Stopped) -> str:
    return (
        f"The devices' guard stopped this server ({result.server}): no target sent an update. "
        "Another server may get past a guard, and only differential privacy proves anything."
    )


def stopped_page(result: Stopped) -> Page:
    why = Section("Why", f"For every target, {result.reason}.")
    sections = [why, Detail("Reproduce it", code=result.command)]
    title = f"fedasr audit: {result.config['model']}, against the server {result.server}"
    return Page(title, result.headline, sections, result.verdict)


def claim(result: Findings) -> str:
    own = words(result)
    if lacking := result.speakers_lacking:
        return f"Too few speakers to tell whether {own.subject} leaks: add about {lacking}."
    server = "The server" if result.server == "honest" else "A malicious server"
    return {
        "leaks": f"{server} can {qualified(own.leak, result)}.",
        "not detected": f"No leak of {own.subject} was detected.",
        "inconclusive": f"This audit cannot tell whether {own.subject} leaks.",
    }[result.verdict]


def advice(result: Findings) -> str:
    if result.is_proven():
        return (
            f"Rely on the proof that no attack exceeds {result.bound:.0%}, and check with "
            "`fedasr verify` that your app adds the noise."
        )
    if result.speakers_lacking:
        return "Until then, treat it as if it leaks."
    if result.verdict == "inconclusive":
        until = "a lower epsilon rules that out" if result.guarantee else "the cause is removed"
        return f"Treat it as if it leaks, until {until}."
    return remedy(result.verdict == "leaks", result.guarantee, result.server)


def _grounds(result: Findings) -> Iterator[str]:
    yield words(result).evidence
    is_luck = result.best.balanced_accuracy > (result.bound or 1)
    if result.verdict == "not detected":
        caveat = "" if result.is_proven() else "; a stronger one may still succeed"
        yield f"That puts these attacks below {result.chance + MARGIN:.0%}{caveat}."
    elif result.speakers_lacking:
        yield "That score is consistent both with chance and with a real leak."
    elif result.verdict == "inconclusive" and not is_luck:
        name = next(n for n in [result.best_attack, *result.attacks] if result.attacks[n].causes)
        causes = "; ".join(result.attacks[name].causes)
        yield f"The attack {marked(name)} is inconclusive: {causes}."
    if (terms := result.guarantee) and result.bound:
        scope = f"{terms.unit} with {counted(terms.updates, 'update')}"
        level = f"epsilon {terms.epsilon:.3g} and delta {terms.delta:g}, for {scope}"
        if result.bound >= NO_BOUND:
            yield f"The guarantee of {level}, is too weak to rule out any attack."
        else:
            yield f"No attack can exceed {result.bound:.0%} balanced accuracy: proven at {level}."
        if is_luck:
            yield "A score above that is sampling error: the noise was measured, and is intact."
    if result.verdict != "leaks" and result.is_distinguishable:
        test = f"the worst-case distinguishing test has {result.ceiling:.0%} accuracy"
        yield f"{_STILL_THERE}: {test}."
    if not result.is_proven():
        for name in result.rivals():
            score = result.baselines[name].balanced_accuracy
            yield f"The {BASELINES[name]} predicts this as well, or nearly: {score:.0%} accuracy."
        if result.confounders:
            yield "So the attacks may be reading a confounder, and not the voice."
        yield from words(result).explanations
    if result.hardly_trained:
        yield "Many updates hardly moved. Check that the learning rate trains the model."
    if result.synthetic:
        yield SYNTHETIC


def _data(result: Findings) -> Section:
    rows = []
    for reason, alike in by_cause(result.skipped).items():
        paths = (s.path if s.reason == reason else f"{s.path} ({s.reason})" for s in alike[:3])
        rows.append((reason, total(alike), "; ".join(paths)))
    points, tables = cautions(result), {"skipped": Table(["Cause", "Skipped", "Examples"], rows)}
    text = "" if points or rows else "There are no warnings, and nothing was skipped."
    return Section("Data and warnings", text, tables=tables, points=points)


def summarize(
    config: AuditConfig,
    cohort: int,
    results: Sequence[Findings],
    not_tested: Mapping[str, str],
    cheating: AudioResult | Stopped | None,
) -> Overview:
    headline, synthetic = _finding(results), all(result.synthetic for result in results)
    if isinstance(cheating, AudioResult) and cheating.verdict == "leaks":
        headline += f" A malicious server can {words(cheating).leak}."
    return Overview(
        verdict=overall([result.verdict for result in results]),
        headline=f"{headline} {SYNTHETIC}" if synthetic else headline,
        date=date.today().isoformat(),
        questions={result.attribute: row_of(result) for result in results},
        cohort=cohort,
        not_tested=dict(not_tested),
        next_steps=list(_next_steps(results, not_tested)),
        **config.stamp(),
        synthetic=synthetic,
        cheating=cheating,
    )


def overview_page(result: Overview) -> Page:
    config, shows_speech = result.config, may_show_speech(result)
    cards = [_card(row, name, shows_speech) for name, row in result.questions.items()]
    by_reason = grouped((why, title_of(name).lower()) for name, why in result.not_tested.items())
    untested = [f"{listing(names).capitalize()}. {why}" for why, names in by_reason.items()]
    seen = "each update" if result.cohort == 1 else f"the mean of every {result.cohort} updates"
    manner = "is honest but curious: it follows the protocol, and"
    if (server := config.get("server") or "honest") != "honest":
        manner = f"is malicious ({server}), in a system where it"
    threat = (
        f"The server {manner} looks at {seen}. It knows the model, the training and the defense, "
        "and has speech of other people to learn from. It has none of the speakers' audio. The "
        f"defense here: {config['defense'] or 'none'}."
    )
    if result.of_own_app:
        threat = f"The server of your app recorded {seen}, and altered nothing."
    sections = [Section("", cards=cards)]
    if cheating := result.cheating:
        text = "A server can also alter the model, so that an update carries the sound."
        card = _card(row_of(cheating), "audio", shows_speech)
        sections.append(Section("If the server is malicious", text, cards=[card]))
        if isinstance(cheating, AudioResult) and (clips := cheating.examples) and shows_speech:
            sections.append(clip_section(clips[len(clips) // 2], "", "audio/"))
    sections += [
        Detail("What to do next", points=result.next_steps),
        Section("Not tested", points=[*untested, "Whether a given person took part."]),
        Detail("The threat model", threat),
        Detail("Reproduce it", code=result.command),
    ]
    heading = f"fedasr audit of {config['model']}, {result.date}"
    return Page(heading, result.headline, sections, result.verdict)


def row_of(result: Findings | Stopped) -> OverviewRow:
    if isinstance(result, Stopped):
        return OverviewRow(verdict=result.verdict, sentence=result.headline, figure="no update")
    return OverviewRow(
        verdict=result.verdict,
        sentence=claim(result),
        figure=words(result).figure,
        example=words(result).example,
        passes=result.passes,
        numbers=result.figures_of(result.best) | {"bound": result.bound, "ceiling": result.ceiling},
    )


def _card(row: OverviewRow, name: str, shows_speech: bool) -> Card:
    # Overviews of version 0.2.0 hold their example inside the sentence.
    sentence, _, quoted = row.sentence.partition(', such as "')
    example = (row.example or quoted.removesuffix('"')) if shows_speech else ""
    sentence = sentence.removesuffix(".") + (f', such as "{example}"' if example else ".")
    link = f"{folder_name(name)}/report.html"
    return Card(title_of(name), row.verdict, sentence, row.figure, link)


def _finding(results: Sequence[Findings]) -> str:
    if leaks := [each for each in results if each.verdict == "leaks"]:
        learned = listing(qualified(title_of(each.attribute).lower(), each) for each in leaks)
        server = "A curious server" if leaks[0].server == "honest" else "A malicious server"
        return f"{server} can learn this from the updates: {learned}. {advice(leaks[0])}"
    weakest = max(results, key=lambda r: (not r.passes, r.speakers_lacking, not r.is_proven()))
    found = f"Of {counted(len(results), 'question')}, none was shown to leak."
    if weakest.speakers_lacking:
        found = f"Too few speakers to tell what leaks: add about {weakest.speakers_lacking}."
    found += f" {advice(weakest) if weakest.passes else 'Treat the updates as if they leak.'}"
    return f"{found} {_STILL_THERE}." if any(r.is_distinguishable for r in results) else found


def _next_steps(results: Sequence[Findings], not_tested: Mapping[str, str]) -> Iterator[str]:
    if any(result.verdict == "leaks" for result in results):
        yield "Treat each update as you would the recording that it was made from."
    bound = max(r.guarantee.bound(0.5) if r.guarantee else 1 for r in results)
    if bound < DISTINGUISHABLE:
        yield f"No attack on a balanced binary attribute can exceed {bound:.0%} accuracy here."
    yield (
        "Only differential privacy bounds attacks that were not tried. `fedasr recommend` finds "
        "the cheapest recipe for your deployment, and `fedasr compare` prices other defenses."
    )
    if unsure := [title_of(r.attribute).lower() for r in results if r.verdict == "inconclusive"]:
        yield f"See what it would take to settle these, on their pages: {listing(unsure)}."
    if not_tested:
        yield "If what was not tested matters to you, audit speech that allows it."
