"""One page for every question of an audit. The details lie behind its links."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Any, Literal

from pydantic import BaseModel, Field

from fedasr.errors import counted, listing
from fedasr.options.audit import AuditConfig
from fedasr.report.page import Card, Page, Section
from fedasr.report.report import Measurement, Report
from fedasr.report.wording import SYNTHETIC, title_of, with_proviso
from fedasr.results.audio import AudioResult
from fedasr.results.findings import DISTINGUISHABLE, Findings
from fedasr.results.stopped import Stopped
from fedasr.statistics.verdict import Verdict, overall
from fedasr.storage.files import folder_name


class Row(BaseModel):
    """A row sums up one question's result in a line."""

    verdict: Verdict
    sentence: str
    figure: str
    example: str = Field("", repr=False)
    """This is what was learned of one person.

    Pages show it only under `show_speech`, or for synthetic voices.
    """
    passes: bool = False
    numbers: dict[str, float | None] = {}
    """The numbers are the rates of the question's best attack, its bound and its ceiling."""

    @classmethod
    def of(cls, result: Findings) -> "Row":
        limits = {"bound": result.bound, "ceiling": result.ceiling}
        return cls(
            verdict=result.verdict,
            sentence=result.claim,
            figure=result.figure,
            example=result.example,
            passes=result.passes,
            numbers=result.figures_of(result.best) | limits,
        )

    def card(self, name: str, shows_speech: bool) -> Card:
        # Overviews of version 0.2.0 hold their example inside the sentence.
        sentence, _, quoted = self.sentence.partition(', such as "')
        example = (self.example or quoted.removesuffix('"')) if shows_speech else ""
        sentence = sentence.removesuffix(".") + (f', such as "{example}"' if example else ".")
        link = f"{folder_name(name)}/report.html"
        return Card(title_of(name), self.verdict, sentence, self.figure, link)


class Overview(Report):
    """An overview sums up an audit of every question that a corpus allows.

        overview = fedasr.audit(corpus="demo", out="results/all")
        print(overview.verdict, list(overview.questions), overview.not_tested)

    Each question has its own result in the folder of its name.
    """

    kind: Literal["overview"] = "overview"
    verdict: Verdict
    headline: str
    date: str
    cohort: int = 1
    """The server saw only the mean of this many updates."""
    questions: dict[str, Row]
    not_tested: dict[str, str]
    """This names each question that was not asked, with the reason."""
    next_steps: list[str]
    config: dict[str, Any]
    command: str
    synthetic: bool = False
    cheating: AudioResult | Stopped | None = None
    """This says what a server hears that alters the model. It has no part in the verdict."""

    @classmethod
    def of(
        cls,
        config: AuditConfig,
        cohort: int,
        results: Sequence[Findings],
        not_tested: Mapping[str, str],
        cheating: AudioResult | Stopped | None,
    ) -> "Overview":
        lead = _finding(results)
        if isinstance(cheating, AudioResult) and cheating.verdict == "leaks":
            lead += f" A server that cheats can {cheating.leak}."
        synthetic = all(result.synthetic for result in results)
        return cls(
            verdict=overall([result.verdict for result in results]),
            headline=lead + f" {SYNTHETIC}" * synthetic,
            date=date.today().isoformat(),
            questions={result.attribute: Row.of(result) for result in results},
            cohort=cohort,
            not_tested=dict(not_tested),
            next_steps=list(_next_steps(results, not_tested)),
            config=config.record(),
            command=config.command_line(),
            synthetic=synthetic,
            cheating=cheating,
        )

    @property
    def passes(self) -> bool:
        """Returns whether every question that was asked passes a gate."""
        return all(row.passes for row in self.questions.values())

    def measurements(self) -> Iterator[Measurement]:
        for name, row in self.questions.items():
            yield Measurement({"attribute": name}, row.numbers, {"verdict": row.verdict})

    def page(self) -> Page:
        config, shows_speech = self.config, self.synthetic or bool(self.config.get("show_speech"))
        cards = [row.card(name, shows_speech) for name, row in self.questions.items()]
        by_reason = defaultdict(list)
        for name, reason in self.not_tested.items():
            by_reason[reason].append(title_of(name).lower())
        untested = [f"{listing(names).capitalize()}. {why}" for why, names in by_reason.items()]
        seen = "each update" if self.cohort == 1 else f"the mean of every {self.cohort} updates"
        manner = "is honest but curious: it follows the protocol, and"
        if (server := config.get("server") or "honest") != "honest":
            manner = f"cheats, as {server!r} does, in a system where it"
        sections = [
            Section("", cards=cards, in_terminal=True),
            *self._if_it_cheats(shows_speech),
            Section("What to do next", points=self.next_steps),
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
            Section("Reproduce it", code=self.command),
        ]
        heading = f"fedasr audit of {config['model']}, {self.date}"
        return Page(heading, self.headline, sections, self.verdict)

    def _if_it_cheats(self, shows_speech: bool) -> Iterator[Section]:
        if not (result := self.cheating):
            return
        text = (
            "A server can also alter the model that it sends, so that an update carries the sound."
        )
        if isinstance(result, Stopped):
            card = result.card(title_of("audio"), "audio/report.html")
        else:
            card = Row.of(result).card("audio", shows_speech)
        yield Section("If the server cheats", text, cards=[card], in_terminal=True)
        if isinstance(result, AudioResult) and result.examples and shows_speech:
            yield result.examples[len(result.examples) // 2].section("", "audio/")


def _finding(results: Sequence[Findings]) -> str:
    """What was found, and what to do."""
    if leaks := [each for each in results if each.verdict == "leaks"]:
        learned = listing(with_proviso(title_of(r.attribute).lower(), r.proviso) for r in leaks)
        server = "A curious server" if leaks[0].server == "honest" else "A server that cheats"
        return f"{server} can learn this from the updates: {learned}. {leaks[0].advice}"
    weakest = max(results, key=lambda r: (not r.passes, r.speakers_lacking, not r.is_proven()))
    found = f"Of {counted(len(results), 'question')}, none was shown to leak."
    if weakest.speakers_lacking:
        found = f"Too few speakers to tell what leaks: add about {weakest.speakers_lacking}."
    found += f" {weakest.advice if weakest.passes else 'Treat the updates as if they leak.'}"
    if any((result.ceiling or 0) >= DISTINGUISHABLE for result in results):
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
