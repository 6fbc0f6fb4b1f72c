"""The stated share of dropouts is survived, by a seeded simulation of who holds whose shares."""

import numpy as np
import pytest

from fedasr.defenses.deployment import Deployment
from fedasr.defenses.specs import parse_defenses
from fedasr.flower.secure_sum import Terms

DEVICES, ROUNDS = 500, 2000


def terms_of(cohort, honest):
    spec = f"secure-agg:cohort={cohort}+distributed-dp:epsilon=3,cohort={honest}"
    return Terms.of(parse_defenses(spec))


def finished(terms, dropouts):
    """The share of rounds that finish, if each of the five messages loses devices alike."""
    chances = np.random.default_rng(0).random((ROUNDS, 5, DEVICES)) < (1 - dropouts) ** 0.2
    sizes, done = {}, 0
    for left in chances.cumprod(axis=1):
        ring = left[-1][left[0] > 0]
        size, threshold = sizes.get(len(ring)) or terms.neighborhood(len(ring))
        sizes[len(ring)] = size, threshold
        running = np.concatenate([[0], ring, ring]).cumsum()
        keeps_shares = (running[size:] - running[:-size]).min() >= threshold
        done += keeps_shares and left[3].sum() >= terms.quorum(len(ring))
    return done / ROUNDS


@pytest.mark.parametrize("dropouts", [0, 0.02, 0.1, 0.3])
@pytest.mark.parametrize("colluding", [0, 0.05, 0.1])
def test_99_percent_of_rounds_finish(dropouts, colluding):
    sizes = {"devices": 5000, "per_round": DEVICES, "rounds": 200}
    deployment = Deployment(**sizes, dropouts=dropouts, colluding=colluding)
    assert finished(terms_of(deployment.quorum, deployment.cohort), dropouts) >= 0.99


def test_rounds_halt_where_more_are_lost_than_was_stated():
    assert finished(terms_of(434, 409), dropouts=0.25) < 0.01


@pytest.mark.parametrize(("cohort", "colluders"), [(5, 1), (434, 0), (434, 25), (450, 50)])
def test_any_two_quorums_or_thresholds_have_an_honest_device_in_common(cohort, colluders):
    terms = terms_of(cohort, cohort - colluders)
    for roster in (cohort, cohort + 1, 2 * cohort - 1, 2 * cohort, 5 * cohort):
        size, threshold = terms.neighborhood(roster)
        assert 2 * terms.quorum(roster) > roster + colluders
        assert size + colluders < 2 * threshold <= 2 * size


def test_fifty_colluders_among_500_need_no_more_than_121_neighbors():
    assert terms_of(450, 400).neighborhood(500) == (101, 76)
