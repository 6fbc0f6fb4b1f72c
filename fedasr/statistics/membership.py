"""Whether a score tells the speech that trained a model from speech that did not."""

import numpy as np
from pydantic import BaseModel
from scipy.special import ndtr
from scipy.stats import rankdata
from sklearn.metrics import roc_curve

from fedasr.reasons import Reason
from fedasr.statistics.metrics import interval
from fedasr.statistics.permutations import p_value
from fedasr.statistics.verdict import Evidence, Statistics, Verdict, judge

_PERMUTATIONS, _LOW_RATES = 1999, (0.01, 0.05, 0.1)
_TESTS = 2
"""Utterances and speakers are both tested, and the p-value allows for that."""


class MembershipScore(BaseModel):
    """A membership score says how well a model's training speech is told from other speech."""

    auc: float
    """The AUC is how often a member scores above a non-member. Guessing gives 0.5."""
    ci95: tuple[float, float]
    p_value: float
    tpr_at_fpr: dict[str, float]
    """This is the share of members found, at the false-positive rates that the counts resolve."""
    members: int
    non_members: int
    verdict: Verdict
    reasons: list[Reason] = []
    """The reasons say why the verdict is inconclusive."""


def judge_membership(
    scores: np.ndarray,
    is_member: np.ndarray,
    speakers: np.ndarray,
    seed: int,
    separation: float | None,
) -> MembershipScore:
    """Tests whether members score above non-members, and gives the verdict.

    Under the null, membership is dealt anew within each speaker who has both kinds of speech. Where
    none has, whole speakers trade it. `separation` is the guarantee's mu, if there is one.
    """
    is_finite, scores = bool(np.isfinite(scores).all()), np.nan_to_num(scores)
    rng, rows = np.random.default_rng(seed), np.tile(is_member, (_PERMUTATIONS + 1, 1))
    names, first, speaker = np.unique(speakers, return_index=True, return_inverse=True)
    if (is_member == is_member[first][speaker]).all():
        rows[1:] = rng.permuted(rows[1:, first], axis=1)[:, speaker]
    else:
        for own in (speaker == number for number in range(len(names))):
            rows[1:, own] = rng.permuted(rows[1:, own], axis=1)
    members, others = rows.sum(1), (~rows).sum(1)
    aucs = (rows @ rankdata(scores) - members * (members + 1) / 2) / (members * others)
    # By chance an AUC varies as so many trials do. Many non-members make up for no few members.
    trials = 3 / sum(1 / len(set(speaker[side])) for side in (is_member, ~is_member))
    auc, size = float(aucs[0]), min(trials, len(names))
    bound = float(ndtr(separation / np.sqrt(2))) if separation else 1.0
    statistics = Statistics(
        score=auc,
        chance=0.5,
        # What lies above the proven bound is luck.
        p_value=_TESTS * p_value(min(auc, bound), aucs),
        auc=auc,
        auc_p_value=min(_TESTS * p_value(auc, aucs), 1),
        effective_size=size,
        speakers=len(names),
        is_finite=is_finite,
        varies=len(set(scores)) > 1,
        bound=bound,
    )
    # The attacker reads the whole model, and the members are only those who entered it.
    judgment = judge(statistics, Evidence(failed=0, unmoved=0, unread=(), doubts=()))
    false, true, _ = roc_curve(is_member, scores)
    return MembershipScore(
        auc=auc,
        ci95=interval(auc, size),
        p_value=statistics.auc_p_value,
        tpr_at_fpr={f"{r:g}": true[false <= r].max() for r in _LOW_RATES if r * others[0] >= 1},
        members=members[0],
        non_members=others[0],
        verdict=judgment.verdict,
        reasons=judgment.reasons,
    )
