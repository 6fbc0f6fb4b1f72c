"""The stated share of dropouts is survived, by a seeded simulation of who holds whose shares."""

import numpy as np
import pytest

import fedasr
from fedasr.defenses.deployment import Deployment
from fedasr.defenses.specs import parse_defenses
from fedasr.flower.secure_sum import Terms

DEVICES, ROUNDS = 500, 2000


def survived(ring, lost, size, threshold):
    """The share of rounds in which each run of `size` devices on the ring keeps the threshold."""
    alive = np.random.default_rng(0).permuted(np.tile(np.arange(ring) >= lost, (ROUNDS, 1)), axis=1)
    running = np.hstack([np.zeros((ROUNDS, 1)), alive, alive]).cumsum(axis=1)
    return ((running[:, size:] - running[:, :-size]).min(axis=1) >= threshold).mean()


def spec(dropouts, colluding=0):
    sizes = {"devices": 5000, "per_round": DEVICES, "rounds": 200}
    cohort = Deployment(**sizes, dropouts=dropouts, colluding=colluding).cohort
    return f"distributed-dp:epsilon=3,cohort={cohort}"


def test_a_threshold_of_nine_tenths_in_each_neighborhood_would_halt_every_round():
    assert survived(DEVICES, 50, 101, 91) < 0.01


@pytest.mark.parametrize("dropouts", [0, 0.02, 0.1, 0.3, 0.45])
@pytest.mark.parametrize("early", [0, 0.5, 1])
def test_the_secure_sum_survives_the_stated_share(dropouts, early):
    """Devices that are lost at setup never get on the ring. All later losses count alike."""
    terms, lost = Terms.of(parse_defenses(spec(dropouts))), round(dropouts * DEVICES)
    ring = DEVICES - round(early * lost)
    size, threshold = terms.neighborhood(ring)
    assert DEVICES - lost >= terms.quorum(ring) >= terms.cohort
    assert size < 2 * threshold
    assert size == 101 or dropouts >= 0.3
    assert survived(ring, lost - (DEVICES - ring), size, threshold) >= 0.99


@pytest.mark.parametrize("dropouts", [0, 0.02, 0.1, 0.3])
@pytest.mark.parametrize("room", [0, 0.05, 0.2])
def test_the_legacy_settings_survive_the_stated_share(dropouts, room):
    """Flower lays its ring before setup, so the stage of a loss does not matter."""
    text = spec(dropouts, room)
    settings = fedasr.secagg_settings(text, per_round=DEVICES, dropouts=dropouts)
    size = DEVICES if settings["num_shares"] == 1 else settings["num_shares"]
    threshold = round(settings["reconstruction_threshold"] * size)
    assert DEVICES * threshold / size >= parse_defenses(text).privacy.cohort
    assert size == 101 or room < 0.2
    assert survived(DEVICES, round(dropouts * DEVICES), size, threshold) >= 0.99
