import pytest
import torch

from fedasr.defenses.guard import Guard, largest_drift
from fedasr.errors import InputError
from fedasr.hardware.machine import Hardware
from fedasr.models.families import open_model
from fedasr.models.weights import trainable_weights, weights_of
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from tests.speech import voice

SPEECH = [(voice("public"), "red green")]


@pytest.fixture
def shipped():
    return {"frozen": torch.ones(3), "matrix": torch.full((100, 100), 0.1), "bias": torch.zeros(4)}


@pytest.fixture
def guard(shipped):
    return Guard(shipped, {"matrix", "bias"})


def test_drift_is_that_of_the_most_changed_row_column_or_value():
    ones, changed = torch.ones(4, 16), torch.ones(4, 16)
    changed[0, 0] = 3
    # The column's mean square is 2^2 / 4, and the row's only 2^2 / 16.
    assert largest_drift(ones, changed) == largest_drift(ones.T, changed.T) == 1
    assert largest_drift(torch.full((9,), 4.0), torch.tensor([5.0] + 8 * [4.0])) == 0.25
    assert largest_drift(torch.zeros(2, 2), torch.full((2, 2), 0.01)) == pytest.approx(0.5)


def test_a_frozen_weight_must_not_change_at_all(guard, shipped):
    assert guard.refusal(shipped) is None
    assert "frozen" in guard.refusal(shipped | {"frozen": torch.ones(3) + 1e-6})


def test_only_frozen_tensors_may_be_left_out(guard, shipped):
    assert guard.refusal({name: shipped[name] for name in ("matrix", "bias")}) is None
    assert "lack bias" in guard.refusal({"matrix": shipped["matrix"]})


@pytest.mark.parametrize(
    "odd",
    [
        {"extra": torch.zeros(1)},
        {"bias": torch.zeros(1)},
        {"bias": torch.tensor([0, 0, 0, torch.nan])},
        {"matrix": torch.full((100, 100), torch.inf)},
    ],
)
def test_malformed_weights_are_refused_by_name(guard, shipped, odd):
    assert guard.refusal(shipped | odd).startswith(next(iter(odd)))


def test_one_silenced_unit_is_refused_though_a_longer_even_move_is_not(guard, shipped):
    silenced = shipped["matrix"].index_fill(1, torch.tensor(7), 0)
    assert "moved" in guard.refusal(shipped | {"matrix": silenced})
    assert guard.refusal(shipped | {"matrix": shipped["matrix"] * 1.3}) is None


def test_small_steps_do_not_add_up_unseen(guard, shipped):
    answers = []
    for _ in range(4):
        shipped["bias"] += 0.2
        answers.append(guard.refusal(shipped) is None)
    assert answers == [True, True, False, False]


@pytest.mark.parametrize("family", ["whisper", "wav2vec2"])
def test_honest_training_with_noise_is_accepted(models, family):
    model = open_model(models[family], "en")
    network = model.load(0)
    guard = Guard(weights_of(network), trainable_weights(network), model, SPEECH)
    private = [model.example(voice(number), "blue gray") for number in range(20)]
    train(model, network, private, LocalTraining(lr=1e-4, steps=20), Hardware("cpu", "fp32"), 0)
    torch.manual_seed(0)
    for tensor in trainable_weights(network).values():
        tensor += 1e-3 * torch.randn_like(tensor)
    state = torch.get_rng_state()
    assert guard.refusal(weights_of(network)) is None
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_that_fails_on_public_speech_is_refused(models):
    model = open_model(models["wav2vec2"], "en")
    weights = weights_of(model.load(0))
    deaf = weights | {"lm_head.bias": 30 * torch.eye(32)[1]}
    assert Guard(weights, weights, drift=100).refusal(deaf) is None
    assert "public speech" in Guard(weights, weights, model, SPEECH, drift=100).refusal(deaf)


def test_a_guard_that_could_not_check_is_not_built(shipped):
    with pytest.raises(InputError, match="both a model and public speech"):
        Guard(shipped, shipped, speech=SPEECH)
    with pytest.raises(InputError, match="adapter"):
        Guard(shipped, {"adapter"})
