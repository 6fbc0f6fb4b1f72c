"""Federated training under a defense, and the word errors of the model that comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from clients.host import Host
from experiments.comparison.config import CompareConfig
from fedasr.corpora.catalog import read_corpus
from fedasr.corpora.records import Utterance
from fedasr.defenses.stack import Stack
from fedasr.digests import digest
from fedasr.errors import InputError, UnusableUtterance, counted
from fedasr.evaluation.wer import WordErrors, speech_digest, word_errors, words_of
from fedasr.models.checkpoint import Checkpoint
from fedasr.models.provenance import read_provenance
from fedasr.models.weights import RunningMean, Weights
from fedasr.planning.selection import Clip, Selector, in_turns
from fedasr.store import Store
from fedasr.training.hardware import detect_hardware
from fedasr.training.task import Task
from server.preparation import global_model
from server.schedule import Setting
from server.status import Progress

_TEST_SHARE, _VALIDATION_SHARE = 0.3, 0.15
_LEAST_SPEAKERS = 4


@dataclass(frozen=True)
class UtilitySplit:
    """No speaker is in two of its parts."""

    rounds: list[list[tuple[Clip, ...]]]
    """For each round, what each of its clients trains on."""
    validation: list[Utterance]
    test: list[Utterance]
    warnings: list[str]

    @property
    def updates(self) -> int:
        """The most that one speaker sends."""
        speakers = [clips[0].utterance.speaker for clients in self.rounds for clips in clients]
        return max(map(speakers.count, set(speakers)))


@dataclass(frozen=True)
class Trained:
    server_rate: float
    validation: dict[float, float]
    """The WER at each rate that was tried."""
    test: WordErrors
    failed_updates: int
    values_sent: int


def split_for_utility(config: CompareConfig, models: Sequence[str]) -> UtilitySplit:
    corpus = read_corpus(config.utility_corpus or config.corpus, config.columns)
    selector = Selector(Checkpoint(config.model, config.language).family, config.seed)
    for provenance in filter(None, map(read_provenance, models)):
        selector.bar(provenance)
    speakers = selector.by_speaker(corpus.utterances)
    if len(speakers) < _LEAST_SPEAKERS:
        raise InputError(f"Measuring WER takes {_LEAST_SPEAKERS} speakers, not {len(speakers)}.")
    tested = max(round(_TEST_SHARE * len(speakers)), 2)
    held_out = tested + max(round(_VALIDATION_SHARE * len(speakers)), 1)
    if config.clients_per_round > len(speakers) - held_out:
        raise InputError(f"clients-per-round can be {len(speakers) - held_out} at most here.")

    turns = cycle([cycle(clips) for clips in speakers[held_out:]])
    rounds = [
        [tuple(islice(next(turns), config.utterances)) for _ in range(config.clients_per_round)]
        for _ in range(config.training_rounds)
    ]
    heard = {words_of(c.utterance.text) for clients in rounds for clips in clients for c in clips}
    sides = [in_turns(speakers[tested:held_out]), in_turns(speakers[:tested])]
    unheard = [[u for u in side if words_of(u.text) not in heard] for side in sides]
    skipped = len(selector.skipped) + len(corpus.skipped)
    warnings = [f"{counted(skipped, 'utterance')} could not be used for the WER."] * bool(skipped)
    if not all(unheard):
        warnings.append(
            "The WER is measured on text that training has seen, so it partly shows learning by "
            "heart. Give a --utility-corpus with varied text."
        )
    validation, test = unheard if all(unheard) else sides
    most = config.test_utterances
    return UtilitySplit(rounds, validation[: max(most // 3, 1)], test[:most], warnings)


class Trainer:
    """Trains one model under one defense. Each measurement is stored, so a comparison resumes."""

    def __init__(
        self, config: CompareConfig, model: str, defenses: Stack, split: UtilitySplit
    ) -> None:
        self._config, self._defenses, self._split = config, defenses, split
        self._checkpoint = Checkpoint(model, config.language)
        self._hardware = detect_hardware(config.precision, config.device)
        self._start = global_model(self._checkpoint, defenses, config.seed)
        settings = self._checkpoint.settings_digest
        self._setting = Setting(
            self._start.hash, settings, config.recipe, self._hardware, config.seed, 0, defenses
        )
        clips = [clip for clients in split.rounds for clips in clients for clip in clips]
        self._host = Host(config.audit(model=model), [clip.utterance for clip in clips])
        self._kept: dict[float, tuple[Weights, int]] = {}

    def untrained(self) -> WordErrors:
        return self._remembered(self._split.test, None)[0]

    def tuned(self, progress: Progress) -> Trained:
        """The rate scales the mean update on the server, so it does not alter what leaks."""
        rates, scores = self._config.server_rates, {}
        progress(0, len(rates) + 1)
        for rate in rates:
            scores[rate] = self._remembered(self._split.validation, rate)[0].rate
            best = min(scores, key=scores.__getitem__)
            self._kept = {rate: kept for rate, kept in self._kept.items() if rate == best}
            progress(len(scores), len(rates) + 1)
        test, failed = self._remembered(self._split.test, best)
        progress(len(rates) + 1, len(rates) + 1)
        values = sum(self._start.weights[name].numel() for name in self._start.trained)
        return Trained(best, scores, test, failed, values)

    def _remembered(self, heard: list[Utterance], rate: float | None) -> tuple[WordErrors, int]:
        def measure() -> tuple[WordErrors, int]:
            if rate is not None and rate not in self._kept:
                self._kept[rate] = self._train(rate)
            weights, failed = (self._start.weights, 0) if rate is None else self._kept[rate]
            network = self._host.network(self._defenses, weights)
            return word_errors(network, self._checkpoint.family, heard, self._hardware), failed

        schedule = rate and [list(map(_content, clients)) for clients in self._split.rounds]
        key = self._setting.key([rate, schedule, speech_digest(heard)])
        return Store().remembered(key, tuple[WordErrors, int], measure)

    def _train(self, rate: float) -> tuple[Weights, int]:
        weights, failed = self._start.weights, 0
        for number, clients in enumerate(self._split.rounds, start=1):
            mean = RunningMean(weights)
            for clips in clients:
                handles = tuple(clip.utterance.handle for clip in clips)
                id_, spec = digest(rate, number, handles), self._defenses.spec
                try:
                    task = Task(id_, (handles,), self._config.recipe, number, spec)
                    reply = self._host.run(task, weights)
                    mean.add(reply.weights, reply.examples)
                except UnusableUtterance:
                    failed += 1
            weights = {**weights, **mean.finish(rate)}
        return weights, failed


def _content(clips: Sequence[Clip]) -> list[tuple[str, str]]:
    return [(clip.recording.digest, clip.utterance.text) for clip in clips]
