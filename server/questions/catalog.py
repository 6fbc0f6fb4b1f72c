"""The questions by name."""

from server.questions.attribute import AttributeQuestion
from server.questions.audio import AudioQuestion
from server.questions.question import Question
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
