import sys
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

from experiments import doctor
from fedasr.hardware.machine import Hardware
from tests.gpu import pretend_gpu

SMALL = {
    "Wav2Vec2": partial(
        doctor.save_wav2vec2_base,
        **{"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 64},
        conv_dim=(16,) * 7,
    ),
    "Whisper": partial(
        doctor.save_whisper_tiny,
        **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 1 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
        **{"d_model": 16, "vocab_size": 259},
    ),
}


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(doctor, "MODELS", SMALL)
    monkeypatch.setattr(doctor, "_SECONDS_TIMED", 0)


def test_it_compares_and_times_each_model(run):
    done = run("doctor", device="cpu", precision="fp32")
    assert (done.code, done.text.count("cosine of a layer 1.0000")) == (0, 2), done.text
    assert done.text.count("updates a second") == 2


def test_a_device_that_trains_otherwise_is_a_fault(run, monkeypatch):
    train = doctor.train

    def faulty(model, network, examples, training, hardware, seed):
        if hardware.precision == "bf16":
            examples = [{**examples[0], "labels": examples[0]["labels"] * 0 + 7}]
        return train(model, network, examples, training, hardware, seed)

    monkeypatch.setattr(doctor, "train", faulty)
    monkeypatch.setattr(
        doctor, "MODELS", {"Wav2Vec2": SMALL["Wav2Vec2"], "Broken": lambda _: 1 / 0}
    )
    done = run("doctor", device="cpu", precision="bf16")
    assert (done.code, done.text.count("FAULT")) == (1, 2), done.text


def test_each_timed_update_has_another_length(run, monkeypatch):
    train, lengths = doctor.train, []

    def noting(model, network, examples, training, *rest):
        if training.mode == "train":
            lengths.append(examples[0]["input_values"].shape[1])
        return train(model, network, examples, training, *rest)

    monkeypatch.setattr(doctor, "train", noting)
    monkeypatch.setattr(doctor, "MODELS", {"Wav2Vec2": SMALL["Wav2Vec2"]})
    assert run("doctor", device="cpu").code == 0
    assert len(set(lengths)) == len(lengths) == 2


def test_rounding_to_tf32_and_an_lstm_that_cannot_train_are_faults(monkeypatch):
    def faults():
        with pretend_gpu():
            return {f.subject for f in doctor._kernels(Hardware("cuda", "fp32")) if f.is_fault}

    def in_tf32(layer, signal, weight, bias):
        if signal.is_cuda:
            signal = signal.half().float()
        return torch.conv1d(signal, weight, bias)

    assert faults() == set()
    monkeypatch.setattr(Hardware, "kernels", lambda *_: nullcontext())
    monkeypatch.setattr(torch.nn.Conv1d, "_conv_forward", in_tf32)
    assert faults() == {"convolution", "LSTM"}


def test_it_and_the_attacks_import_without_flower_ray_or_an_audio_library():
    with patch.dict(sys.modules):
        for name in list(sys.modules):
            package = name.partition(".")[0]
            if package in ("flwr", "ray", "soundfile", "av"):
                sys.modules[name] = None
            elif package in ("fedasr", "attacks", "clients", "server", "experiments"):
                del sys.modules[name]
        sys.modules.update(dict.fromkeys(["flwr", "ray", "soundfile", "av"]))
        assert import_module("experiments.cli").main
        assert import_module("experiments.doctor") is not doctor
        for name in ("fedasr.training.loop", "fedasr.models.families", "attacks.catalog"):
            import_module(name)
