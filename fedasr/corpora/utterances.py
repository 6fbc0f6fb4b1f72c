"""What every corpus is read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fedasr.digests import digest
from fedasr.errors import Skipped

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")


@dataclass(frozen=True)
class Utterance:
    path: Path
    text: str
    speaker: str
    attributes: Mapping[str, str] = field(default_factory=dict, hash=False)
    start: float = 0.0
    end: float | None = None
    """Seconds into the file; `None` is its end."""

    @property
    def handle(self) -> str:
        """A name that is fit to send: file names and speaker ids often spell out a label."""
        return digest(self.speaker, str(self.path), self.start, self.end, self.text)[:32]


@dataclass(frozen=True)
class Corpus:
    utterances: list[Utterance]
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    synthetic: bool = False

    @property
    def attributes(self) -> list[str]:
        return sorted({name for utterance in self.utterances for name in utterance.attributes})


def audio_files(root: Path) -> list[Path]:
    """Every recording below a folder, without the `._` companions that macOS adds to archives."""
    found = (path for path in root.rglob("*") if path.suffix.lower() in AUDIO_SUFFIXES)
    return sorted(path for path in found if not path.name.startswith("."))
