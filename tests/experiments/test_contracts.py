"""The contract suites pass sound code of a user's, and name each way in which it can be faulty."""

import numpy as np
import pytest
import torch
from sklearn.dummy import DummyClassifier

import fedasr
from experiments.contracts.model import StandIn
from tests.gpu import pretend_gpu


class Norms:
    def featurize(self, tensor):
        return tensor.delta.norm()

    def classifier(self):
        return None


def altered(base, **methods):
    return type("Faulty", (base,), methods)


def on_update(change):
    def alter_update(self, update, rng):
        return {name: change(delta) for name, delta in update.items()}

    return {"alter_update": alter_update}


def randomized(network):
    network.head.bias.data += np.random.default_rng().random()
    return network


def loss_with_a_cpu_tensor(model, network, example):
    return StandIn.loss(model, network, example) + network.head.bias @ torch.zeros(256)


def test_the_examples_and_a_model_that_cannot_transcribe_pass(example_plugins):
    assert fedasr.check_attack("my_attack:RowNorms") is None
    assert fedasr.check_attack(Norms()) is None
    assert fedasr.check_defense("my_defense:Drop:share=0.9") is None
    assert fedasr.check_model(StandIn) is None


def test_they_pass_on_a_gpu_too(example_plugins):
    with pretend_gpu() as gpu:
        for check, subject in [
            (fedasr.check_attack, "my_attack:RowNorms"),
            (fedasr.check_defense, "my_defense:Drop"),
            (fedasr.check_model, "my_model:TinyConformer"),
        ]:
            check(subject)
            assert gpu.spent()["uploads"]


@pytest.mark.parametrize(
    ("check", "subject"),
    [
        ("attack", altered(Norms, featurize=lambda _, t: np.abs(t.delta.numpy()).sum())),
        ("defense", altered(fedasr.Defense, **on_update(lambda d: d + torch.ones(d.shape)))),
        ("defense", altered(fedasr.Defense, **on_update(lambda d: 2 * d.cpu()))),
        ("model", altered(StandIn, loss=loss_with_a_cpu_tensor)),
    ],
)
def test_code_that_works_only_on_a_cpu_is_named_where_there_is_a_gpu(check, subject):
    with pretend_gpu(), pytest.raises(AssertionError, match=r"that\n- it [a-z ]+ on a gpu: .*$"):
        getattr(fedasr, f"check_{check}")(subject)


@pytest.mark.parametrize(
    ("methods", "breach"),
    [
        ({"featurize": lambda _, t: t.delta.abs_().sum()}, "in place"),
        ({"featurize": lambda _, t: t.delta.norm() + torch.rand(1)}, "two sets"),
        ({"featurize": lambda _, t: None}, "no features"),
        ({"featurize": lambda _, t: t.delta[t.delta > 0]}, "number varies"),
        ({"featurize": lambda _, t: t.delta / t.delta.norm()}, "not finite"),
        ({"classifier": lambda _: DummyClassifier()}, "8 of 16"),
    ],
)
def test_a_faulty_attack_is_named(methods, breach):
    with pytest.raises(AssertionError, match=breach):
        fedasr.check_attack(altered(Norms, **methods))


@pytest.mark.parametrize(
    ("methods", "breach"),
    [
        ({}, "changes nothing"),
        (on_update(lambda delta: delta.mul_(2)), "update in place"),
        (on_update(lambda delta: delta / delta.norm()), "near 0 is not finite"),
        (on_update(lambda delta: delta.double()), "changed the type"),
        (on_update(lambda delta: delta.flatten()), "names or shapes"),
        (on_update(lambda delta: delta + torch.randn_like(delta)), "alter_update gave two"),
        ({"alter_audio": lambda _, x, rate, rng: x + rng.random(len(x))}, "returned float64"),
        ({"alter_audio": lambda _, x, rate, rng: x.__imul__(2)}, "samples in place"),
        ({"alter_model": lambda _, network: randomized(network)}, "alter_model gave two"),
    ],
)
def test_a_faulty_defense_is_named(methods, breach):
    with pytest.raises(AssertionError, match=breach):
        fedasr.check_defense(altered(fedasr.Defense, **methods))


@pytest.mark.parametrize(
    ("methods", "breach"),
    [
        ({"build": lambda self: randomized(StandIn.build(self))}, "two loads differ"),
        ({"decode": lambda _, labels: "?"}, "decode back"),
        ({"inputs": lambda _, samples: {"samples": torch.ones(1, 16_000)}}, "for other audio"),
        ({"loss": lambda *given: StandIn.loss(*given).detach()}, "no weight changed"),
        ({"transcribe": lambda _, network, all_: [str(len(all_))] * len(all_)}, "became"),
    ],
)
def test_a_faulty_model_is_named(methods, breach):
    with pytest.raises(AssertionError, match=breach):
        fedasr.check_model(altered(StandIn, **methods))
