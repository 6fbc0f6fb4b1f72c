"""The result of an audit of the sound, and its part of the page."""

import base64
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from fedasr.report import figures
from fedasr.report.page import Player, Section
from fedasr.report.tables import Cell, Table
from fedasr.report.wording import rate, with_interval
from fedasr.results.findings import Findings
from fedasr.statistics.scores import PickResult, Score

_INTELLIGIBLE = 0.6
"""The STOI from which listeners commonly understand a good part of the words."""
_BANDS = 80


class Clip(BaseModel):
    """A clip holds one recording and what was rebuilt of it. This is personal data."""

    name: str = Field(pattern=r"^\d+$")
    """Its files are `sound/NAME-recording.wav` and `sound/NAME-rebuilt.wav`."""
    said: str
    spectrograms: dict[str, str]
    """Both spectrograms are kept as base64 of one byte for each band and frame."""

    @classmethod
    def of(cls, name: str, said: str, **log_mels: np.ndarray) -> "Clip":
        scaled = {k: 255 * (v - v.min()) / max(np.ptp(v), 1e-9) for k, v in log_mels.items()}
        encoded = {
            k: base64.b64encode(v.astype(np.uint8).tobytes()).decode() for k, v in scaled.items()
        }
        return cls(name=name, said=said, spectrograms=encoded)

    def section(self, title: str, folder: str = "") -> Section:
        panels = {
            f"The {label}" if label == "recording" else "Rebuilt from the update": np.frombuffer(
                base64.b64decode(text), np.uint8
            ).reshape(_BANDS, -1)
            for label, text in self.spectrograms.items()
        }
        players = [
            Player(heading, f"{folder}sound/{self.name}-{label}.wav")
            for heading, label in zip(panels, self.spectrograms, strict=True)
        ]
        picture = figures.spectrograms(f"spectrograms-{self.name}", panels)
        return Section(title, f'Said: "{self.said}"', [picture], players=players)


class AudioResult(Findings[PickResult]):
    """An audio result says how much of the sound a server rebuilt from the updates."""

    kind: Literal["audio"] = "audio"
    correlation: float
    """This is the median correlation of the rebuilt and the true log-mel spectrogram."""
    correlation_other: float
    """This is the same with another speaker's clip of that length in place of the true one."""
    stoi: float
    """This is the median intelligibility, from 0 to 1."""
    wer: float | None
    """This is the unaltered model's word error rate on the rebuilt sound, if it can decode."""
    wer_recording: float | None
    """This is the same on the original recordings."""
    speaker_top1: float | None
    """This is how often the rebuilt sound is nearest to its own speaker's other recording.

    It counts only the speakers who have two.
    """
    speaker_top1_recording: float | None
    """This is the same for the original recordings."""
    examples: list[Clip] = Field(repr=False)
    """The examples run from the best clip to the worst."""

    @property
    def is_audible(self) -> bool:
        """Returns whether the sound leaks, and is clear enough to understand a good part of it."""
        return self.verdict == "leaks" and self.stoi >= _INTELLIGIBLE

    @property
    def leak(self) -> str:
        if self.is_audible:
            return "hear the voice, rebuilt from one update"
        return "rebuild enough of the sound to tell which recording it was"

    @property
    def figure(self) -> str:
        return f"correlation {self.correlation:.2f} (another clip: {self.correlation_other:.2f})"

    def figures_of(self, score: Score) -> dict[str, float | None]:
        return score.figures | self.model_dump(
            include={"correlation", "stoi", "wer", "wer_recording"}
        )

    def evidence(self) -> str:
        sentence = (
            f"For {self.n_speakers} speakers, the rebuilt spectrogram has a correlation of "
            f"{self.correlation:.2f} with the true one, and of {self.correlation_other:.2f} with "
            "another clip's."
        )
        if self.wer is None or self.wer_recording is None:
            return sentence
        return (
            f"{sentence} The unaltered model has a word error rate of {self.wer:.0%} on the "
            f"rebuilt sound, and of {self.wer_recording:.0%} on the recordings."
        )

    def sections(self) -> list[Section]:
        pairs = {
            "Correlation with the true log-mel spectrogram": (self.correlation, 1.0),
            "Intelligibility (STOI)": (self.stoi, 1.0),
            "Word error rate of the unaltered model": (self.wer, self.wer_recording),
            "Speaker picked out by another recording": (
                self.speaker_top1,
                self.speaker_top1_recording,
            ),
        }
        rows: list[list[Cell]] = [
            [n, a, b] for n, (a, b) in pairs.items() if a is not None and b is not None
        ]
        best = self.best
        picked: list[Cell] = [
            with_interval(best),
            rate(best.top1, best.top1_ci95),
            f"{best.p_value:.3f}",
            best.verdict,
        ]
        text = (
            "The verdict asks whether each rebuilt sound matches its own recording better than the "
            "others, over a length that all share and without each clip's average spectrum. "
            "Guessing gives 0.50 between two. The sounds are in the folder sound/."
        )
        tables = {
            "sound": Table(["Measure", "Rebuilt", "Recording"], rows),
            "attacks": Table(
                ["Between two", f"Top-1 of {self.n_targets}", "p", "Verdict"],
                [picked],
                "Matching each rebuilt sound to its recording",
            ),
        }
        if not self.shows_speech:
            text += " With --show-speech, this page shows and plays some of them."
        titles = ("The best clip", "A typical clip", "The worst clip")
        clips = zip(self.examples if self.shows_speech else (), titles, strict=False)
        return [
            Section(
                "What the server hears", text, tables=tables, points=self.causes(), in_terminal=True
            ),
            *(clip.section(title) for clip, title in clips),
        ]
