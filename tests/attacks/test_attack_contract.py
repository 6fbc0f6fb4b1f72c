"""What every attack must do, built in or a user's own."""

import numpy as np
import pytest
import torch

from attacks.catalog import ATTACKS, choose_attacks
from attacks.extraction import extract_features
from attacks.fitting import Observations, fit_attacks
from fedasr.models.families import open_model
from fedasr.models.weights import hash_weights, weights_of
from fedasr.questions.attribute import AttributeQuestion
from fedasr.questions.labels import Labeling
from fedasr.statistics.permutations import score
from fedasr.statistics.splits import k_fold

pytestmark = pytest.mark.parametrize("name", [*ATTACKS, "my_attack:RowNorms"])
LABELS = np.arange(24) % 2


@pytest.fixture
def attack(name, example_plugins):
    return choose_attacks([name])


@pytest.fixture(params=["wav2vec2", "whisper"])
def start(request, models):
    model = open_model(models[request.param])
    return model.layout, weights_of(model.load(0))


def moved(before, seed, share=0.0):
    """A random step, of which a share is the same for all."""
    own, common = (torch.Generator().manual_seed(n) for n in (seed + 1, 0))

    def step(shape):
        return torch.randn(shape, generator=own) + share * torch.randn(shape, generator=common)

    return {name: tensor + 0.01 * step(tensor.shape) for name, tensor in before.items()}


@pytest.fixture
def fitted(name, attack, start, tmp_path):
    """On updates of which those of class 1 lean one way."""
    layout, before = start
    for sample, label in enumerate(LABELS):
        after = moved(before, sample, share=5.0 * label)
        update = extract_features(attack.featurizers, layout, before, after)
        for id_, features in update.features.items():
            features.save(tmp_path / str(sample) / id_)

    def load(keys, id_):
        return attack.load([tmp_path / key / id_ for key in keys], id_)

    split = k_fold(LABELS, np.arange(24).astype(str), 3, 0)
    question = AttributeQuestion(Labeling("side", "side", ("a", "b")), LABELS, split, 999, 0)
    rows = [(sample, str(sample)) for sample in range(24)]
    return question, fit_attacks(attack, [Observations(rows, [rows])], load, layout, question)[name]


def test_its_features_repeat_and_leave_the_update_alone(attack, start):
    layout, before = start
    after = moved(before, 0)
    hashes = hash_weights(before), hash_weights(after)
    first, again = (extract_features(attack.featurizers, layout, before, after) for _ in range(2))
    assert (hash_weights(before), hash_weights(after)) == hashes
    for id_, features in first.features.items():
        assert features.values.any()
        np.testing.assert_array_equal(features.values, again.features[id_].values)


def test_a_missing_tensor_keeps_its_columns_and_is_no_evidence(name, attack, start):
    layout, before = start
    whole, none = (
        extract_features(attack.featurizers, layout, before, after).features
        for after in (moved(before, 0), {})
    )
    for id_, features in none.items():
        assert features.widths == whole[id_].widths
        assert name == "centroid" or not features.values.any()


def test_it_finds_a_planted_difference(fitted):
    question, attacker = fitted
    assert question.accuracy(question.split, attacker.scorers) > 0.85


def test_a_targets_label_does_not_move_its_score(fitted):
    question, attacker = fitted
    targets, flipped = question.split.folds[0].targets, LABELS.copy()
    flipped[targets] = 1 - flipped[targets]
    scores = score(question.split, attacker.scorers, np.stack([LABELS, flipped]))
    np.testing.assert_allclose(*scores[:, : len(targets)], atol=1e-9)
    assert not np.allclose(*scores[:, len(targets) :], atol=0)
