"""The permutation test for questions whose answer is a matching: whose update, or whose text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from scipy.special import ndtr, ndtri

from fedasr.reasons import because
from fedasr.statistics.metrics import interval
from fedasr.statistics.permutations import p_value
from fedasr.statistics.scores import PickResult
from fedasr.statistics.verdict import Evidence, Statistics, judge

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
    generator, columns = (
        np.random.default_rng(seed),
        np.tile(np.arange(size), (permutations + 1, 1)),
    )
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
        is_finite, scores = (
            bool(np.isfinite(scores).all()),
            np.nan_to_num(scores, posinf=0, neginf=0).round(9),
        )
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
    """For each score, of the rivals. A tie counts half."""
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
