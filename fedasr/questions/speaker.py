"""The question of who spoke: given two updates, are they one person's?"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
from sklearn.metrics import roc_curve

from fedasr.errors import AuditError, counted
from fedasr.report.tables import Table
from fedasr.results.findings import LinkResult
from fedasr.statistics.matching import Matcher, judge_matchers, share_beaten, shuffles, top1
from fedasr.statistics.metrics import interval
from fedasr.statistics.splits import Fold, Split
from fedasr.storage.digests import speaker_order

Links = Sequence[np.ndarray]
"""For each fold, how alike its targets are: (target, target)."""

_Name = TypeVar("_Name")
_FALSE_LINKS = 0.01


@dataclass(frozen=True)
class SpeakerQuestion:
    """It alone knows which targets are one speaker's. Each speaker has two samples."""

    split: Split
    pairs: np.ndarray
    """For each speaker, the first sample and the second."""
    genders: np.ndarray
    """Of each sample, or "" where it is not known. Only speakers of one gender are compared."""
    contents: np.ndarray
    """Of each sample, such as its text. Samples that share it are not compared."""
    permutations: int
    seed: int
    uploads: np.ndarray | None = None
    """Nor are those that reached the server in one sum."""

    chance = 0.5

    @classmethod
    def of(
        cls,
        speakers: Sequence[str],
        genders: Sequence[str],
        contents: Sequence[str],
        permutations: int,
        seed: int,
    ) -> "SpeakerQuestion":
        """Each half of the speakers serves as the other half's shadows."""
        samples = defaultdict(list)
        for sample, speaker in enumerate(speakers):
            samples[speaker].append(sample)
        order = sorted(speaker_order(samples, seed), key=lambda s: genders[samples[s][0]])
        # Which comes first follows the content, so that all pairs are alike in it.
        pairs = np.array([sorted(samples[s], key=lambda i: contents[i]) for s in order])
        blocks = np.zeros(len(speakers), int)
        blocks[pairs[1::2]] = 1
        sides = [np.flatnonzero(blocks == half) for half in (0, 1)]
        split = Split(np.array(speakers), (Fold(*sides[::-1]), Fold(*sides)), blocks)
        return cls(split, pairs, np.array(genders), np.array(contents), permutations, seed)

    @property
    def folds(self) -> list[tuple[Fold, np.ndarray]]:
        """Each with the speakers of its shadows: all that an attack is told."""
        return [(fold, self.split.speakers[fold.shadows]) for fold in self.split.folds]

    @property
    def candidates(self) -> int:
        return round(1 + float(self._wrong.sum(1).mean()))

    def group_of(self, sample: int) -> str | None:
        return str(self.genders[sample]) or None

    def flaw(self) -> str | None:
        if len(self.split.folds) < 2 or not self._wrong.any():
            return "too few speakers of one gender are left to compare"
        return None

    def without(self, failures: Mapping[int, str]) -> "SpeakerQuestion":
        lost = np.isin(self.pairs, list(failures)).any(1)
        split = self.split.without(self.pairs[lost].flatten().tolist())
        left = replace(self, pairs=self.pairs[~lost], split=split)
        if failures and (flaw := left.flaw()):
            failed, cause = counted(len(failures), "client"), next(iter(failures.values()))
            raise AuditError(f"{failed} failed, and now {flaw}. The first: {cause}.")
        return left

    def answer(
        self, linkers: Mapping[_Name, Links], doubts: Sequence[str], bound: float | None = None
    ) -> dict[_Name, LinkResult]:
        """Under the null, speakers of one half and gender trade their second samples."""
        first, count = self.pairs[:, 0], len(self.pairs)
        kinds = [f"{self.split.blocks[sample]} {self.genders[sample]}" for sample in first]
        groups = [np.flatnonzero(np.equal(kinds, kind))[:, None] for kind in dict.fromkeys(kinds)]
        right, matchers, figures = self._scored.diagonal(), {}, {}
        for name, links in linkers.items():
            scores = self._by_pair(links)
            same, others = scores.diagonal()[right], scores[self._wrong]
            eer, linked = _error_rates(same, others)
            wins = np.where(self._scored, share_beaten(scores, scores[self._scored]), np.nan)
            empty = [] if np.ptp(scores[self._scored]) > 1e-9 else ["all updates look alike to it"]
            matchers[name] = Matcher(wins, 1 - eer, [*empty, *doubts])
            ranked = right & self._wrong.any(1)
            figures[name] = {"eer": eer, "linked": linked}
            figures[name]["top1"] = float(top1(scores, self._wrong)[ranked].mean())
        columns = shuffles(groups, count, self.permutations, self.seed)
        judged, speakers = judge_matchers(matchers, columns, int(right.sum()), bound), right.sum()
        return {
            name: LinkResult.model_validate(
                judged[name]
                | rates
                | {f"{k}_ci95": interval(v, speakers) for k, v in rates.items()}
            )
            for name, rates in figures.items()
        }

    def predictions(self, sources: Sequence[str], links: Links) -> Table:
        """For each speaker's first update, whose second one it looked most like."""
        scores = np.where(self._scored, self._by_pair(links), -np.inf)
        speakers = self.split.speakers[self.pairs[:, 0]].tolist()
        return Table(
            ["path", "speaker", "predicted", "score"],
            [
                [sources[first], speaker, speakers[row.argmax()], float(f"{row.max():.4g}")]
                for (first, _), speaker, row in zip(self.pairs, speakers, scores, strict=True)
                if np.isfinite(row).any()
            ],
        )

    def _by_pair(self, links: Links) -> np.ndarray:
        """Each speaker's first sample against each one's second."""
        scores = np.zeros((len(self.genders),) * 2)
        for fold, likeness in zip(self.split.folds, links, strict=True):
            scores[np.ix_(fold.targets, fold.targets)] = likeness
        return scores[np.ix_(*self.pairs.T)].round(9)

    @cached_property
    def _scored(self) -> np.ndarray:
        def same(values: np.ndarray) -> np.ndarray:
            return values[self.pairs[:, :1]] == values[self.pairs[:, 1]]

        apart = True if self.uploads is None else ~same(self.uploads)
        return same(self.split.blocks) & same(self.genders) & ~same(self.contents) & apart

    @property
    def _wrong(self) -> np.ndarray:
        return self._scored & ~np.eye(len(self.pairs), dtype=bool)


def _error_rates(same: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """The equal error rate, and the share that is linked at few false links."""
    truth = np.arange(len(same) + len(others)) < len(same)
    false, true, _ = roc_curve(truth, np.concatenate([same, others]))
    return float(np.interp(1, false + true, false)), float(true[false <= _FALSE_LINKS].max())
