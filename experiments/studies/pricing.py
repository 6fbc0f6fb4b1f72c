"""What a defense costs: a small federation with a deployment's noise, and its word errors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedasr.defenses.specs import Defenses
from fedasr.models.families import open_model
from fedasr.options.base import Options
from fedasr.planning.plan import CheckedUtterance
from fedasr.progress import Progress
from fedasr.statistics.wer import WordErrors
from fedasr.storage.digests import store_key
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from server.federation.runtime import Runtime
from server.federation.uploads import Conditions
from server.training.federated import Diverged, Scorer, Training, TrainingPlan


@dataclass(frozen=True)
class Price:
    errors: WordErrors
    failed_updates: int
    diverged: bool
    """If true, there is no model: every word counts as wrong, or more if more were untrained."""


class Pricing:
    """A pricing trains one model in many ways. It stores each measurement, so a study resumes."""

    def __init__(self, config: Options, runtime: Runtime) -> None:
        self._config, self.runtime = config, runtime
        self.model = open_model(config.model, config.language)
        self._start: tuple[Defenses, GlobalModel] | None = None
        self._trained: dict[str, Training] = {}

    def conditions(self, defenses: Defenses, local_training: LocalTraining) -> Conditions:
        """Returns the conditions of a device in the first round."""
        config = self._config
        if self._start is None or self._start[0] != defenses.on("model"):
            self._start = defenses.on("model"), GlobalModel.build(self.model, defenses, config.seed)
        sent, hardware = self._start[1], self.runtime.engine.hardware()
        return Conditions.of(config, self.model, sent, local_training, defenses, hardware)

    def values_sent(self, defenses: Defenses) -> int:
        start = self.conditions(defenses, LocalTraining()).sent
        return sum(start.weights[name].numel() for name in start.trained)

    def untrained(self, tested: Sequence[CheckedUtterance]) -> WordErrors:
        start = self.conditions(Defenses(), LocalTraining())
        scorer, key = Scorer(self.model, start), store_key("wer", start.key(), _spoken(tested))
        return self.runtime.store.computed_once(
            key, WordErrors, lambda: scorer.word_errors(start.sent, tested)
        )

    def trained(self, plan: TrainingPlan, progress: Progress) -> Training:
        """Raises `Diverged`. The last few models are kept, so the best is not trained again."""
        if (key := self._key(plan)) not in self._trained:
            self._trained = dict(list(self._trained.items())[-2:])
            scorer = Scorer(self.model, self.conditions(plan.defenses, plan.local_training))
            training = Training(plan, scorer)
            training.run(self.runtime.engine, progress)
            self._trained[key] = training
        return self._trained[key]

    def measure(
        self, plan: TrainingPlan, tested: Sequence[CheckedUtterance], progress: Progress
    ) -> Price:
        def measure() -> Price:
            try:
                trained = self.trained(plan, progress)
            except Diverged:
                untrained = self.untrained(tested)
                worst = list(map(max, untrained.errors, untrained.words))
                return Price(replace(untrained, errors=worst), failed_updates=0, diverged=True)
            errors = trained.scorer.word_errors(trained.final, tested)
            return Price(errors, trained.notes.failures.total(), diverged=False)

        return self.runtime.store.computed_once(self._key(plan, _spoken(tested)), Price, measure)

    def _key(self, plan: TrainingPlan, *more: object) -> str:
        start, rule = self.conditions(plan.defenses, plan.local_training), plan.server.model_dump()
        facts = plan.turns.identity, plan.rounds, rule, plan.noise, plan.repeat
        return store_key("price", start.key(), facts, more)


def _spoken(utterances: Sequence[CheckedUtterance]) -> object:
    return [(u.recording.digest, u.text, u.speaker) for u in utterances]
