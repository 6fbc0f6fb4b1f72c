"""What a first run on a GPU depends on, as far as a pretend one can show it."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from experiments.contracts.model import StandIn
from fedasr.errors import InputError
from fedasr.hardware.machine import Hardware, detect_hardware
from fedasr.models import ctc
from fedasr.models.families import open_model
from fedasr.statistics.wer import transcripts
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from tests import tiny
from tests.gpu import pretend_gpu
from tests.speech import voice

GPU = Hardware("cuda", "fp32")


@pytest.mark.parametrize(
    ("card", "built", "device"),
    [
        ((7, 0), "sm_75 sm_80 sm_120 compute_120", "cpu"),
        ((8, 9), "sm_75 sm_86 sm_90a", "cuda"),
        ((8, 0), "sm_75 sm_86", "cpu"),
        ((12, 0), "sm_86 sm_90", "cpu"),
        ((12, 0), "sm_90 compute_90", "cuda"),
        ((12, 1), "sm_90 sm_120", "cuda"),
        ((9, 4), "gfx942", "cuda"),
    ],
)
def test_a_card_is_used_only_if_pytorch_has_code_for_it(card, built, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    assert detect_hardware("fp32").device == device
    if device == "cpu":
        with pytest.raises(InputError, match="built for"):
            detect_hardware("fp32", "cuda")


@pytest.mark.parametrize("family", ["wav2vec2", "whisper"])
def test_cudnn_neither_rounds_to_tf32_nor_plans_attention(models, family):
    """Outside of training and decoding, the caller's settings are as they were."""
    model = open_model(models[family])
    network, example = model.load(0), model.example(voice("a"), "a")
    with pretend_gpu() as gpu:
        train(model, network.to("cuda"), [example], LocalTraining(), GPU, 0)
        transcripts(network, model, [voice("a")], GPU)
        assert not {"tf32", "plans"} & set(+gpu.spent())
        model.loss(network, {name: tensor.to("cuda") for name, tensor in example.items()})
        assert {"tf32", "plans"} <= set(+gpu.spent())


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_network_trains_in_eval_mode(kind):
    class Recurrent(StandIn):
        def loss(self, network, example):
            return network(example["samples"].view(-1, 960))[0].square().sum()

    model, network = Recurrent(), kind(960, 2)
    example, start = model.example(voice("a"), "a"), network.bias_ih_l0.detach().clone()
    with pretend_gpu():
        train(model, network.to("cuda"), [example], LocalTraining(mode="eval"), GPU, 0)
    assert not network.bias_ih_l0.equal(start)


@pytest.mark.parametrize(("precision", "is_recomputed"), [("fp32", True), ("bf16", False)])
def test_bfloat16_keeps_twice_the_length_whole(models, monkeypatch, precision, is_recomputed):
    model, recomputed = open_model(models["wav2vec2"]), []
    samples = np.resize(voice("a"), 20 * model.sample_rate)
    monkeypatch.setattr(ctc, "recomputing", lambda network: recomputed.append(1) or nullcontext())
    scoring, hardware = LocalTraining(steps=0, mode="eval"), Hardware("cpu", precision)
    train(model, model.load(0), [model.example(samples, "a")], scoring, hardware, 0)
    assert bool(recomputed) == is_recomputed


def test_relative_positions_of_a_long_recording_are_recomputed(tmp_path, monkeypatch):
    model, recomputed = open_model(tiny.save_w2v_bert(tmp_path)), []
    network, example = model.load(0), model.example(voice("a"), "a")
    monkeypatch.setattr(ctc, "_SECONDS_KEPT_WHOLE", 0)
    monkeypatch.setattr(
        "fedasr.models.lean._recomputed",
        lambda forward, *args, **kwargs: recomputed.append(1) or forward(*args, **kwargs),
    )
    with pretend_gpu():
        train(model, network.to("cuda"), [example], LocalTraining(mode="eval"), GPU, 0)
    assert len(recomputed) == model.config.num_hidden_layers
