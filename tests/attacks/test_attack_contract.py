"""What every attack must do, built in or a user's own."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fedasr
from attacks.catalog import ATTACKS, choose_attacks
from attacks.featurizer import extract_features
from fedasr.capture import Entry
from fedasr.models.families import open_model
from fedasr.models.weights import weights_of
from fedasr.planning.plan import Plan
from fedasr.statistics.splits import k_fold
from server.evaluation import evaluate
from server.questions.attribute import AttributeQuestion
from tests import made_up

LABELS = np.arange(24) % 2
EVERY = [*ATTACKS, "my_attack:RowNorms"]


@pytest.fixture(params=["wav2vec2", "whisper"])
def model(request, shallow_models):
    return open_model(shallow_models[request.param])


def moved(before, seed, share):
    """A random step, of which a share is the same for all."""
    own, common = (torch.Generator().manual_seed(n) for n in (seed + 1, 0))

    def step(shape):
        return torch.randn(shape, generator=own) + share * torch.randn(shape, generator=common)

    return {name: tensor + 0.01 * step(tensor.shape) for name, tensor in before.items()}


def test_each_keeps_the_public_contract(model, example_plugins):
    fedasr.check_attack(EVERY, model=model.name)


def test_a_missing_tensor_is_no_evidence(model, example_plugins):
    attacks, before = choose_attacks(EVERY), weights_of(model.load(0))
    features = extract_features(attacks.featurizers, model.layout, before, {}).features
    assert [id_ for id_, each in features.items() if each.values.any()] == ["centroid.1"]


def test_an_audit_finds_a_planted_difference_and_a_targets_label_does_not_move_its_score(
    shallow_models, tmp_path, example_plugins
):
    model = open_model(shallow_models["wav2vec2"])
    attacks, before = choose_attacks(EVERY), weights_of(model.load(0))
    for sample, label in enumerate(LABELS):
        after = moved(before, sample, share=5.0 * label)
        update = extract_features(attacks.featurizers, model.layout, before, after)
        for id_, features in update.features.items():
            features.save(tmp_path / str(sample) / id_)

    entries = [Entry(key=str(sample), round=1, senders=[sample]) for sample in range(24)]
    load = attacks.loader(lambda key, id_: tmp_path / key / id_)
    capture = replace(made_up.capture_of(entries, {}), load=load, layout=model.layout)
    split = k_fold(LABELS, np.arange(24).astype(str), 3, 0)

    def answer(labels):
        named = {str(n): made_up.GENDER.classes[label] for n, label in enumerate(labels)}
        plan = Plan(labels=named, labeling=made_up.GENDER, samples=(), split=split)
        return evaluate(capture, plan, AttributeQuestion(attacks, permutations=19))

    targets, flipped = split.folds[0].targets, LABELS.copy()
    flipped[targets] = 1 - flipped[targets]
    true, false = answer(LABELS), answer(flipped)
    for name in EVERY:
        assert true.result.attacks[name].balanced_accuracy > 0.85, name
        tables = (each.predictions.rows for each in (true, false))
        scores = np.array([[row[-1] for row in rows if row[4] == name] for rows in tables])
        np.testing.assert_allclose(*scores[:, : len(targets)], atol=1e-9, err_msg=name)
        assert not np.allclose(*scores[:, len(targets) :], atol=0), name
