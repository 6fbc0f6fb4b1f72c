"""What every `Model` must do."""

from contextlib import suppress

import pytest

import fedasr
from fedasr.errors import UnusableUtterance
from fedasr.hardware.machine import Hardware
from fedasr.models.families import FAMILIES, open_model
from fedasr.models.layout import FRONT_END
from fedasr.models.weights import all_finite, hash_weights, shapes_of, weights_of
from fedasr.training.loop import train
from fedasr.training.recipe import Recipe
from tests import tiny
from tests.speech import voice

OWN = "my_model:TinyConformer"
NAMES = ["wav2vec2", "hubert", "whisper", "w2v_bert", "parakeet", "moonshine", OWN]


@pytest.fixture(scope="module")
def every(models, tmp_path_factory):
    more = {}
    for name in NAMES[3:-1]:
        # In older transformers, Parakeet needs librosa.
        with suppress(ImportError):
            more[name] = getattr(tiny, f"save_{name}")(tmp_path_factory.mktemp(name))
    return models | more | {OWN: OWN}


@pytest.fixture(params=NAMES)
def model(request, every, example_plugins):
    return open_model(every.get(request.param) or pytest.skip("a library of its is not installed"))


def test_it_covers_every_family(every):
    assert {type(open_model(name)) for name in every.values() if name != OWN} == set(FAMILIES)


def test_it_keeps_the_public_contract(model):
    fedasr.check_model(model.name)


def test_its_layout_is_that_of_its_network(model):
    network, layout = model.load(0), model.layout
    assert list(layout.shapes.items()) == list(shapes_of(weights_of(network)).items())
    assert layout.state_shapes == shapes_of(network.state_dict())
    kind = "layer" if model.name == OWN else "encoder"
    assert {FRONT_END, f"{kind} 1", f"{kind} 2"} <= set(map(layout.layer_of, layout.shapes))
    assert FRONT_END in map(layout.layer_of, layout.front_end)
    assert any(layout.is_deep(*tensor) for tensor in layout.shapes.items())
    assert sum(map(layout.is_output, layout.shapes)) == 1
    assert all(layout.own_name(f"module.{name}") == name for name in layout.shapes)


def test_it_refuses_an_empty_transcript(model):
    with pytest.raises(UnusableUtterance):
        model.labels(" ", seconds=1)


@pytest.mark.parametrize("seconds", [0.1, 0.6])
def test_it_trains_with_dropout_and_in_bfloat16(model, seconds):
    network, example = model.load(0), model.example(voice("a", seconds=seconds), "a")
    start = hash_weights(weights_of(network))
    train(model, network, [example], Recipe(), Hardware("cpu", "bf16"), 0)
    assert hash_weights(weights_of(network)) != start
    assert all_finite(weights_of(network).values())


def test_a_recordings_transcript_does_not_depend_on_its_batch(model):
    network, recordings = model.load(0).eval(), [voice("a"), voice("b", 900, seconds=1.5)]
    alone = [model.transcribe(network, [samples])[0] for samples in recordings]
    assert model.transcribe(network, recordings) == alone
    assert any(alone)


def test_it_transcribes_in_bfloat16(model):
    with Hardware("cpu", "bf16").autocast():
        assert any(model.transcribe(model.load(0).eval(), [voice("a")]))


def test_its_settings_tell_it_from_other_models(every, example_plugins):
    opened = list(map(open_model, every.values()))
    for model in opened:
        assert [other for other in opened if other.trains_like(model)] == [model]
        assert open_model(model.name).settings_digest == model.settings_digest
