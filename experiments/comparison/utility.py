"""Federated training under a defense, and the word errors of the model that comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from clients.client import SimulatedClient
from experiments.study_options import CompareConfig
from fedasr.channel import Channel
from fedasr.corpora.reading import read_corpus
from fedasr.corpora.utterances import Utterance
from fedasr.errors import InputError, UnusableUtterance, counted
from fedasr.models.families import open_model
from fedasr.models.global_model import GlobalModel
from fedasr.models.provenance import read_provenance
from fedasr.models.weights import RunningMean, Weights
from fedasr.planning.plan import Sample, Selector, in_turns
from fedasr.progress import Progress
from fedasr.statistics.wer import WordErrors, speech_digest, word_errors, words_of
from fedasr.store import Store
from fedasr.training.hardware import detect_hardware
from fedasr.training.task import Task
from server.schedule import Conditions

_TEST_SHARE, _VALIDATION_SHARE = 0.3, 0.15
_LEAST_SPEAKERS = 4


@dataclass(frozen=True)
class UtilitySplit:
    """No speaker is in two of its parts."""

    rounds: list[list[Sample]]
    """For each round, what each of its clients trains on."""
    validation: Sequence[Utterance]
    test: Sequence[Utterance]
    warnings: list[str]

    @property
    def updates(self) -> int:
        """The most that one speaker sends."""
        speakers = [sample.speaker for samples in self.rounds for sample in samples]
        return max(map(speakers.count, set(speakers)))


@dataclass(frozen=True)
class TrainingOutcome:
    server_rate: float
    validation: dict[float, float]
    """The WER at each rate that was tried."""
    test: WordErrors
    failed_updates: int
    values_sent: int


def split_for_utility(config: CompareConfig, models: Sequence[str]) -> UtilitySplit:
    corpus = read_corpus(config.utility_corpus or config.corpus, config.columns)
    selector = Selector(open_model(config.model, config.language), config.seed)
    for provenance in filter(None, map(read_provenance, models)):
        selector.bar(provenance)
    speakers = selector.by_speaker(corpus.utterances)
    if len(speakers) < _LEAST_SPEAKERS:
        raise InputError(f"Measuring WER takes {_LEAST_SPEAKERS} speakers, not {len(speakers)}.")
    tested = max(round(_TEST_SHARE * len(speakers)), 2)
    held_out = tested + max(round(_VALIDATION_SHARE * len(speakers)), 1)
    if config.clients_per_round > len(speakers) - held_out:
        raise InputError(f"clients-per-round can be {len(speakers) - held_out} at most here.")

    turns = cycle([cycle(utterances) for utterances in speakers[held_out:]])
    rounds = [
        [
            Sample(tuple(islice(next(turns), config.utterances)))
            for _ in range(config.clients_per_round)
        ]
        for _ in range(config.training_rounds)
    ]
    heard = {words_of(u.text) for samples in rounds for s in samples for u in s.utterances}
    sides = [in_turns(speakers[tested:held_out]), in_turns(speakers[:tested])]
    unheard = [[u for u in side if words_of(u.text) not in heard] for side in sides]
    skipped = len(selector.skipped) + len(corpus.skipped)
    warnings = [f"{counted(skipped, 'utterance')} left out of the WER."] if skipped else []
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
        self, config: CompareConfig, model: str, channel: Channel, split: UtilitySplit
    ) -> None:
        self._config, self._channel, self._split = config, channel, split
        self._model = open_model(model, config.language)
        self._hardware = detect_hardware(config.precision, config.device)
        self._start = GlobalModel.build(self._model, channel, config.seed)
        settings = self._model.settings_digest
        self._conditions = Conditions(
            self._start.hash, settings, config.recipe, self._hardware, config.seed, 0, channel
        )
        spoken = [u for samples in split.rounds for sample in samples for u in sample.utterances]
        self._client = SimulatedClient(config.audit(model=model), spoken)
        self._kept: dict[float, tuple[Weights, int]] = {}

    def untrained(self) -> WordErrors:
        return self._remembered(self._split.test, None)[0]

    def tuned(self, progress: Progress) -> TrainingOutcome:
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
        return TrainingOutcome(best, scores, test, failed, values)

    def _remembered(self, heard: Sequence[Utterance], rate: float | None) -> tuple[WordErrors, int]:
        def measure() -> tuple[WordErrors, int]:
            if rate is not None and rate not in self._kept:
                self._kept[rate] = self._train(rate)
            weights, failed = (self._start.weights, 0) if rate is None else self._kept[rate]
            network = self._client.network(self._channel, weights)
            return word_errors(network, self._model, heard, self._hardware), failed

        schedule = rate and [[s.content for s in samples] for samples in self._split.rounds]
        key = self._conditions.key([rate, schedule, speech_digest(heard)])
        return Store().remembered(key, tuple[WordErrors, int], measure)

    def _train(self, rate: float) -> tuple[Weights, int]:
        weights, failed, guarantee = self._start.weights, 0, self._channel.guarantee
        for number, clients in enumerate(self._split.rounds, start=1):
            mean, replies = RunningMean(weights), 0
            for sample in clients:
                handles = tuple(utterance.handle for utterance in sample.utterances)
                task = Task(handles, self._config.recipe, number, {"": self._channel.spec})
                try:
                    (reply,) = self._client.run(task, weights)
                    mean.add(reply.weights, reply.examples)
                    replies += 1
                except UnusableUtterance:
                    failed += 1
            # A sum that lacks a share of the noise is never opened.
            if replies >= (guarantee.cohort if guarantee else 1):
                weights = {**weights, **mean.finish(rate)}
        return weights, failed
