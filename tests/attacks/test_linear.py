import math

import numpy as np
import pytest
import torch

import fedasr
from attacks.activations import Cross, looks_like_noise
from attacks.catalog import ATTACKS, choose_attacks
from attacks.classifier import ShadowRows
from attacks.fitting import Observations, fit_attacks
from attacks.linear import Linear, unpacked
from attacks.ridge import LinearRidge
from fedasr.models.layout import Layout
from fedasr.statistics.permutations import PermutationTest
from fedasr.statistics.splits import draw_cohorts, k_fold
from fedasr.statistics.verdict import Evidence
from fedasr.storage.store import Features, stream_features


def featurized(attack, delta):
    delta = torch.as_tensor(delta, dtype=torch.float32)
    return attack.featurize(fedasr.TensorUpdate("w", 0 * delta, delta, True)).numpy()


def cosine(one, other):
    one, other = one.astype(float), other.astype(float)
    return one @ other / np.linalg.norm(one) / np.linalg.norm(other)


def test_auto_keeps_the_members_that_attack_files_name():
    assert ATTACKS["auto"] == ("channels.1", "vectors.1", "signs.1", "deep-signs.1")


@pytest.mark.parametrize("size", [1, 320, 1001, 400_000])
def test_signs_and_zeros_come_back_exactly_in_the_stated_space(size):
    steps = np.random.default_rng(0).integers(-1, 2, size) / 1024
    packed = featurized(Linear(), steps)
    assert packed.nbytes == 66 * math.ceil(size / 320)
    np.testing.assert_array_equal(unpacked(packed[None])[0, :size], steps)


def test_rounding_lets_gaussian_noise_count_a_ninth_more():
    noise = np.random.default_rng(0).standard_normal(320_000)
    assert 1 / cosine(unpacked(featurized(Linear(), noise)[None])[0], noise) == pytest.approx(
        1.11, abs=0.01
    )


def test_streamed_rows_have_the_cosines_of_the_tensors_that_all_updates_share(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("attacks.linear._BYTES_AT_ONCE", 1000)
    updates = np.random.default_rng(0).choice([-1.0, 1.0, 1.0], (4, 3, 3200))
    updates[3] = 0
    for number, tensors in enumerate(updates):
        parts = {n: featurized(Linear(), t) for n, t in zip("abc", tensors, strict=True)}
        if number == 1:
            del parts["a"]
        widths = {name: len(part) for name, part in parts.items()}
        Features(np.concatenate(list(parts.values()))[None], widths).save(tmp_path / str(number))
    rows = Linear().load([tmp_path / str(n) for n in range(4)]).values
    shared = updates[:, 1:].reshape(4, -1)
    np.testing.assert_allclose(rows @ rows.T, shared @ shared.T / 6400, atol=1e-6)


def test_inner_products_serve_any_order_until_a_file_changes(tmp_path, monkeypatch):
    updates, streams = np.random.default_rng(0).choice([-1.0, 1.0], (4, 320)), []
    monkeypatch.setattr(
        "attacks.linear.stream_features", lambda *a: streams.append(a) or stream_features(*a)
    )

    def check(order):
        for number in order:
            packed = featurized(Linear(), updates[number])
            Features(packed[None], {"w": len(packed)}).save(tmp_path / str(number))
        rows = Linear().load([tmp_path / str(number) for number in order]).values
        np.testing.assert_allclose(rows @ rows.T, np.inner(*[updates[order]] * 2) / 320, atol=1e-6)
        return len(streams)

    assert (check([0, 1, 2, 3]), check([2, 0, 3, 1])) == (1, 1)
    updates[2] *= -1
    assert check([0, 1, 2, 3]) == 2


def test_clean_shadows_read_targets_whose_noise_is_thirty_times_their_length():
    rng, labels, size = np.random.default_rng(0), np.arange(60) % 2, 40_000
    common, leaning = rng.standard_normal((2, size))
    # One class is nearer the common direction, which a fixed threshold would trip over.
    shadows, targets = rng.standard_normal((2, 60, size)) + common + labels[:, None] * leaning
    targets += 45 * rng.standard_normal(targets.shape)
    sides = [Features(values, {"w": size}) for values in (shadows, targets)]
    scorer = LinearRidge().prepare(ShadowRows.of(sides[0], np.arange(60)), sides[1])
    assert np.mean(scorer(np.eye(2)[labels][None])[0].argmax(1) == labels) > 0.95


def test_cross_points_the_same_way_under_noise_that_shows_as_noise():
    rng = np.random.default_rng(0)
    gradient = rng.standard_normal((20_000, 2)) @ rng.standard_normal((2, 12))
    noisy = gradient + 4 * gradient.std() * rng.standard_normal(gradient.shape)
    assert cosine(featurized(Cross(), gradient), featurized(Cross(), noisy)) > 0.98
    drowned = gradient + 100 * rng.standard_normal(gradient.shape)
    assert [looks_like_noise(torch.from_numpy(d)) for d in (gradient, drowned)] == [False, True]


def test_the_sums_that_a_speaker_was_part_of_add_up_over_rounds():
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    updates = rng.standard_normal((60, 200)) + 1 + np.outer(labels, rng.standard_normal(200))
    split = k_fold(labels, np.arange(60).astype(str), 3, 0)
    test = PermutationTest(split, labels, ("a", "b"), 1, 0)
    singles = [(sample, str(sample)) for sample in range(60)]

    def load(keys, id_):
        means = [updates[list(map(int, key.split()))].mean(0) for key in keys]
        return Features(np.array(means), {"w": 200})

    def accuracy(rounds):
        seen = [
            Observations([(i, " ".join(map(str, c))) for c in cohorts for i in c], [singles], False)
            for cohorts in (draw_cohorts(split, 8, 0, number) for number in range(rounds))
        ]
        attackers = fit_attacks(choose_attacks(["linear"]), seen, load, Layout(), test)
        return test.run(attackers, Evidence(0, 0, (), ()))["linear"].balanced_accuracy

    assert accuracy(1) < 0.7 < accuracy(10) < 0.95 < accuracy(40)
