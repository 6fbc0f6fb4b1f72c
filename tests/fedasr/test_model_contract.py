"""What every `Model` must do."""

from contextlib import suppress

import pytest
import torch

import fedasr
from fedasr.errors import UnusableUtterance
from fedasr.hardware.machine import Hardware
from fedasr.models import ctc, lean
from fedasr.models.families import FAMILIES, open_model
from fedasr.models.layout import FRONT_END
from fedasr.models.weights import all_finite, hash_weights, shapes_of, trainable_weights, weights_of
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import seeded, train
from tests import tiny
from tests.speech import voice

OWN = "my_model:TinyConformer"
NAMES = ["wav2vec2", "hubert", "whisper", "w2v_bert", "parakeet", "moonshine", OWN]
RELATIVES = ["wav2vec2-conformer", "wavlm", "data2vec-audio", "unispeech-sat"]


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


def test_it_trains_on_a_tenth_of_a_second_with_dropout_and_in_bfloat16(model):
    network, example = model.load(0), model.example(voice("a", seconds=0.1), "a")
    start = hash_weights(weights_of(network))
    train(model, network, [example], LocalTraining(), Hardware("cpu", "bf16"), 0)
    assert hash_weights(weights_of(network)) != start
    assert all_finite(weights_of(network).values())


def without_dropout(config):
    """That of attention is all but zero, so that it still takes the way of training."""
    for name in config.to_dict():
        if "drop" in name:
            setattr(config, name, 1e-9 if name == "attention_dropout" else 0.0)
    for name in config.sub_configs:
        without_dropout(getattr(config, name))


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("name", [*NAMES[:-1], *RELATIVES])
def test_in_train_mode_it_has_the_stock_loss_and_gradients(
    name, is_long, every, tmp_path, monkeypatch
):
    folder = tiny.save_ctc(tmp_path, name) if name in RELATIVES else every.get(name)
    model = open_model(folder or pytest.skip("a library of its is not installed"))
    without_dropout(model.config)
    if name == "moonshine":
        model.config.pad_token_id = 0
    if is_long:
        monkeypatch.setattr(ctc, "_SECONDS_KEPT_WHOLE", 0)
        monkeypatch.setattr(lean, "_LONG", 0)
    ours, stock = model.load(0), model.load(0, stock=True).train()
    # Fresh weights are so small that attention is even, whatever is added to its scores.
    with seeded(0, cpu := Hardware("cpu", "fp32")):
        for own, other in zip(weights_of(ours).values(), weights_of(stock).values(), strict=True):
            other.copy_(own.add_(0.1 * torch.randn_like(own)))
    example, trained = model.example(voice("a"), "a"), trainable_weights(ours)
    loss = train(model, ours, [example], LocalTraining("sgd", lr=1.0), cpu, 0)
    with seeded(0, cpu):
        (expected := stock(**example).loss).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for key, after in trained.items():
        before = stock.get_parameter(key)
        gradient = torch.zeros_like(before) if before.grad is None else before.grad
        assert (before - after - gradient).norm() <= 1e-3 * gradient.norm() + 1e-4, key


def test_a_transcript_does_not_depend_on_its_batch_and_is_also_made_in_bfloat16(model):
    network, recordings = model.load(0).eval(), [voice("a"), voice("b", 900, seconds=1.5)]
    alone = [model.transcribe(network, [samples])[0] for samples in recordings]
    assert model.transcribe(network, recordings) == alone
    assert any(alone)
    with Hardware("cpu", "bf16").autocast():
        assert any(model.transcribe(network, recordings[:1]))


def test_its_settings_tell_it_from_other_models(every, example_plugins):
    opened = list(map(open_model, every.values()))
    for model in opened:
        assert [other for other in opened if other.trains_like(model)] == [model]
        assert open_model(model.name).settings_digest == model.settings_digest
