"""The second stage: from a capture and the truth to a result. It neither trains nor writes."""

from collections.abc import Iterator

from attacks.catalog import FAMILIES, LINEAR
from fedasr.capture import Capture
from fedasr.errors import listing
from fedasr.hardware.machine import serial_operations
from fedasr.planning.plan import Truth
from fedasr.progress import Progress, silent
from fedasr.reasons import Reason, because
from fedasr.statistics.verdict import MOST_LOST
from server.questions.attribute import AttributeQuestion
from server.questions.audio import AudioQuestion
from server.questions.question import Answer, Question
from server.questions.selection import Selection
from server.questions.speaker import SpeakerQuestion
from server.questions.text import TextQuestion

QUESTIONS: dict[str, type[Question]] = {
    "speaker": SpeakerQuestion,
    "text": TextQuestion,
    "audio": AudioQuestion,
}
"""Those that need no label. Any other name is a column of the corpus."""


def question_named(name: str) -> type[Question]:
    return QUESTIONS.get(name, AttributeQuestion)


def evaluate(
    capture: Capture, truth: Truth, question: Question, progress: Progress = silent
) -> Answer:
    """Every verdict on updates comes from here: a simulation's, a training's and a user's app's."""
    seen = Selection.of(capture, truth)
    seen.doubts += _weaknesses(seen, question)
    if absent := sorted(set(FAMILIES[question.family]) - {"auto", *question.attacks.members}):
        seen.caveats.append(because("some-attacks", absent=listing(absent)))
    with serial_operations():
        return question.answer(seen, progress)


def _weaknesses(seen: Selection, question: Question) -> Iterator[Reason]:
    entries = [seen.entries[key] for _, key in seen.rows]
    if any(entry.is_sum for entry in entries) and not seen.capture.shadows:
        yield because("only-sums")
    if sum(entry.noisy or entry.is_sum for entry in entries) > MOST_LOST * len(entries):
        if not question.learns_from_shadows:
            yield because("not-for-noise")
        elif LINEAR not in question.attacks.members:
            yield because("without-linear")
