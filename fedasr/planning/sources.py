"""Where a plan learns about the speech: from files here, or from the nodes that hold it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from fedasr.corpora.audio import Recording, encoded_audio, read_audio
from fedasr.corpora.reading import read_corpus
from fedasr.corpora.utterances import Corpus, Utterance, decoding
from fedasr.errors import UnusableUtterance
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

        return self._store.remembered(self._key(utterance), AudioSummary, summarize)

    def confirms_copy(self, one: Utterance, other: Utterance) -> bool:
        """Whether two recordings with like fingerprints are one."""
        return read_audio(one).sounds_like(read_audio(other))

    def _key(self, utterance: Utterance) -> str:
        """Hashing the bytes takes a hundredth of the time that measuring them does."""
        encoded = encoded_audio(utterance)
        if isinstance(encoded, bytes):
            content = hashlib.sha256(encoded).hexdigest()
        else:
            with decoding(OSError):
                content = self._file_digest(encoded)
        part = utterance.start, utterance.end, utterance.channel, utterance.may_be_whole
        return store_key("audio", content, utterance.path.suffix, part)


@dataclass(frozen=True)
class Inventory:
    """An inventory is what a node tells the auditor about its corpus.

    The audio stays on the node.
    """

    corpus: Corpus
    measured: dict[str, AudioSummary | str]
    """By handle. A string says why the recording cannot be used."""

    @classmethod
    def of(cls, corpus: Corpus) -> "Inventory":
        check_ids(corpus)
        measured: dict[str, AudioSummary | str] = {}
        corpus, files = replace(corpus, utterances=list(corpus.utterances)), Source()
        for utterance in corpus.utterances:
            try:
                measured[utterance.handle] = files.measure(utterance)
            except UnusableUtterance as error:
                measured[utterance.handle] = str(error)
        return cls(corpus, measured)


class Inventories(Source):
    """The corpora of all nodes, as one. Their audio is not on this machine."""

    def __init__(self, inventories: Sequence[Inventory]) -> None:
        self._parts = [inventory.corpus for inventory in inventories]
        self._measured = {h: m for inventory in inventories for h, m in inventory.measured.items()}

    def corpus(self, spec: str, columns: Sequence[str]) -> Corpus:
        return Corpus(
            [utterance for corpus in self._parts for utterance in corpus.utterances],
            [skip for corpus in self._parts for skip in corpus.skipped],
            synthetic=all(corpus.synthetic for corpus in self._parts),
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
