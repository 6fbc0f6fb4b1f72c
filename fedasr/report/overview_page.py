"""One page for every question of an audit. The details lie behind its links."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date

from fedasr.errors import counted, listing
from fedasr.options.audit import SPEAKER, TEXT, AuditConfig
from fedasr.report.page import Card, Page, Section
from fedasr.report.rows import best_figures
from fedasr.report.tables import Table
from fedasr.report.wording import (
    LEGIBLE,
    SAME_SESSION,
    SYNTHETIC,
    claim,
    command_line,
    is_read,
    unit,
)
from fedasr.results.findings import Findings, Overview, Row, SpeakerResult, TextResult
from fedasr.statistics.verdict import overall
from fedasr.storage.files import folder_name

_TITLES = {SPEAKER: "Who spoke", TEXT: "What was said"}
_TERMS = {
    "update": "What a device sends after it has trained the model on its owner's speech.",
    "leaks": "An attack does better than luck, even allowing for how many were tried.",
    "not detected": "Every attack that was tried stays near guessing. A better one may exist.",
    "inconclusive": "Neither is shown. The question's own page says why.",
    "equal error rate": "How often a pair of updates is misjudged as one person's or as two "
    "people's. Guessing gives 50%.",
    "word error rate": "The share of words that are wrong, missing or extra in what was read.",
    "right": "The share of correct guesses, with each class counting the same.",
    "differential privacy": "Noise on the device, with a proof of how little any attack can learn.",
}


def summarize(
    config: AuditConfig, cohort: int, results: Sequence[Findings], not_tested: Mapping[str, str]
) -> Overview:
    leaking = [_subject(result.attribute) for result in results if result.verdict == "leaks"]
    lead = f"Of {counted(len(results), 'question')}, none was shown to leak."
    if leaking:
        lead = f"A curious server can learn this from the updates: {listing(leaking)}."
    elif any((result.ceiling or 0) >= LEGIBLE for result in results):
        lead += " The update is still legible, and only these attacks failed."
    if any(result.synthetic for result in results):
        lead += f" {SYNTHETIC}"
    return Overview(
        verdict=overall([result.verdict for result in results]),
        headline=lead,
        date=date.today().isoformat(),
        questions={result.attribute: _row(result) for result in results},
        cohort=cohort,
        not_tested=dict(not_tested),
        next_steps=list(_next_steps(results, not_tested)),
        config=config.model_dump(mode="json"),
        command=command_line(["fedasr", "audit"], config.model_dump(exclude_defaults=True)),
    )


def overview_page(overview: Overview) -> Page:
    config = overview.config
    cards = [
        Card(
            _title(name), row.verdict, row.sentence, row.figure, f"{folder_name(name)}/report.html"
        )
        for name, row in overview.questions.items()
    ]
    seen = "each update" if overview.cohort == 1 else f"the mean of every {overview.cohort} updates"
    sections = [
        Section("", cards=cards),
        Section(
            "Not tested",
            points=[
                *untested(overview),
                "A server that alters the model, the rebuilding of audio, and who took part.",
            ],
            in_terminal=True,
        ),
        Section(
            "The threat model",
            f"The server is honest but curious: it follows the protocol, and looks at {seen}. It "
            "knows the model, the training and the defense, and has speech of other people to "
            f"learn from. It has none of the speakers' audio. The defense here: "
            f"{config['defense'] or 'none'}.",
        ),
        Section("Terms", points=[f"{term.capitalize()}: {text}" for term, text in _TERMS.items()]),
        Section("Reproduce it", code=overview.command),
        Section("What to do next", points=overview.next_steps),
    ]
    heading = f"fedasr audit of {config['model']}, {overview.date}"
    return Page(heading, overview.headline, sections, overview.verdict)


def overview_table(overview: Overview) -> Table:
    rows = [[_title(n), r.verdict, r.sentence, r.figure] for n, r in overview.questions.items()]
    return Table(["Question", "Verdict", "Finding", "Figure"], rows)


def untested(overview: Overview) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in overview.not_tested.items():
        by_reason[reason].append(_subject(name))
    return [f"{listing(names).capitalize()}. {reason}" for reason, names in by_reason.items()]


def _title(question: str) -> str:
    return _TITLES.get(question, question.capitalize())


def _subject(question: str) -> str:
    return _title(question).lower()


def _row(result: Findings) -> Row:
    sentence = claim(result)
    if isinstance(result, SpeakerResult):
        figure = f"{result.eer:.0%} equal error rate"
        if result.verdict == "leaks" and SAME_SESSION in result.warnings:
            sentence = f"{sentence[:-1]}, perhaps by the microphone."
    elif isinstance(result, TextResult):
        figure = f"{result.wer:.0%} {unit(result.metric)} error rate"
        if is_read(result):
            typical = result.examples[len(result.examples) // 2][1]
            sentence = f'{sentence[:-1]}, such as "{typical}"'
        elif result.verdict == "leaks":
            figure = f"{result.top1:.0%} right, among {result.candidates}"
    else:
        figure = f"{result.best.balanced_accuracy:.0%} right (guessing: {result.chance:.0%})"
    return Row(
        verdict=result.verdict, sentence=sentence, figure=figure, numbers=best_figures(result)
    )


def _next_steps(results: Sequence[Findings], not_tested: Mapping[str, str]) -> Iterator[str]:
    verdicts = {result.verdict for result in results}
    bound = next((r.bound for r in results if isinstance(r, TextResult)), None)
    if "leaks" in verdicts:
        yield "Treat each update as you would the recording that it was made from."
    if bound is not None and bound < LEGIBLE:
        yield (
            f"Differential privacy keeps any choice between two at {bound:.0%} or less here. "
            "The command fedasr recommend finds the cheapest such recipe for your deployment."
        )
    else:
        yield (
            "Only differential privacy limits attacks that were not tried. The command fedasr "
            "recommend finds the cheapest recipe with a proof for your deployment, and fedasr "
            "compare prices defenses of your choice."
        )
    if unsure := [_subject(r.attribute) for r in results if r.verdict == "inconclusive"]:
        yield f"See what it would take to settle these, on their pages: {listing(unsure)}."
    if not_tested:
        yield "If what was not tested matters to you, audit a corpus that has it."
