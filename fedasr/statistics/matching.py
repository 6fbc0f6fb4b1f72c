"""The permutation test for questions whose answer is a matching: whose update, or whose text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from scipy.special import ndtr, ndtri
from sklearn.metrics import roc_curve
from sklearn.preprocessing import MultiLabelBinarizer

from fedasr.reasons import because
from fedasr.statistics.metrics import interval
from fedasr.statistics.permutations import p_value
from fedasr.statistics.splits import Fold, Split
from fedasr.statistics.verdict import Evidence, LinkResult, PickResult, Statistics, judge
from fedasr.storage.digests import speaker_order

_Name = TypeVar("_Name")


@dataclass(frozen=True)
class Matcher:
    """A matcher holds an attack's scores, as (row, column). The truth is the diagonal."""

    wins: np.ndarray
    """The share of the wrong matches that each match beats. NaN for one that is not scored."""
    balanced_accuracy: float
    is_finite: bool
    varies: bool


def shuffles(groups: Sequence[np.ndarray], size: int, permutations: int, seed: int) -> np.ndarray:
    """Each row matches rows to columns, the first one truly.

    A group has a row of indices for each speaker. Speakers trade them within their group.
    """
    generator = np.random.default_rng(seed)
    columns = np.tile(np.arange(size), (permutations + 1, 1))
    for group in groups:
        order = generator.permuted(np.tile(np.arange(len(group)), (permutations, 1)), axis=1)
        columns[1:, group] = group[order]
    return columns


def judge_matchers(
    matchers: Mapping[_Name, Matcher],
    columns: np.ndarray,
    speakers: int,
    trials: int,
    evidence: Evidence,
    bound: float | None,
) -> dict[_Name, dict[str, Any]]:
    """The fields of a `Score`. Each p-value is against the best of all these matchers."""
    rows = np.arange(columns.shape[1])
    aucs = {name: _mean(each.wins[rows, columns]) for name, each in matchers.items()}
    best, judged = np.max(list(aucs.values()), axis=0), {}
    # A right match against a wrong one is a choice between two that is made on two draws.
    most = ndtr(np.sqrt(2) * ndtri(bound or 1))
    for name, matcher in matchers.items():
        auc, accuracy = float(aucs[name][0]), matcher.balanced_accuracy
        credible = p_value(min(auc, most), best)
        statistics = Statistics(
            score=accuracy,
            chance=0.5,
            p_value=credible,
            auc=auc,
            auc_p_value=credible,
            effective_size=trials,
            speakers=speakers,
            is_finite=matcher.is_finite,
            varies=matcher.varies,
            bound=bound or 1,
        )
        judged[name] = {
            "balanced_accuracy": accuracy,
            "auc": auc,
            "ci95": interval(accuracy, trials),
            "p_value": p_value(auc, best),
            **judge(statistics, evidence)._asdict(),
        }
    return judged


def pick_among_sentences(
    matches: Mapping[str, np.ndarray],
    speakers: Sequence[str],
    said: Sequence[str],
    draws: tuple[int, int],
    evidence: Evidence,
    bound: float | None,
) -> dict[str, PickResult]:
    """Judge how well each update matches its own sentence, against those of the others.

    Under the null, speakers with equally many samples trade them. `draws` is the number of
    permutations, and their seed.
    """
    samples, by_count = defaultdict(list), defaultdict(list)
    for position, speaker in enumerate(speakers):
        samples[speaker].append(position)
    for positions in samples.values():
        by_count[len(positions)].append(positions)
    sentences = np.array(said)
    firsts = np.unique(sentences, return_index=True)[1]
    wrong = (sentences[:, None] != sentences) & np.isin(np.arange(len(sentences)), firsts)
    matchers, picked = {}, {}
    for name, scores in matches.items():
        is_finite = bool(np.isfinite(scores).all())
        scores = np.nan_to_num(scores, posinf=0, neginf=0).round(9)
        # A sentence's share includes its tie with itself, which this takes out.
        shares = np.array([share_beaten(row, row[firsts]) for row in scores])
        wins = 0.5 + (shares - 0.5) * len(firsts) / max(len(firsts) - 1, 1)
        # Equal rows would give every update the same text.
        varies = len(firsts) == 1 or bool(np.ptp(scores, axis=0).any())
        matchers[name] = Matcher(wins, float(wins.diagonal().mean()), is_finite, varies)
        picked[name] = float(top1(scores, wrong).mean())
    groups = [np.array(group) for group in by_count.values()]
    columns = shuffles(groups, len(sentences), *draws)
    if len(firsts) == 1:
        evidence = evidence.doubting(because("same-text"))
    judged = judge_matchers(matchers, columns, len(samples), len(samples), evidence, bound)
    return {
        name: PickResult(**judged[name], top1=rate, top1_ci95=interval(rate, len(samples)))
        for name, rate in picked.items()
    }


def share_beaten(scores: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    rivals = np.sort(rivals)
    below = np.searchsorted(rivals, scores, "left") + np.searchsorted(rivals, scores, "right")
    return below / 2 / len(rivals) if len(rivals) else np.full(np.shape(scores), 0.5)


def top1(scores: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """For each row, whether the diagonal beats all that are `wrong`. Ties share the credit."""
    true = scores.diagonal()[:, None]
    return ~(wrong & (scores > true)).any(1) / (1 + (wrong & (scores == true)).sum(1))


def _mean(wins: np.ndarray) -> np.ndarray:
    counts = np.isfinite(wins).sum(1)
    return np.where(counts, np.nansum(wins, axis=1) / counts.clip(min=1), 0.5)


Links = Sequence[np.ndarray]
"""For each fold, how alike its targets are: (target, target)."""

_FALSE_LINKS = 0.01


@dataclass(frozen=True)
class Pairs:
    split: Split
    samples: np.ndarray
    genders: np.ndarray
    """Each sample's, or "" where it is not known. Only speakers of one gender are compared."""
    contents: Sequence[Sequence[str]]
    """Such as each sample's texts. Samples that share one are not compared."""
    starts: np.ndarray
    """Each sample's W_g. Only second samples that started from the same one are compared."""
    updates: np.ndarray
    """Each sample's update. The members of a sum share theirs."""
    are_sums_random: bool = False

    @classmethod
    def of(
        cls,
        speakers: Sequence[str],
        genders: Sequence[str],
        contents: Sequence[Sequence[str]],
        seed: int,
    ) -> "Pairs":
        """Each half of the speakers serves as the other half's shadows."""
        own = defaultdict(list)
        for sample, speaker in enumerate(speakers):
            own[speaker].append(sample)
        order = sorted(speaker_order(own, seed), key=lambda speaker: genders[own[speaker][0]])
        # Which comes first follows the content, so that all pairs are alike in it.
        samples = np.array([sorted(own[s], key=lambda i: " ".join(contents[i])) for s in order])
        blocks = np.zeros(len(speakers), int)
        blocks[samples[1::2]] = 1
        sides = [np.flatnonzero(blocks == half) for half in (0, 1)]
        split = Split(np.array(speakers), (Fold(*sides[::-1]), Fold(*sides)), blocks)
        return cls(split, samples, np.array(genders), contents, 0 * blocks, np.arange(len(blocks)))

    @property
    def folds(self) -> list[tuple[Fold, np.ndarray]]:
        """Each with the speakers of its shadows: all that an attack is told."""
        return [(fold, self.split.speakers[fold.shadows]) for fold in self.split.folds]

    @property
    def can_be_compared(self) -> bool:
        return len(self.split.folds) == 2 and bool(self._wrong.any())

    @property
    def candidates(self) -> int:
        return round(1 + float(self._wrong.sum(1).mean()))

    def without(self, failed: Sequence[int]) -> "Pairs":
        lost = np.isin(self.samples, failed).any(1)
        split = self.split.without(self.samples[lost].flatten().tolist())
        return replace(self, samples=self.samples[~lost], split=split)

    def test(
        self,
        linkers: Mapping[_Name, Links],
        draws: tuple[int, int],
        evidence: Evidence,
        bound: float | None = None,
    ) -> dict[_Name, LinkResult]:
        """Under the null, speakers of one kind trade their second samples.

        `draws` is the number of permutations, and their seed.
        """
        counted, kinds = self._counted, self._kinds
        groups = [np.flatnonzero(counted & (kinds == k))[:, None] for k in dict.fromkeys(kinds)]
        right, matchers, figures = self._scored.diagonal(), {}, {}
        for name, links in linkers.items():
            scores = self._by_pair(links)
            is_finite = bool(np.isfinite(scores).all())
            scores = np.nan_to_num(scores, posinf=0, neginf=0)
            eer, linked = _error_rates(scores.diagonal()[right], scores[self._wrong])
            beaten = share_beaten(scores, scores[self._scored])
            wins = np.where(self._scored & counted[:, None], beaten, np.nan)
            varies = bool(np.ptp(scores[self._scored]) > 1e-9)
            matchers[name] = Matcher(wins, 1 - eer, is_finite, varies)
            ranked = top1(scores, self._wrong)[right & self._wrong.any(1)]
            figures[name] = {"eer": eer, "linked": linked, "top1": float(ranked.mean())}
        # The members of a sum share their scores, so there are no more trials than sums.
        trials = min(right.sum(), len(set(self.updates[self.samples].flat)))
        columns = shuffles(groups, len(self.samples), *draws)
        judged = judge_matchers(matchers, columns, int(right.sum()), trials, evidence, bound)
        return {
            name: LinkResult.model_validate(
                judged[name] | rates | {f"{k}_ci95": interval(v, trials) for k, v in rates.items()}
            )
            for name, rates in figures.items()
        }

    def compared(self, links: Links) -> np.ndarray:
        return np.where(self._scored, self._by_pair(links), -np.inf)

    def _by_pair(self, links: Links) -> np.ndarray:
        scores = np.zeros((len(self.genders),) * 2)
        for fold, likeness in zip(self.split.folds, links, strict=True):
            scores[np.ix_(fold.targets, fold.targets)] = likeness
        return scores[np.ix_(*self.samples.T)].round(9)

    @cached_property
    def _kinds(self) -> np.ndarray:
        """Speakers of one kind could have had each other's second sample."""
        first, second = self.samples.T
        traits = [self.split.blocks[second], self.genders[second], self.starts[second]]
        if len(set(self.updates[self.samples].flat)) < self.samples.size:
            # Everyone's earlier samples are summed with each other, and so are the later ones.
            traits.append(first < second)
        return np.array([" ".join(map(str, own)) for own in zip(*traits, strict=True)])

    @cached_property
    def _counted(self) -> np.ndarray:
        """Speakers who were put in the same two sums, other than by chance, count as one."""
        if self.are_sums_random:
            return np.ones(len(self.samples), bool)
        firsts = np.unique(self.updates[self.samples], axis=0, return_index=True)[1]
        return np.isin(np.arange(len(self.samples)), firsts)

    @cached_property
    def _scored(self) -> np.ndarray:
        first, second = self.samples.T
        said = MultiLabelBinarizer(sparse_output=True).fit_transform(self.contents)
        unlike = (said[first] @ said[second].T).toarray() == 0
        apart = self.updates[first, None] != self.updates[second]
        alike = self._kinds[:, None] == self._kinds
        # One who is alone of their kind has no rival, and might be linked by the kind alone.
        return alike & (alike.sum(1) > 1) & unlike & apart

    @property
    def _wrong(self) -> np.ndarray:
        return self._scored & ~np.eye(len(self.samples), dtype=bool)


def _error_rates(same: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    truth = np.arange(len(same) + len(others)) < len(same)
    false, true, _ = roc_curve(truth, np.concatenate([same, others]))
    return float(np.interp(1, false + true, false)), float(true[false <= _FALSE_LINKS].max())
