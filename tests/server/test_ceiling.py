"""The bound, checked from both sides."""

import math

import pytest
import torch
from scipy.stats import norm

import fedasr
from fedasr.defenses import after_training
from fedasr.defenses.after_training import LocalDp
from fedasr.defenses.specs import parse_defenses
from fedasr.hardware.machine import Hardware
from fedasr.progress import silent
from server.audit.ceiling import measure_separation

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def cheating(options, pairs):
    few = {"max_per_class": 2, "max_per_speaker": 1}
    return options | few | {"corpus": pairs, "server": "trap"}


@pytest.mark.parametrize("family", ["whisper", "wav2vec2"])
@pytest.mark.parametrize(
    ("optimizer", "terms"),
    [("sgd", "epsilon=1"), ("sgd", "epsilon=8,norm=100"), ("adamw", "epsilon=8,norm=1e-4")],
)
def test_a_server_that_cheats_nearly_reaches_the_bound(
    cheating, shallow_models, family, optimizer, terms
):
    own = {"model": shallow_models[family], "optimizer": optimizer, "defense": f"local-dp:{terms}"}
    result = fedasr.audit(**cheating | own)
    assert result.bound - 0.03 < result.ceiling < result.bound


def test_one_step_of_adam_cannot_fill_a_large_norm(cheating):
    result = fedasr.audit(**cheating, defense="local-dp:epsilon=8,norm=1")
    longest = 1e-5 * math.sqrt(20_000)
    assert 0.5 < result.ceiling < norm.cdf(longest * result.guarantee.separation / 2)


def test_a_tenth_too_little_noise_is_caught(cheating, monkeypatch):
    deviation = LocalDp.deviation.fget
    monkeypatch.setattr(LocalDp, "deviation", property(lambda self: 0.9 * deviation(self)))
    with pytest.raises(fedasr.AuditError, match="The guarantee is false"):
        fedasr.audit(**cheating, optimizer="sgd", defense="local-dp:epsilon=1")


def test_a_small_tensor_without_noise_is_caught(monkeypatch):
    add_noise, defenses = after_training.add_noise, parse_defenses("local-dp:epsilon=1")
    pair = [{"large": torch.zeros(10**5), "small": torch.full((4,), side)} for side in (0.5, -0.5)]

    def separation():
        return measure_separation(defenses, [pair], 0, Hardware("cpu", "fp32"), silent).lower_limit

    assert separation() == pytest.approx(defenses.guarantee.separation, rel=0.02)
    monkeypatch.setattr(
        after_training, "add_noise", lambda u, *rest: add_noise({"": u["large"]}, *rest)
    )
    assert separation() > 1000
