"""The questions by name."""

from fedasr.questions.attribute.question import AttributeQuestion
from fedasr.questions.audio.question import AudioQuestion
from fedasr.questions.question import Question
from fedasr.questions.speaker.question import SpeakerQuestion
from fedasr.questions.text.question import TextQuestion

QUESTIONS: dict[str, type[Question]] = {
    "speaker": SpeakerQuestion,
    "text": TextQuestion,
    "audio": AudioQuestion,
}
"""Those that need no label. Any other name is a column of the corpus."""


def question_named(name: str) -> type[Question]:
    return QUESTIONS.get(name, AttributeQuestion)
