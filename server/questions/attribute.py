"""Which class is a speaker in, such as their gender?"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy.stats import rankdata

from attacks.fitting import fit_attacks, fit_plain
from fedasr.capture import Capture
from fedasr.errors import AuditError, InputError, listing
from fedasr.options.base import Speech
from fedasr.planning.attribute import flaw_of, open_corpora, plan_attribute
from fedasr.planning.labels import Labeling, read_labels
from fedasr.planning.plan import Truth
from fedasr.planning.sources import Source
from fedasr.progress import Progress
from fedasr.reasons import because
from fedasr.report.tables import Cell, inference_table
from fedasr.results.findings import NOT_THE_VOICE
from fedasr.results.questions import ClassCount, Result
from fedasr.statistics.metrics import Matched, on_matched
from fedasr.statistics.permutations import Attacker, PermutationTest
from fedasr.statistics.splits import Fold, Observations, Rows, Split, given_sides, k_fold
from fedasr.statistics.verdict import ADAPTIVE, SIGNIFICANCE, STALE, AttackResult
from fedasr.storage.digests import store_key
from server.questions.confounds import baseline_features, recording_caveats, treatment_of
from server.questions.groups import by_group, by_speaker, columns_of, speakers_columns
from server.questions.question import Answer, Planner, Question
from server.questions.selection import Selection

_HEADER = ("path", "speaker", "fold", "label")


class _Scores(BaseModel):
    results: dict[str, dict[str, AttackResult]]
    guesses: dict[str, dict[str, list[list[float]]]]
    """A row for each of `Split.targets`."""


@dataclass(frozen=True)
class AttributeQuestion(Question):
    family = "attribute"

    @staticmethod
    def planner(speech: Speech, source: Source) -> Planner:
        return partial(plan_attribute, speech, open_corpora(speech, source))

    @staticmethod
    def read_truth(table: Speech, capture: Capture) -> Truth:
        if not table.corpus:
            raise InputError("Give --labels. Only --attribute speaker needs none.")
        labeling, labels, left_out = read_labels(table)
        known = speakers_columns(Path(table.corpus), table.columns)
        return Truth(labels=labels, labeling=labeling, left_out=left_out, attributes=known)

    def answer(self, seen: Selection, progress: Progress) -> Answer:
        labeling, plan, speakers = labeling_of(seen.truth), seen.plan, seen.speakers.tolist()
        # A sender without a label is in no fold.
        labels = np.array([labeling.classes.index(label) if label else 0 for label in seen.labels])
        rounds, split = _fairly(seen, self._split(seen, labels))
        test = PermutationTest(split, labels, labeling.classes, self.permutations, self.seed)
        _read_metrics(seen, rounds, test)
        if plan:
            seen.caveats += recording_caveats(plan)
        if slow := self.attacks.refitted:
            facts: dict[str, Any] = {"attacks": listing(slow), "permutations": self.permutations}
            seen.caveats.append(because("few-permutations", **facts))
        scores = self._scores(seen, rounds, test, progress)
        baselines, matched = _explanations(seen, test, scores)
        result = seen.result(
            Result,
            scores.results,
            chance=test.chance,
            attribute=labeling.attribute,
            n_targets=len(split.targets),
            n_speakers=len(set(test.speakers)),
            classes=_class_counts(test),
            baselines=baselines,
            matched=matched,
        )
        guesses = {n: np.array(scores.guesses[a.shadows][n]) for n, a in result.attacks.items()}
        guesses |= {f"{n} ({STALE})": np.array(g) for n, g in scores.guesses.get(STALE, {}).items()}
        if plan and len(rounds) == 1:
            cohorts = list(map(dict(seen.rows).__getitem__, split.targets))
            result.makeup_correlation = _makeup_correlation(
                test, cohorts, guesses[result.best_attack]
            )
        ids, attribute = list(seen.positions), labeling.attribute
        columns = {i: columns_of(seen.truth, ids[i]) for i in split.targets}
        correct = {
            (kind, name): np.argmax(each, axis=1) == test.truth
            for kind, by_name in scores.guesses.items()
            for name, each in by_name.items()
        }
        result.groups = by_group(
            attribute,
            list(columns.values()),
            test.speakers,
            correct[result.best.shadows, result.best_attack],
        )
        taken = {*_HEADER, "attack", "predicted", attribute}
        others = sorted(set[str]().union(*columns.values()) - taken)
        targets: list[list[Cell]] = [
            [seen.source(i, speakers[i]), speakers[i], number, test.classes[labels[i]]]
            + [columns[i].get(name, "") for name in others]
            for number, fold in enumerate(split.folds, start=1)
            for i in fold.targets
        ]
        table = inference_table([*_HEADER, *others], targets, test.classes, guesses)
        hits = {key: by_speaker(test.speakers, each) for key, each in correct.items()}
        return Answer(result, table, hits=hits)

    def _split(self, seen: Selection, labels: np.ndarray) -> Split:
        if plan := seen.plan:
            split, heard = plan.split.without(list(plan.failures)), list(dict(seen.rows))
            folds = (
                Fold(fold.shadows, np.intersect1d(fold.targets, heard)) for fold in split.folds
            )
            split = replace(split, folds=tuple(fold for fold in folds if len(fold.targets)))
            if len(absent := np.setdiff1d(plan.split.targets, [*heard, *plan.failures])):
                split = split.within(np.isin(range(len(labels)), absent).astype(int))
            if flaw := flaw_of(split, labels, len(labeling_of(plan).classes)):
                few = AuditError(f"The strategy picked so few devices that {flaw}.")
                raise few if len(absent) else plan.left_too_few(flaw)
            return split
        if seen.capture.shadows:
            return given_sides(seen.speakers, np.isin(range(len(labels)), list(dict(seen.rows))))
        check_class_sizes(seen, needed=2)
        return k_fold(labels, seen.speakers, self.folds, self.seed)

    def _scores(
        self, seen: Selection, rounds: Mapping[int, Rows], test: PermutationTest, progress: Progress
    ) -> _Scores:
        """Each p-value is against the best of all attacks, with any kind of shadows."""
        capture, evidence, bound = seen.capture, seen.evidence, seen.bound(test.chance)

        def fit(own: Sequence[Observations]) -> dict[str, Attacker]:
            return fit_attacks(self.attacks, own, capture.load, capture.layout, test, progress)

        def score() -> _Scores:
            attackers = {
                (kind, name): replace(attacker, may_be_blind=kind != ADAPTIVE)
                for kind, by_name in seen.with_each_kind(rounds, fit).items()
                for name, attacker in by_name.items()
            }
            scores = _Scores(results={}, guesses={})
            for (kind, name), result in test.run(attackers, evidence, bound).items():
                scores.results.setdefault(kind, {})[name] = result
                scores.guesses.setdefault(kind, {})[name] = attackers[kind, name].scores.tolist()
            return scores

        if capture.store is None:
            return score()
        updates = repr(seen.observations(rounds))
        terms = test.identity, repr(evidence.reasons), bound, list(self.attacks.members.items())
        return capture.store.remembered(store_key("scores", terms, updates), _Scores, score)


def labeling_of(truth: Truth) -> Labeling:
    assert truth.labeling
    return truth.labeling


def check_class_sizes(seen: Selection, needed: int) -> None:
    counts = Counter(seen.labels)
    for name in labeling_of(seen.truth).classes:
        if counts[name] < needed:
            cause = "".join(f" Not used: {s.path}: {s.reason}." for s in seen.unused[:1])
            raise InputError(
                f"Too few speakers: {name!r} has {counts[name]} with a captured update, and needs "
                f"{needed}. The table must use the ids that identify= gave.{cause}"
            )


def _fairly(seen: Selection, split: Split) -> tuple[Mapping[int, Rows], Split]:
    """The updates to read, and a split under which the server's own doing is no leak."""
    rounds: Mapping[int, Rows] = seen.rounds
    firsts = dict(sorted(dict(reversed(seen.rows)).items()))
    if treatments := treatment_of(seen, firsts):
        seen.doubts.append(because("sent-by-class"))
        groups = np.zeros(len(split.speakers), int)
        groups[list(firsts)] = np.unique(treatments, return_inverse=True)[1]
        split = split.within(groups)
        kept = {n: [row for row in rows if firsts[row[0]] == row[1]] for n, rows in rounds.items()}
        rounds = {number: rows for number, rows in kept.items() if rows}
    # Senders are each other's shadows round by round only if everyone was in each.
    if not seen.capture.shadows and any(len(dict(rows)) < len(firsts) for rows in rounds.values()):
        rounds = {1: [row for rows in rounds.values() for row in rows]}
    return rounds, split


def _read_metrics(seen: Selection, rounds: Mapping[int, Rows], test: PermutationTest) -> None:
    """Each sender's mean rank in a metric is tried as a classifier among the targets."""
    rows = [row for rows in rounds.values() for row in rows]
    if not (numbers := seen.numbers(rows)):
        return
    if seen.plan:
        # A simulated device's only metric is its loss.
        means = dict.fromkeys(numbers, rankdata(seen.plan.losses))
    elif seen.capture.shadows:
        # The server's own shadows send no metrics to learn from.
        seen.caveats.append(because("unread-metrics", names=listing(numbers)))
        return
    else:
        senders = [sender for sender, _ in rows]
        counts = np.bincount(senders)
        means = {
            name: np.bincount(senders, ranks[:, 0]) / counts for name, ranks in numbers.items()
        }
    attackers = {name: fit_plain(test, mean[:, None]) for name, mean in means.items()}
    seen.doubt_telling_metrics(test.run(attackers, seen.evidence))


def _explanations(
    seen: Selection, test: PermutationTest, scores: _Scores
) -> tuple[dict[str, AttackResult], dict[str, Matched]]:
    ranks = {(k, n): r.rank for k, results in scores.results.items() for n, r in results.items()}
    kind, best = max(ranks, key=ranks.__getitem__)
    baselines, matched, evidence = dict[str, AttackResult](), {}, seen.evidence
    for name, values in baseline_features(seen.plan).items():
        plain = fit_plain(test, values)
        baselines |= test.run({name: plain}, evidence)
        if name in NOT_THE_VOICE and baselines[name].p_value < SIGNIFICANCE:
            explained = values[test.split.targets] if values.shape[1] == 1 else plain.scores
            attack = np.array(scores.guesses[kind][best])
            matched[name] = on_matched(attack, explained, test.truth, test.speakers)
    return baselines, matched


def _class_counts(test: PermutationTest) -> dict[str, ClassCount]:
    split, counts = test.split, {}
    for label, name in enumerate(test.classes):
        targets, shadows = (s[test.labels[s] == label] for s in (split.targets, split.shadows))
        counts[name] = ClassCount(
            target_speakers=len(set(split.speakers[targets])),
            shadow_speakers=len(set(split.speakers[shadows])),
            targets=len(targets),
        )
    return counts


def _makeup_correlation(
    test: PermutationTest, cohorts: Sequence[str], scores: np.ndarray
) -> float | None:
    """Across cohorts and classes: does a higher score go with a larger share?"""
    if len(set(cohorts)) == len(cohorts):
        return None
    one_hot = np.eye(len(test.classes))[test.truth]
    members = [np.equal(cohorts, cohort) for cohort in dict.fromkeys(cohorts)]
    shares, guesses = (np.stack([v[m].mean(0) for m in members]) for v in (one_hot, scores))
    shares, guesses = shares - shares.mean(0), guesses - guesses.mean(0)
    scale = np.linalg.norm(shares) * np.linalg.norm(guesses)
    return float(np.sum(shares * guesses) / scale) if scale else None
