"""The question of an attribute: how it is put, and how the attacks' guesses are scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedasr.errors import AuditError, InputError, counted
from fedasr.options.audit import AuditConfig
from fedasr.planning.attribute import open_corpora, plan_attribute
from fedasr.planning.labels import Labeling, read_labels
from fedasr.planning.plan import Plan, Selector
from fedasr.planning.sources import Source
from fedasr.report.tables import Cell, Table, inference_table
from fedasr.results.attribute import ClassCount, Result
from fedasr.results.scored import NOT_THE_VOICE
from fedasr.statistics.matched import Matched, on_matched
from fedasr.statistics.permutations import Attacker, PermutationTest, Tally
from fedasr.statistics.scores import ADAPTIVE, STALE, AttackResult
from fedasr.statistics.splits import Fold, Observations, Split, k_fold
from fedasr.statistics.verdict import SIGNIFICANCE
from fedasr.storage.digests import digest, speaker_order
from server.questions.baselines import baseline_features
from server.questions.confounds import confound_warnings, starts_may_follow_the_class
from server.questions.evidence import Evidence
from server.questions.question import Answer, Planner, Posed, Question, Replies

_SHADOW_COUNTS = (2, 4, 8, 16, 32)
# A fit takes the cube of its shadows, and the study of layers takes a fit for each.
MOST_STUDIED = 1000
_SENT_OTHERWISE = (
    "the weights that were sent may follow the class, so only each speaker's first update was "
    "read, and only those who were sent the same can show a leak"
)

# Bytes for each pair of updates that are compared, while a ridge is fitted and once it is.
_FITTING, _FITTED = 30, 4


class Scored(BaseModel):
    """This holds how each attack did, by the kind of its shadows and then by its name."""

    results: dict[str, dict[str, AttackResult]]
    scores: dict[str, dict[str, list[list[float]]]]
    """A row for each of `Split.targets`."""


@dataclass(frozen=True)
class AttributeQuestion(Question):
    """This question asks which class a speaker is in, such as their gender.

    It alone holds the targets' labels. An attack is told those of its shadows, fold by fold.
    """

    attacks = "attribute"

    labeling: Labeling
    labels: np.ndarray
    """An index into the classes, for each sample."""
    split: Split
    permutations: int
    seed: int

    @classmethod
    def planner(cls, config: AuditConfig, source: Source) -> Planner:
        corpora = open_corpora(config, source)

        def plan(selector: Selector) -> tuple[Plan, Question]:
            planned, labels = plan_attribute(config, corpora, selector)
            labeling = corpora[0].labeling
            question = cls(labeling, labels, planned.split, config.permutations, config.seed)
            if lacking := question.flaw():
                raise InputError(f"Too few speakers for this split: {lacking}.")
            return planned, question

        return plan

    @classmethod
    def of_capture(cls, config: AuditConfig, labels: Path | None, replies: Replies) -> Posed:
        """The captured speakers are each other's shadows, and each is one sample."""
        if labels is None:
            raise InputError("Give --labels. Only --attribute speaker needs none.")
        where = () if config.shadow_corpus else config.where
        labeling, known, left_out = read_labels(
            labels, config.attribute or None, config.classes, config.columns, where
        )
        speakers, needed = replies.choose(known, left_out), 1 if config.shadow_corpus else 2
        for name in labeling.classes:
            if (count := speakers.labels.count(name)) < needed:
                cause = "".join(f" Not used: {s.path}: {s.reason}." for s in speakers.unused[:1])
                raise InputError(
                    f"Too few speakers: {name!r} has {count} with a captured update, and needs "
                    f"{needed}. {labels} must use the ids that identify= gave.{cause}"
                )
        indices = np.array([labeling.classes.index(label) for label in speakers.labels])
        split = k_fold(indices, np.array(speakers.ids), config.folds, config.seed)
        rounds = list(speakers.rounds.values())
        # Round by round where everyone was in each, and otherwise all rounds as one.
        if any(len(dict(rows)) < len(speakers.ids) for rows in rounds):
            rounds = [[row for rows in rounds for row in rows]]
        doubts, alike = [], None
        if starts_may_follow_the_class(speakers):
            # An update gives away the weights that it started from, which is no leak of the voice.
            firsts = dict(row for rows in reversed(rounds) for row in reversed(rows))
            rounds, doubts = [sorted(firsts.items())], [_SENT_OTHERWISE]
            starts = [speakers.starts[key] for _, key in rounds[0]]
            alike = np.unique(starts, return_inverse=True)[1]
            split = split.within(alike)
        question = cls(labeling, indices, split, config.permutations, config.seed)
        seen = [Observations(rows, [rows]) for rows in rounds]
        return Posed(question, seen, speakers.ids, doubts=doubts, sent_alike=alike)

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
        return self.classes[self.labels[sample]]

    def flaw(self) -> str | None:
        """Why no attack could be scored, if that is so."""
        if not self.split.folds or len(set(self.labels[self.split.targets])) < 2:
            return "the targets are of fewer than two classes"
        if any(len(set(self.labels[f.shadows])) < len(self.classes) for f in self.split.folds):
            return "a fold lacks shadows of some class"
        return None

    def without(self, failures: Mapping[int, str]) -> "AttributeQuestion":
        left = replace(self, split=self.split.without(list(failures)))
        if flaw := left.flaw():
            cause = f"The first: {next(iter(failures.values()))}."
            if len(failures) == len(self.labels):
                raise AuditError(f"Every client failed. {cause}")
            raise AuditError(f"{counted(len(failures), 'client')} failed, and now {flaw}. {cause}")
        return left

    def working_bytes(self, attacks: int, featurizers: int, layers: int, copies: int) -> int:
        shadows = copies * max(len(fold.shadows) for fold in self.split.folds)
        pairs = shadows * (shadows + max(len(fold.targets) for fold in self.split.folds))
        scores = 4 * len(self.classes) * len(self.split.targets) * (self.permutations + 1)
        return (_FITTING + _FITTED * featurizers) * pairs + attacks * scores

    def answer(self, evidence: Evidence) -> Answer:
        adversary, circumstances = evidence.adversary, evidence.circumstances
        name = digest(self.identity, circumstances.doubts, circumstances.bound)
        scored = adversary.remembered(name, Scored, lambda: self.score(evidence))
        samples = enumerate(evidence.samples)
        labeled = [(u, self.group_of(i)) for i, sample in samples for u in sample.utterances]
        baselines, matched = self._explanations(evidence, scored)
        result = Result.of(
            circumstances,
            scored.results,
            attribute=self.labeling.attribute,
            chance=self.chance,
            n_targets=len(self.split.targets),
            n_speakers=len(set(self.split.speakers[self.split.targets])),
            classes=self._class_counts(),
            warnings=[*circumstances.warnings, *confound_warnings(labeled)],
            baselines=baselines,
            matched=matched,
        )
        scores = {n: np.array(scored.scores[a.shadows][n]) for n, a in result.attacks.items()}
        scores |= {f"{n} ({STALE})": np.array(s) for n, s in scored.scores.get(STALE, {}).items()}
        if circumstances.config.get("rounds") == 1 and evidence.samples:
            cohorts = [adversary.uploads[sample] for sample in self.split.targets]
            result.makeup_correlation = self.makeup_correlation(cohorts, scores[result.best_attack])
        return Answer(result, self._predictions(evidence.sources, scores))

    def score(self, evidence: Evidence) -> Scored:
        """Each p-value is against the best of all attacks, with any kind of shadows."""
        doubts, fitted = evidence.circumstances.doubts, evidence.adversary.classify(self)
        attackers = {
            (kind, name): replace(a, doubts=[*a.doubts, *doubts], may_be_blind=kind != ADAPTIVE)
            for kind in fitted
            for name, a in fitted[kind].items()
        }
        results, scores = self._test.run(attackers, evidence.circumstances.bound)
        return Scored(
            results={kind: {name: results[kind, name] for name in fitted[kind]} for kind in fitted},
            scores={kind: {n: scores[kind, n].tolist() for n in fitted[kind]} for kind in fitted},
        )

    def _explanations(
        self, evidence: Evidence, scored: Scored
    ) -> tuple[dict[str, AttackResult], dict[str, Matched]]:
        """The baselines, and the best attack on targets that are alike in each that succeeds."""
        ranks = {
            (k, n): r.rank for k, results in scored.results.items() for n, r in results.items()
        }
        kind, best = max(ranks, key=ranks.__getitem__)
        baselines: dict[str, AttackResult] = {}
        matched, test = {}, self._test
        for name, values in baseline_features(evidence).items():
            results, scores = test.run(
                {name: evidence.adversary.classify_plain(self.split, values)}
            )
            baselines |= results
            if name in NOT_THE_VOICE and results[name].p_value < SIGNIFICANCE:
                explained = values[self.split.targets] if values.shape[1] == 1 else scores[name]
                guesses = np.array(scored.scores[kind][best])
                matched[name] = on_matched(guesses, explained, test.truth, test.speakers)
        return baselines, matched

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

    def _class_counts(self) -> dict[str, ClassCount]:
        split, counts = self.split, {}
        for label, name in enumerate(self.classes):
            targets, shadows = (s[self.labels[s] == label] for s in (split.targets, split.shadows))
            counts[name] = ClassCount(
                target_speakers=len(set(split.speakers[targets])),
                shadow_speakers=len(set(split.speakers[shadows])),
                targets=len(targets),
            )
        return counts

    def _predictions(self, sources: Sequence[str], scores: Mapping[str, np.ndarray]) -> Table:
        """What each attack said of each target. `sources` says where each sample's data lies."""
        targets: list[list[Cell]] = [
            [sources[i], str(self.split.speakers[i]), number, self.group_of(i)]
            for number, fold in enumerate(self.split.folds, start=1)
            for i in fold.targets
        ]
        return inference_table(["path", "speaker", "fold", "label"], targets, self.classes, scores)

    def makeup_correlation(self, cohorts: Sequence[str], scores: np.ndarray) -> float | None:
        """Across cohorts and classes: does a higher score go with a larger share?"""
        if len(set(cohorts)) == len(cohorts):
            return None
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
