"""A stated guarantee is true of what was run."""

import math

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.stats import norm

import fedasr
from fedasr.defenses.after_training import clipped, length
from fedasr.defenses.specs import parse_defenses
from fedasr.flower.messages import weights_in
from fedasr.statistics.splits import draw_cohorts, given_sides
from tests.fedasr.test_defenses import through_mod
from tests.secure_sum import fleet, record, stepping_app


def epsilon_of(mu, delta=1e-5):
    """Balle and Wang (2018), Theorem 8."""

    def excess(epsilon):
        tails = norm.cdf(mu / 2 - epsilon / mu), norm.cdf(-mu / 2 - epsilon / mu)
        return tails[0] - math.exp(epsilon) * tails[1] - delta

    return brentq(excess, 0, 100)


def true_epsilon(cohorts, speakers, size):
    """Of the sums together, for the worst-off speaker. Sums that share members share noise."""
    stage = parse_defenses(f"distributed-dp:epsilon=1,cohort={size}").privacy
    sums = np.array([np.bincount(cohort, minlength=speakers) for cohort in cohorts])
    leverage = np.diag(sums.T @ np.linalg.pinv(sums @ sums.T) @ sums)
    return epsilon_of(2 * stage.norm * math.sqrt(leverage.max()) / stage.deviation)


def one_block(speakers):
    return given_sides(np.array(speakers).astype(str), np.ones(len(speakers), bool))


@pytest.mark.parametrize(
    ("epsilon", "chance", "pinned"),
    [(1, 0.5, 0.553), (3, 0.5, 0.640), (8, 0.5, 0.798), (1, 0.25, 0.294), (1e9, 0.5, 1)],
)
@pytest.mark.parametrize("updates", [1, 20])
def test_the_bound_is_that_of_gaussian_differential_privacy(epsilon, chance, pinned, updates):
    guarantee = parse_defenses(f"local-dp:epsilon={epsilon:.0f}", updates=updates).guarantee
    assert guarantee.bound(chance) == pytest.approx(pinned, abs=5e-4)
    assert guarantee.updates == updates


@pytest.mark.parametrize("epsilon", [0.001, 0.5, 8, 1e4, 1e9])
@pytest.mark.parametrize("delta", [1e-15, 1e-5, 0.5])
def test_the_bound_and_the_noise_agree_though_solved_apart(epsilon, delta):
    defenses = parse_defenses(f"local-dp:epsilon={epsilon},delta={delta},norm=0.5")
    assert defenses.guarantee.separation == pytest.approx(1 / defenses.privacy.deviation, rel=1e-3)


def test_the_best_guess_between_two_opposite_updates_reaches_the_bound():
    defenses, rng = parse_defenses("local-dp:epsilon=3"), np.random.default_rng(0)
    sent = [defenses.alter_update({"w": torch.tensor([9.0])}, rng)["w"] for _ in range(5000)]
    assert np.mean(np.array(sent) > 0) == pytest.approx(defenses.guarantee.bound(0.5), abs=0.02)


def test_cohorts_that_overlap_would_cost_more_epsilon():
    assert true_epsilon([[0, 1, 2, 3], [4, 5, 6, 7], [8, 0, 1, 2]], 9, 4) == pytest.approx(
        1.58, abs=0.01
    )


@pytest.mark.parametrize(("speakers", "size"), [(9, 4), (33, 16), (20, 8), (8, 4)])
def test_the_cohorts_that_are_drawn_keep_the_stated_epsilon(speakers, size):
    cohorts = draw_cohorts(one_block(range(speakers)), size, seed=0, round_=1)
    assert 0.85 < true_epsilon(cohorts, speakers, size) <= 1.0001


@given(st.integers(2, 6), st.integers(0, 20), st.integers(1, 2), st.integers(0, 99))
def test_each_update_is_in_one_cohort_of_enough_different_speakers(size, more, takes, seed):
    speakers = np.tile(range(2 * size + more), takes)
    cohorts = draw_cohorts(one_block(speakers), size, seed, round_=1)
    assert sorted(i for cohort in cohorts for i in cohort) == list(range(len(speakers)))
    assert all(len(set(speakers[cohort])) == len(cohort) >= size for cohort in cohorts)


@pytest.mark.parametrize(
    ("spec", "epsilon"),
    [
        ("topk+distributed-dp:epsilon=1", 1),
        ("local-dp:epsilon=1+topk", 1),
        ("distributed-dp:epsilon=1+topk", None),
        ("distributed-dp:epsilon=1+clip", None),
        ("distributed-dp:epsilon=1+lora", 1),
        ("distributed-dp:epsilon=1+local-dp:epsilon=8", 8),
        ("clip", None),
    ],
)
def test_an_epsilon_is_stated_only_where_it_is_proven(spec, epsilon):
    guarantee = parse_defenses(spec, cohort=4).guarantee
    assert (guarantee and guarantee.epsilon) == epsilon


@pytest.mark.parametrize(
    ("run", "epsilon", "flaws"),
    [
        ({"updates": 2}, 1, []),
        (
            {"updates": 3},
            None,
            ["Epsilon 1 does not hold: a speaker sends 3 updates in this audit."],
        ),
        (
            {"broken_sum": "lost-share"},
            None,
            [
                "Epsilon 1 does not hold: clients failed, so an aggregate lacked their share "
                "of the noise."
            ],
        ),
        ({"fakes_devices": True, "broken_sum": "speaker-twice"}, epsilon_of(2 / 3.7306), []),
    ],
)
def test_a_proof_holds_only_for_what_was_run(run, epsilon, flaws):
    proof = parse_defenses("distributed-dp:epsilon=1,cohort=4,updates=2").proof(**run)
    assert proof.void == flaws
    assert (proof.guarantee and proof.guarantee.epsilon) == pytest.approx(epsilon, abs=1e-3)


@pytest.mark.parametrize(("epsilon", "delta"), [(0.001, 1e-15), (0.001, 0.5), (1e9, 1e-5)])
def test_fake_devices_leave_one_share_of_the_noise(epsilon, delta):
    defenses = parse_defenses(
        f"distributed-dp:epsilon={epsilon},delta={delta},norm=0.5,cohort=9999"
    )
    alone = defenses.proof(fakes_devices=True).guarantee
    assert alone.separation == pytest.approx(1 / defenses.privacy.deviation, rel=1e-3)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("distributed-dp:epsilon=1,cohort=4+topk", "topk alters each share"),
        ("", "names no defense"),
        ("none", "names no defense"),
    ],
)
def test_a_mod_refuses_a_spec_that_would_not_do_what_it_seems_to(spec, cause):
    with pytest.raises(fedasr.InputError, match=cause):
        fedasr.defense_mod(spec)


@pytest.mark.parametrize("size", [1e20, 1e30, 3e38])
def test_clipping_holds_for_an_update_of_any_size(size):
    for limit in np.geomspace(1e-8, 1e-4, 50):
        assert length(clipped({"w": torch.full((4,), size)}, limit)) <= limit * (1 + 1e-6)


def test_a_client_with_ten_times_the_data_keeps_its_epsilon_under_fedavg():
    """The clients of this app claim from 7 to 70 examples."""
    spec = "distributed-dp:epsilon=1,cohort=10"
    grid = fleet(stepping_app(fedasr.secure_mod(spec, allow=["num-examples"])), 10)
    start = record(w=np.zeros(100_000, "f4"))
    mean = fedasr.SecureAggregation(FedAvg(), spec).start(grid, start, num_rounds=1).arrays
    assert epsilon_of(2 / 10 / mean["w"].numpy().std()) == pytest.approx(1, abs=0.02)


def test_a_mod_defends_differences_when_told_and_withholds_them_when_not():
    before, difference = {"w": torch.linspace(1, 2, 100)}, {"w": torch.linspace(-1, 1, 100) / 100}
    told = through_mod(
        fedasr.defense_mod("clip:norm=0.01", sends="differences"), before, difference
    )
    assert weights_in(told)["w"].norm().item() == pytest.approx(0.01)
    assert "sends=" in through_mod(fedasr.defense_mod("clip"), before, difference).error.reason
