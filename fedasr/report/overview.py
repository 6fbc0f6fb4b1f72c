"""One page for every question of an audit. The details lie behind its links."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date

from fedasr.errors import counted, listing
from fedasr.options.audit import AuditConfig
from fedasr.report.findings import advice, claim, words
from fedasr.report.page import Card, Page, Section
from fedasr.report.questions import clip_section
from fedasr.report.wording import SYNTHETIC, may_show_speech, qualified, title_of
from fedasr.results.findings import DISTINGUISHABLE, Findings, Stopped
from fedasr.results.questions import AudioResult
from fedasr.results.summaries import Overview, Row
from fedasr.statistics.verdict import overall
from fedasr.storage.files import folder_name


def summarize(
    config: AuditConfig,
    cohort: int,
    results: Sequence[Findings],
    not_tested: Mapping[str, str],
    cheating: AudioResult | Stopped | None,
) -> Overview:
    """An overview stores a line on each question, and not the questions' own results."""
    headline, synthetic = _finding(results), all(result.synthetic for result in results)
    if isinstance(cheating, AudioResult) and cheating.verdict == "leaks":
        headline += f" A server that cheats can {words(cheating).leak}."
    return Overview(
        verdict=overall([result.verdict for result in results]),
        headline=f"{headline} {SYNTHETIC}" if synthetic else headline,
        date=date.today().isoformat(),
        questions={result.attribute: row_of(result) for result in results},
        cohort=cohort,
        not_tested=dict(not_tested),
        next_steps=list(_next_steps(results, not_tested)),
        config=config.record(),
        command=config.command_line(),
        synthetic=synthetic,
        cheating=cheating,
    )


def page(result: Overview) -> Page:
    config, shows_speech = result.config, may_show_speech(result)
    cards = [_card(row, name, shows_speech) for name, row in result.questions.items()]
    by_reason = defaultdict(list)
    for name, reason in result.not_tested.items():
        by_reason[reason].append(title_of(name).lower())
    untested = [f"{listing(names).capitalize()}. {why}" for why, names in by_reason.items()]
    seen = "each update" if result.cohort == 1 else f"the mean of every {result.cohort} updates"
    manner = "is honest but curious: it follows the protocol, and"
    if (server := config.get("server") or "honest") != "honest":
        manner = f"cheats, as {server!r} does, in a system where it"
    sections = [
        Section("", cards=cards, in_terminal=True),
        *_if_it_cheats(result.cheating, shows_speech),
        Section("What to do next", points=result.next_steps),
        Section(
            "Not tested",
            points=[*untested, "Whether a given person took part."],
            in_terminal=True,
        ),
        Section(
            "The threat model",
            f"The server {manner} looks at {seen}. It knows the model, the training and the "
            "defense, and has speech of other people to learn from. It has none of the "
            f"speakers' audio. The defense here: {config['defense'] or 'none'}.",
        ),
        Section("Reproduce it", code=result.command),
    ]
    heading = f"fedasr audit of {config['model']}, {result.date}"
    return Page(heading, result.headline, sections, result.verdict)


def _if_it_cheats(result: AudioResult | Stopped | None, shows_speech: bool) -> Iterator[Section]:
    if not result:
        return
    if isinstance(result, Stopped):
        row = Row(verdict=result.verdict, sentence=result.headline, figure="no update was sent")
    else:
        row = row_of(result)
    text = "A server can also alter the model that it sends, so that an update carries the sound."
    card = _card(row, "audio", shows_speech)
    yield Section("If the server cheats", text, cards=[card], in_terminal=True)
    if isinstance(result, AudioResult) and result.examples and shows_speech:
        yield clip_section(result.examples[len(result.examples) // 2], "", "audio/")


def row_of(result: Findings) -> Row:
    return Row(
        verdict=result.verdict,
        sentence=claim(result),
        figure=words(result).figure,
        example=words(result).example,
        passes=result.passes,
        numbers=result.figures_of(result.best) | {"bound": result.bound, "ceiling": result.ceiling},
    )


def _card(row: Row, name: str, shows_speech: bool) -> Card:
    # Overviews of version 0.2.0 hold their example inside the sentence.
    sentence, _, quoted = row.sentence.partition(', such as "')
    example = (row.example or quoted.removesuffix('"')) if shows_speech else ""
    sentence = sentence.removesuffix(".") + (f', such as "{example}"' if example else ".")
    link = f"{folder_name(name)}/report.html"
    return Card(title_of(name), row.verdict, sentence, row.figure, link)


def _finding(results: Sequence[Findings]) -> str:
    if leaks := [each for each in results if each.verdict == "leaks"]:
        learned = listing(qualified(title_of(each.attribute).lower(), each) for each in leaks)
        server = "A curious server" if leaks[0].server == "honest" else "A server that cheats"
        return f"{server} can learn this from the updates: {learned}. {advice(leaks[0])}"
    weakest = max(results, key=lambda r: (not r.passes, r.speakers_lacking, not r.is_proven()))
    found = f"Of {counted(len(results), 'question')}, none was shown to leak."
    if weakest.speakers_lacking:
        found = f"Too few speakers to tell what leaks: add about {weakest.speakers_lacking}."
    found += f" {advice(weakest) if weakest.passes else 'Treat the updates as if they leak.'}"
    if any(result.is_distinguishable for result in results):
        found += " The update still gives the speech away, and only these attacks failed."
    return found


def _next_steps(results: Sequence[Findings], not_tested: Mapping[str, str]) -> Iterator[str]:
    verdicts = {result.verdict for result in results}
    bound = max(r.guarantee.bound(0.5) if r.guarantee else 1 for r in results)
    if "leaks" in verdicts:
        yield "Treat each update as you would the recording that it was made from."
    if bound < DISTINGUISHABLE:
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
    if unsure := [title_of(r.attribute).lower() for r in results if r.verdict == "inconclusive"]:
        yield f"See what it would take to settle these, on their pages: {listing(unsure)}."
    if not_tested:
        yield "If what was not tested matters to you, audit a corpus that has it."
