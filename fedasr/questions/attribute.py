"""The question of an attribute: can the server tell which class a speaker is in?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pydantic import BaseModel
from sklearn.feature_extraction.text import HashingVectorizer

from fedasr.errors import AuditError, counted
from fedasr.planning.plan import Sample
from fedasr.questions.labels import Labeling
from fedasr.report.tables import Cell, Table, inference_table
from fedasr.results.findings import AttackResult, ClassCount
from fedasr.statistics.permutations import Attacker, PermutationTest, Tally
from fedasr.statistics.splits import Fold, Split
from fedasr.storage.digests import digest, speaker_order

Attackers = Mapping[str, Mapping[str, Attacker]]
"""By the kind of their shadows, then by attack."""

_SHADOW_COUNTS = (2, 4, 8, 16, 32)
# A fit takes the cube of its shadows, and the study of layers takes a fit for each.
MOST_STUDIED = 1000


class Answer(BaseModel):
    """How each attacker did, in the shape of `Attackers`."""

    results: dict[str, dict[str, AttackResult]]
    scores: dict[str, dict[str, list[list[float]]]]
    """A row for each of `Split.targets`."""


@dataclass(frozen=True)
class AttributeQuestion:
    """It alone holds the targets' labels. An attack is told those of its shadows, fold by fold."""

    labeling: Labeling
    labels: np.ndarray
    """An index into the classes, for each sample."""
    split: Split
    permutations: int
    seed: int

    @property
    def classes(self) -> tuple[str, ...]:
        return self.labeling.classes

    @property
    def chance(self) -> float:
        return 1 / len(set(self.labels[self.split.targets]))

    @property
    def identity(self) -> str:
        """A digest of all that an answer depends on, apart from the attackers."""
        arrays = [self.labels, self.split.speakers, self.split.blocks]
        arrays += [side for fold in self.split.folds for side in (fold.shadows, fold.targets)]
        return digest([a.tolist() for a in arrays], self.classes, self.permutations, self.seed)

    def group_of(self, sample: int) -> str:
        """What a sample is counted under, where it is skipped or cut."""
        return self.classes[self.labels[sample]]

    def flaw(self) -> str | None:
        """Why no attack could be scored, if that is so."""
        if not self.split.folds or len(set(self.labels[self.split.targets])) < 2:
            return "the targets are of fewer than two classes"
        if any(len(set(self.labels[f.shadows])) < len(self.classes) for f in self.split.folds):
            return "a fold lacks shadows of some class"
        return None

    def without(self, failures: Mapping[int, str]) -> "AttributeQuestion":
        """Asked of the samples whose clients did not fail."""
        left = replace(self, split=self.split.without(list(failures)))
        if flaw := left.flaw():
            cause = f"The first: {next(iter(failures.values()))}."
            if len(failures) == len(self.labels):
                raise AuditError(f"Every client failed. {cause}")
            raise AuditError(f"{counted(len(failures), 'client')} failed, and now {flaw}. {cause}")
        return left

    def answer(self, attackers: Attackers, bound: float | None = None) -> Answer:
        """Each p-value is against the best of all these attackers."""
        flat = {(kind, name): a for kind in attackers for name, a in attackers[kind].items()}
        results, scores = self._test.run(flat, bound)
        return Answer(
            results={k: {name: results[k, name] for name in attackers[k]} for k in attackers},
            scores={k: {n: scores[k, n].tolist() for n in attackers[k]} for k in attackers},
        )

    def score_alone(self, attacker: Attacker) -> AttackResult:
        """With a p-value that is not corrected for other attackers."""
        return self._test.run({"": attacker})[0][""]

    def tally(self, study: Split | None = None) -> Tally:
        """Under all permutations, or for a study under the true labels alone."""
        return Tally(study, self.labels[None]) if study else self._test.tally()

    def with_fewer_shadows(self) -> dict[int, Split]:
        """The same folds with so many shadow speakers a class, as far as there are that many."""
        turns, folds = self._turns, self.split.folds
        queues = [[np.unique(turns[some]) for some in self._by_class(fold)] for fold in folds]
        smaller = {}
        for count in _SHADOW_COUNTS:
            if count < min(len(queue) for by_class in queues for queue in by_class):
                kept = [[queue[:count] for queue in by_class] for by_class in queues]
                thinned = tuple(
                    Fold(fold.shadows[np.isin(turns[fold.shadows], some)], fold.targets)
                    for fold, some in zip(folds, kept, strict=True)
                )
                smaller[count] = replace(self.split, folds=thinned)
        return smaller

    def for_layers(self) -> Split:
        """The same folds, with at most `MOST_STUDIED` shadows each."""

        def thinned(fold: Fold) -> Fold:
            if len(fold.shadows) <= MOST_STUDIED:
                return fold
            count = max(MOST_STUDIED // len(self.classes), 1)
            # Evenly spaced, so that as many speakers as possible are among them.
            queues = (some[self._turns[some].argsort()] for some in self._by_class(fold))
            kept = [queue[:: -(-len(queue) // count)] for queue in queues]
            return Fold(np.sort(np.concatenate(kept)), fold.targets)

        return replace(self.split, folds=tuple(map(thinned, self.split.folds)))

    def class_counts(self) -> dict[str, ClassCount]:
        split, counts = self.split, {}
        for label, name in enumerate(self.classes):
            targets, shadows = (s[self.labels[s] == label] for s in (split.targets, split.shadows))
            counts[name] = ClassCount(
                target_speakers=len(set(split.speakers[targets])),
                shadow_speakers=len(set(split.speakers[shadows])),
                targets=len(targets),
            )
        return counts

    def predictions(self, sources: Sequence[str], scores: Mapping[str, np.ndarray]) -> Table:
        """What each attack said of each target. `sources` says where each sample's data lies."""
        targets: list[list[Cell]] = [
            [sources[i], str(self.split.speakers[i]), number, self.group_of(i)]
            for number, fold in enumerate(self.split.folds, start=1)
            for i in fold.targets
        ]
        return inference_table(["path", "speaker", "fold", "label"], targets, self.classes, scores)

    def makeup_correlation(self, cohorts: Sequence[str], scores: np.ndarray) -> float | None:
        """Across cohorts and classes: does a higher score go with a larger share?"""
        one_hot = np.eye(len(self.classes))[self.labels[self.split.targets]]
        members = [np.equal(cohorts, cohort) for cohort in dict.fromkeys(cohorts)]
        shares, guesses = (np.stack([v[m].mean(0) for m in members]) for v in (one_hot, scores))
        shares, guesses = shares - shares.mean(0), guesses - guesses.mean(0)
        scale = np.linalg.norm(shares) * np.linalg.norm(guesses)
        return float(np.sum(shares * guesses) / scale) if scale else None

    def _by_class(self, fold: Fold) -> list[np.ndarray]:
        return [fold.shadows[self.labels[fold.shadows] == c] for c in range(len(self.classes))]

    @cached_property
    def _turns(self) -> np.ndarray:
        """For each sample, its speaker's place in a shuffled queue."""
        places = {s: place for place, s in enumerate(speaker_order(self.split.speakers, self.seed))}
        return np.array([places[speaker] for speaker in self.split.speakers])

    @cached_property
    def _test(self) -> PermutationTest:
        return PermutationTest(self.split, self.labels, self.classes, self.permutations, self.seed)


def baseline_features(samples: Sequence[Sample], losses: Sequence[float]) -> dict[str, np.ndarray]:
    """What could explain a leak without the voice, and the audio itself as a reference."""
    seconds = [sum(u.recording.seconds for u in sample.utterances) for sample in samples]
    texts = [" ".join(u.text for u in sample.utterances) for sample in samples]
    letters = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), n_features=2**12)
    return {
        "duration": np.log(seconds)[:, None],
        "transcript": letters.transform(texts).astype(np.float32).toarray(),
        "loss": np.log(np.maximum(losses, 1e-6))[:, None],
        "audio": np.stack([np.mean([u.spectrum for u in s.utterances], axis=0) for s in samples]),
    }
