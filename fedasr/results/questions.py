"""The result of each kind of question: an attribute, who spoke, the text and the sound."""

import base64
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, computed_field

from fedasr.results.findings import Findings
from fedasr.statistics.metrics import Matched
from fedasr.statistics.verdict import AttackResult, LinkResult, PickResult, Score

_READABLE = 0.5
"""The WER up to which the text counts as read, and not just as recognized."""
_INTELLIGIBLE = 0.6
"""The STOI from which listeners commonly understand a good part of the words."""
_BANDS = 80


class ClassCount(BaseModel):
    target_speakers: int
    shadow_speakers: int
    targets: int


class GroupScore(BaseModel):
    speakers: int
    accuracy: float
    """This is the share of the group's updates that the best attack gets right."""
    ci95: tuple[float, float]


class Result(Findings[AttackResult]):
    """A result says whether an attribute leaks, and how each attack did.

        result = fedasr.Result.load("results/a")
        print(result.verdict, result.best_attack, result.best.balanced_accuracy)

    `load` also reads the results of all other commands, which their `kind` tells apart.
    """

    kind: Literal["audit"] = "audit"
    classes: dict[str, ClassCount]
    makeup_correlation: float | None = None
    """In one round of secure sums, this correlates the scores with the cohorts' class shares."""
    matched: dict[str, Matched] = {}
    groups: dict[str, dict[str, GroupScore]] = {}
    """The keys are the attribute and the corpus's other columns, and then their values."""

    def rivals(self) -> list[str]:
        return [n for n in super().rivals() if not (n in self.matched and self.matched[n].holds)]


class SpeakerResult(Findings[LinkResult]):
    """A speaker result says whether a server can tell that two updates are one person's."""

    kind: Literal["speaker"] = "speaker"
    candidates: int
    """The top-1 rate is among this many updates, on average."""
    may_be_the_room: bool = False
    """If true, each speaker may have their own microphone and room, which would link them too."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def eer(self) -> float:
        return self.best.eer

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top1(self) -> float:
        return self.best.top1


class TextResult(Findings[PickResult]):
    """A text result says whether a server can read what was said, or pick it out of a list."""

    kind: Literal["text"] = "text"
    wer: float
    """This is the word error rate of what was read without any list, or 1 if nothing was."""
    wer_ci95: tuple[float, float]
    metric: str = "WER"
    """The metric is "CER" where the text has no spaces. Then its words are characters."""
    word_f1: float
    guess_wer: float
    guess_word_f1: float
    top1: float
    candidates: int
    examples: list[tuple[str, str]] = Field(repr=False)
    """Each example pairs what was said with what was read, from the best reading to the worst."""

    @property
    def is_read(self) -> bool:
        """Returns whether so much of the text leaks that it is read, and not just recognized."""
        return self.verdict == "leaks" and self.wer <= min(_READABLE, self.guess_wer)

    def figures_of(self, score: Score) -> dict[str, float | None]:
        return score.figures | {"wer": self.wer, "word_f1": self.word_f1}


class RebuiltClip(BaseModel):
    """A clip holds one recording and what was rebuilt of it. This is personal data."""

    name: str = Field(pattern=r"^\d+$")
    """Its files are `sound/NAME-recording.wav` and `sound/NAME-rebuilt.wav`."""
    said: str
    spectrograms: dict[str, str]
    """Both spectrograms are kept as base64 of one byte for each band and frame."""

    @classmethod
    def of(cls, name: str, said: str, **log_mels: np.ndarray) -> "RebuiltClip":
        encoded = {}
        for label, mels in log_mels.items():
            levels = 255 * (mels - mels.min()) / max(np.ptp(mels), 1e-9)
            encoded[label] = base64.b64encode(levels.astype(np.uint8).tobytes()).decode()
        return cls(name=name, said=said, spectrograms=encoded)

    def spectrogram(self, label: str) -> np.ndarray:
        levels = np.frombuffer(base64.b64decode(self.spectrograms[label]), np.uint8)
        return levels.reshape(_BANDS, -1)


class AudioResult(Findings[PickResult]):
    """An audio result says how much of the sound a server rebuilt from the updates."""

    kind: Literal["audio"] = "audio"
    correlation: float
    correlation_other: float
    stoi: float
    """This is the median intelligibility, from 0 to 1."""
    wer: float | None
    """This is the unaltered model's word error rate on the rebuilt sound, if it can decode."""
    wer_recording: float | None
    speaker_top1: float | None
    """This is how often a rebuilt sound is nearest to its speaker's other recording, if any."""
    speaker_top1_recording: float | None
    examples: list[RebuiltClip] = Field(repr=False)
    """The examples run from the best clip to the worst."""

    @property
    def is_audible(self) -> bool:
        """Returns whether the sound leaks, and is clear enough to understand a good part of it."""
        return self.verdict == "leaks" and self.stoi >= _INTELLIGIBLE

    def figures_of(self, score: Score) -> dict[str, float | None]:
        own = self.model_dump(include={"correlation", "stoi", "wer", "wer_recording"})
        return score.figures | own
