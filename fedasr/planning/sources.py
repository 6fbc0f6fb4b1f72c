"""Where a plan learns about the speech: from files here, or from the nodes that hold it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from fedasr.audio import Recording, read_audio
from fedasr.corpora.reading import read_corpus
from fedasr.corpora.utterances import Corpus, Utterance
from fedasr.errors import UnusableUtterance
from fedasr.training.hardware import Hardware


@dataclass(frozen=True)
class AudioSummary:
    recording: Recording
    spectrum: list[float]
    fingerprint: int


class Source(Protocol):
    def corpus(self, spec: str, columns: Sequence[str]) -> Corpus: ...

    def measure(self, utterance: Utterance) -> AudioSummary:
        """Raises `UnusableUtterance`."""

    def confirms_copy(self, one: Utterance, other: Utterance) -> bool:
        """Of two whose fingerprints agree."""


class Files:
    def corpus(self, spec: str, columns: Sequence[str]) -> Corpus:
        return read_corpus(spec, columns)

    def measure(self, utterance: Utterance) -> AudioSummary:
        audio = read_audio(utterance)
        return AudioSummary(audio.recording, audio.spectrum().tolist(), audio.fingerprint())

    def confirms_copy(self, one: Utterance, other: Utterance) -> bool:
        return read_audio(one).sounds_like(read_audio(other))


@dataclass(frozen=True)
class Inventory:
    """What a node tells the auditor about its corpus. The audio stays on the node."""

    corpus: Corpus
    measured: dict[str, AudioSummary | str]
    """By handle. A string says why the recording cannot be used."""

    @classmethod
    def of(cls, corpus: Corpus) -> "Inventory":
        measured: dict[str, AudioSummary | str] = {}
        for utterance in corpus.utterances:
            try:
                measured[utterance.handle] = Files().measure(utterance)
            except UnusableUtterance as error:
                measured[utterance.handle] = str(error)
        return cls(corpus, measured)


class Inventories:
    """The corpora of all nodes as one."""

    def __init__(self, inventories: Sequence[Inventory]) -> None:
        self._corpora = [inventory.corpus for inventory in inventories]
        self._measured = {h: m for inventory in inventories for h, m in inventory.measured.items()}

    def corpus(self, spec: str, columns: Sequence[str]) -> Corpus:
        return Corpus(
            [utterance for corpus in self._corpora for utterance in corpus.utterances],
            [skip for corpus in self._corpora for skip in corpus.skipped],
            synthetic=any(corpus.synthetic for corpus in self._corpora),
        )

    def measure(self, utterance: Utterance) -> AudioSummary:
        measured = self._measured[utterance.handle]
        if isinstance(measured, str):
            raise UnusableUtterance(measured)
        return measured

    def confirms_copy(self, one: Utterance, other: Utterance) -> bool:
        """The audio stays on the nodes, so the fingerprints have to do."""
        return True


@dataclass(frozen=True)
class NodeReport:
    hardware: Hardware
    inventory: Inventory | None
    """From a node that holds a corpus of its own."""
