import numpy as np
import pytest
import torch

from attacks.catalog import choose_attacks
from attacks.centroid import NearestCentroid, equation_1, summarize
from attacks.classifier import ShadowRows
from attacks.featurizer import BadUpdate, extract_features, tensor_update
from attacks.live.replies import ReplyReader
from attacks.ridge import BalancedRidge, cosines, products_by_layer
from fedasr.models.families import open_model
from fedasr.models.layout import Layout
from fedasr.models.weights import weights_of
from fedasr.storage.store import Features

FEATURIZERS = choose_attacks([]).featurizers


@pytest.fixture
def model(models):
    checkpoint = open_model(models["wav2vec2"])
    before, generator = weights_of(checkpoint.load(0)), torch.Generator().manual_seed(0)
    # Gains of one and biases of zero would be told apart by nothing but their names.
    before = {n: t + torch.randn(t.shape, generator=generator) for n, t in before.items()}
    after = {n: t + 0.01 * torch.randn(t.shape, generator=generator) for n, t in before.items()}
    return checkpoint.layout, before, after


def predicted(classifier, shadows, labels, targets):
    shadows, targets = (Features(v, {"all": v.shape[1]}) for v in (shadows, targets))
    scorer = classifier.prepare(ShadowRows.of(shadows, np.arange(len(labels))), targets)
    return scorer(np.eye(2)[labels][None])[0].argmax(1)


def test_equation_1_matches_a_case_worked_by_hand():
    # |z| = 5. To (3, 0): 4 / (5 * 3). To (6, 8): 5 / (5 * 10), so the farther centroid wins.
    z, centroids = np.array([[3.0, 4.0]]), np.array([[3.0, 0.0], [6.0, 8.0]])
    assert equation_1(z, centroids)[0] == pytest.approx([4 / 15, 1 / 10])
    shadows, near, far = np.array([[2.0, 0], [4, 0], [5, 8], [7, 8]]), 0, 1
    assert predicted(NearestCentroid(), shadows, [near, near, far, far], z) == [far]


def test_the_four_statistics_are_those_of_float64():
    tensor = 1 + 1e-4 * torch.randn(900, 700, generator=torch.Generator().manual_seed(0))
    exact = tensor.double().numpy()
    expected = [exact.mean(), exact.std(), exact.min(), exact.max()]
    assert summarize(tensor[None])[0].numpy() == pytest.approx(expected, rel=1e-6)


def test_ridge_treats_a_small_class_like_a_large_one():
    rng, labels, recalls = np.random.default_rng(0), np.repeat([0, 1], [90, 10]), []
    for _ in range(40):
        shadows, targets = rng.standard_normal((2, 100, 30)) + 0.5 * labels[:, None]
        right = predicted(BalancedRidge(), shadows, labels, targets) == labels
        recalls.append([right[labels == label].mean() for label in (0, 1)])
    large, small = np.mean(recalls, axis=0)
    assert large == pytest.approx(small, abs=0.08)
    assert small > 0.7


def test_the_closed_form_for_held_out_shadows_is_a_true_refit():
    shadows = np.random.default_rng(0).standard_normal((100, 30))
    features, groups = Features(shadows, {"all": 30}), np.arange(100) // 3
    variant = BalancedRidge().variants(ShadowRows.of(features, groups), features, Layout())
    without_first_group = variant(None, np.arange(3, 100)).targets[0][:3]
    closed_form = variant(None, np.arange(100)).held_out[0][:3]
    np.testing.assert_allclose(
        closed_form, np.pad(without_first_group, [(0, 0), (3, 0)]), atol=1e-4
    )


def test_similarities_do_not_depend_on_the_cores(monkeypatch):
    values = np.random.default_rng(0).standard_normal((12, 120_000)).astype(np.float32)
    features, kernels = Features(values, {"layers.0.a": 100_000, "b": 20_000}), []
    for cores in (1, 3):
        monkeypatch.setattr("fedasr.hardware.machine.usable_cores", lambda cores=cores: cores)
        products = products_by_layer(features.rows(range(8)), features.rows([8, 9]), Layout(), True)
        kernels.append(cosines(products[None].numpy(), np.arange(8))[0])
    z = (values[:8] - values[:8].mean(0)) / values[:8].std(0)
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    assert np.array_equal(*kernels)
    assert kernels[0] == pytest.approx(z @ z.T, abs=1e-4)


def test_a_layers_study_equals_an_attack_on_that_layer_alone():
    values = np.random.default_rng(0).standard_normal((20, 12))
    features = Features(values, {"encoder.layers.0.w": 5, "encoder.layers.1.w": 7})
    alone, groups = features.tensors({"encoder.layers.1.w": 7}), np.arange(20)
    variant = BalancedRidge().variants(ShadowRows.of(features, groups), features, Layout())
    study = variant("encoder 2", groups)
    direct = BalancedRidge().prepare(ShadowRows.of(alone, groups), alone)
    np.testing.assert_allclose(study.targets, direct.targets, atol=1e-6)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda t: t[1:], "has shape"),
        (lambda t: t * torch.nan, "not finite"),
        (lambda t: t / 0, "not finite"),
    ],
)
def test_a_damaged_tensor_is_named(model, damage, reason):
    layout, before, after = model
    with pytest.raises(BadUpdate, match=rf"lm_head\.weight.* {reason}"):
        extract_features(
            FEATURIZERS, layout, before, after | {"lm_head.weight": damage(after["lm_head.weight"])}
        )


@pytest.mark.parametrize("at_once", [640, 2**25])
def test_stacks_and_pieces_give_the_features_of_single_tensors(model, monkeypatch, at_once):
    layout, before, after = model
    featurizers = FEATURIZERS | choose_attacks(["label-set"]).featurizers
    tensors = [tensor_update(name, layout, before, after) for name in before]
    expected = {
        id_: {t.name: values for t in tensors if (values := each.featurize(t)) is not None}
        for id_, each in featurizers.items()
    }
    for module in ("fedasr.hardware.machine", "attacks.featurizer"):
        monkeypatch.setattr(f"{module}.values_at_once", lambda _: at_once)
    for id_, found in extract_features(featurizers, layout, before, after).features.items():
        assert list(found.widths.items()) == [(n, len(v)) for n, v in expected[id_].items()]
        values = torch.cat(list(expected[id_].values())).numpy()
        np.testing.assert_allclose(found.values[0], values, rtol=1e-3, atol=1e-5)


def as_list(weights):
    return {str(position): tensor for position, tensor in enumerate(weights.values())}


def wrapped(weights):
    return {
        f"base_model.model.{n}".replace("q_proj.", "q_proj.base_layer."): t
        for n, t in weights.items()
    }


def upper(weights):
    return {n: t for n, t in weights.items() if "feature_" not in n and "layers.0" not in n}


@pytest.mark.parametrize("partial", [dict, upper])
@pytest.mark.parametrize("naming", [dict, as_list, wrapped])
def test_any_naming_of_a_whole_or_partial_update_gives_the_same_features(model, naming, partial):
    layout, before, after = model
    expected = extract_features(FEATURIZERS, layout, before, partial(after))
    reader = ReplyReader(layout, naming(before))
    found = extract_features(
        FEATURIZERS, reader.layout, reader.before, reader.read(naming(partial(after)))[0]
    )
    for id_, features in expected.features.items():
        np.testing.assert_array_equal(found.features[id_].values, features.values)


def test_rounding_to_half_precision_is_not_taken_for_an_update(model):
    layout, before, _ = model
    rounded = {name: tensor.half() for name, tensor in before.items()}
    assert extract_features(FEATURIZERS, layout, before, rounded).moved == 0


def test_a_tied_tensor_and_a_counter_are_not_read(models):
    checkpoint = open_model(models["whisper"])
    state = {**checkpoint.load(0).state_dict(), "counter": torch.tensor(3)}
    assert ReplyReader(checkpoint.layout, state).layout.shapes == checkpoint.layout.shapes
