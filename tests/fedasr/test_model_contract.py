"""What every `Model` must do."""

from itertools import repeat

import pytest
import torch

from fedasr.errors import UnusableUtterance
from fedasr.models.families import FAMILIES, open_model
from fedasr.models.layout import FRONT_END
from fedasr.models.weights import hash_weights, shapes_of, weights_of
from fedasr.training.hardware import Hardware
from fedasr.training.loop import train
from fedasr.training.recipe import Recipe
from tests.speech import voice


@pytest.fixture(params=["wav2vec2", "hubert", "whisper"])
def model(request, models):
    return open_model(models[request.param])


def test_it_covers_every_family(models):
    assert {type(open_model(name)) for name in models.values()} == set(FAMILIES)


def test_each_load_is_a_new_network_with_the_same_weights(model):
    first, state = weights_of(model.load(0)), torch.get_rng_state()
    expected = hash_weights(first)
    for tensor in first.values():
        tensor.add_(1)
    assert hash_weights(weights_of(model.load(0))) == expected
    assert torch.equal(state, torch.get_rng_state())


def test_its_layout_is_that_of_its_network(model):
    network, layout = model.load(0), model.layout
    assert list(layout.shapes.items()) == list(shapes_of(weights_of(network)).items())
    assert layout.state_shapes == shapes_of(network.state_dict())
    assert {layout.layer_of(name) for name in layout.front_end} == {FRONT_END}
    assert {"encoder 1", "encoder 2"} <= set(map(layout.layer_of, layout.shapes))
    assert all(layout.own_name(f"module.{name}") == name for name in layout.shapes)


def test_its_loss_depends_on_the_audio_and_the_text_and_falls_in_training(model):
    network = model.load(0).eval()
    examples = [model.example(voice("a", p), t) for p, t in ((200, "a"), (900, "a"), (200, "b"))]
    losses = [model.loss(network, example).item() for example in examples]
    assert len(set(losses)) == 3
    recipe, cpu = Recipe(lr=1e-3, steps=5, mode="eval"), Hardware("cpu", "fp32")
    train(model, network, repeat(examples[0]), recipe, cpu, 0)
    assert model.loss(network, examples[0]) < losses[0]


def test_it_refuses_an_empty_transcript(model):
    with pytest.raises(UnusableUtterance):
        model.labels(" ", seconds=1)


def test_a_recordings_transcript_does_not_depend_on_its_batch(model):
    network, recordings = model.load(0).eval(), [voice("a"), voice("b", 900, seconds=1.5)]
    alone = [model.transcribe(network, [samples])[0] for samples in recordings]
    assert model.transcribe(network, recordings) == alone
    assert any(alone)


def test_it_transcribes_in_bfloat16(model):
    with Hardware("cpu", "bf16").autocast():
        assert any(model.transcribe(model.load(0).eval(), [voice("a")]))


def test_its_settings_tell_it_from_other_models(model, models):
    alike = [name for name in models.values() if open_model(name).trains_like(model)]
    assert alike == [model.name]
    assert open_model(model.name).settings_digest == model.settings_digest
