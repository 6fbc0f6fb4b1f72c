"""Where a plan learns about the speech: from files here, or from the nodes that hold it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from fedasr.corpora.audio import Recording, encoded_audio, read_audio
from fedasr.corpora.reading import read_corpus
from fedasr.corpora.utterances import Corpus, Utterance, Utterances, decoding
from fedasr.errors import Skipped, UnusableUtterance
from fedasr.hardware.machine import Hardware
from fedasr.planning.speaker_ids import check_ids
from fedasr.storage.digests import file_digest, store_key
from fedasr.storage.store import Store


@dataclass(frozen=True)
class AudioSummary:
    recording: Recording
    spectrum: list[float]
    fingerprint: int


class Source:
    """A source tells a plan what a corpus holds, and what each of its recordings is like.

    It reads a corpus once for all the questions of a request, and a recording once for good.
    """

    def __init__(self, store: Store | None = None) -> None:
        self._store = store or Store()
        self._corpora: dict[tuple[str, ...], Corpus] = {}
        self._file_digest = cache(file_digest)

    def corpus(self, spec: str, columns: Sequence[str]) -> Corpus:
        if (key := (spec, *columns)) not in self._corpora:
            check_ids(corpus := read_corpus(spec, columns))
            self._corpora[key] = corpus
        return self._corpora[key]

    def measure(self, utterance: Utterance) -> AudioSummary:
        def summarize() -> AudioSummary:
            audio = read_audio(utterance)
            return AudioSummary(audio.recording, audio.spectrum().tolist(), audio.fingerprint())

        # Hashing the bytes takes a hundredth of the time that measuring them does.
        if isinstance(encoded := encoded_audio(utterance), bytes):
            content = hashlib.sha256(encoded).hexdigest()
        else:
            with decoding(OSError):
                content = self._file_digest(encoded)
        part = utterance.start, utterance.end, utterance.channel, utterance.may_be_whole
        key = store_key("audio", content, utterance.path.suffix, part)
        return self._store.remembered(key, AudioSummary, summarize)

    def confirms_copy(self, one: Utterance, other: Utterance) -> bool:
        """Whether two recordings with like fingerprints are one."""
        return read_audio(one).sounds_like(read_audio(other))


@dataclass(frozen=True)
class Inventory:
    """An inventory is what a node tells the auditor about its corpus, which is never audio."""

    measured: list[tuple[Utterance, AudioSummary | str]]
    """A string says why the recording cannot be used."""
    skipped: list[Skipped]
    synthetic: bool

    @classmethod
    def of(cls, corpus: Corpus) -> "Inventory":
        check_ids(corpus)
        inventory, files = cls([], corpus.skipped, corpus.synthetic), Source()
        for utterance in corpus.utterances:
            try:
                inventory.measured.append((utterance, files.measure(utterance)))
            except UnusableUtterance as error:
                inventory.measured.append((utterance, str(error)))
        return inventory


class Inventories(Source):
    """The corpora of all nodes, as one. Their audio is not on this machine."""

    def __init__(self, inventories: Sequence[Inventory]) -> None:
        self._measured = {u.handle: m for inventory in inventories for u, m in inventory.measured}
        self._corpus = Corpus(
            Utterances.of(u for inventory in inventories for u, _ in inventory.measured),
            [skip for inventory in inventories for skip in inventory.skipped],
            synthetic=all(inventory.synthetic for inventory in inventories),
        )

    def corpus(self, spec: str, columns: Sequence[str]) -> Corpus:
        return self._corpus

    def measure(self, utterance: Utterance) -> AudioSummary:
        if isinstance(measured := self._measured[utterance.handle], str):
            raise UnusableUtterance(measured)
        return measured

    def confirms_copy(self, one: Utterance, other: Utterance) -> bool:
        """The audio stays on the nodes, so the fingerprints have to do."""
        return True


@dataclass(frozen=True)
class NodeReport:
    hardware: Hardware
    inventory: Inventory | None
