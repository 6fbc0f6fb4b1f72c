from copy import deepcopy
from itertools import repeat
from types import SimpleNamespace

import pytest
import torch

from fedasr.errors import InputError, UnusableUtterance
from fedasr.hardware.machine import Hardware, detect_hardware
from fedasr.models.families import open_model
from fedasr.models.lean import lean_attention
from fedasr.models.weights import RunningMean, hash_weights, weights_of
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import seeded, train
from fedasr.training.task import Failure
from tests.speech import voice

CPU = Hardware("cpu", "fp32")


@pytest.fixture(params=["wav2vec2", "hubert", "whisper"])
def checkpoint(request, models, quick_loading):
    return open_model(models[request.param])


def trained(checkpoint, training, seed=0, hardware=CPU, samples=None):
    network = checkpoint.load(0).to(hardware.device)
    example = checkpoint.example(voice("a") if samples is None else samples, "a")
    train(checkpoint, network, repeat(example), training, hardware, seed)
    return weights_of(network.cpu())


def test_zero_steps_give_a_zero_update(checkpoint):
    start = hash_weights(weights_of(checkpoint.load(0)))
    assert hash_weights(trained(checkpoint, LocalTraining(steps=0))) == start
    assert hash_weights(trained(checkpoint, LocalTraining(steps=1))) != start


def test_the_seed_alone_decides_the_global_model_and_the_update(models):
    checkpoint = open_model(models["wav2vec2"])
    first, again, other = (hash_weights(weights_of(checkpoint.load(seed))) for seed in (0, 0, 1))
    assert first == again != other
    first, again, other = (
        hash_weights(trained(checkpoint, LocalTraining(), seed)) for seed in (0, 0, 1)
    )
    assert first == again != other


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_the_fast_step_is_within_a_thousandth_of_stock_pytorch(checkpoint, optimizer, steps):
    training = LocalTraining(optimizer, 1e-3, steps, "eval")
    network = checkpoint.load(0, stock=True).eval()
    start = deepcopy(weights_of(network))
    trainable = [
        p for name, p in network.named_parameters() if "encoder.embed_positions" not in name
    ]
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer]
    stock = kind(trainable, training.lr, weight_decay=0)
    for _ in range(steps):
        network(**checkpoint.example(voice("a"), "a")).loss.backward()
        stock.step()
        stock.zero_grad()
    ours, theirs = (
        torch.cat([(weights[name] - start[name]).flatten() for name in start])
        for weights in (trained(checkpoint, training), weights_of(network))
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("frames", [20, 450])
def test_lean_attention_is_stock_attention_with_dropout(frames):
    torch.manual_seed(0)
    inputs = [torch.randn(1, 2, frames, 4, requires_grad=True) for _ in range(3)]
    layer = SimpleNamespace(is_causal=False)
    stock = torch.nn.functional.scaled_dot_product_attention(*inputs).transpose(1, 2)
    lean = lean_attention(layer, *inputs, None, dropout=1e-9)[0]
    torch.testing.assert_close(lean, stock, atol=1e-5, rtol=1e-4)
    gradients = [torch.autograd.grad(output.square().sum(), inputs) for output in (lean, stock)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    # With values of one, each output is the share of attention that survived, rescaled.
    kept = lean_attention(layer, *inputs[:2], torch.ones_like(inputs[2]), None, dropout=0.5)[0]
    assert kept.mean().item() == pytest.approx(1, abs=0.1)
    assert kept.std() > 0.02
    # The output is linear in the values, so their gradient sums to it only under the same mask.
    output = lean_attention(layer, *inputs, None, dropout=0.5)[0].sum()
    (gradient,) = torch.autograd.grad(output, inputs[2])
    torch.testing.assert_close((gradient * inputs[2]).sum(), output, atol=1e-3, rtol=1e-3)


def test_training_leaves_the_callers_random_state_alone(models):
    checkpoint = open_model(models["wav2vec2"])
    with seeded(5, CPU):
        expected = torch.rand(1)
    with seeded(5, CPU):
        trained(checkpoint, LocalTraining())
        assert torch.rand(1) == expected


@pytest.mark.parametrize("samples", [voice("a", seconds=0.1), (99 * voice("a")).clip(-1, 1)])
def test_short_and_clipped_audio_trains(checkpoint, samples):
    assert all(
        t.isfinite().all() for t in trained(checkpoint, LocalTraining(), samples=samples).values()
    )


def test_ctc_text_is_spelled_in_the_models_alphabet(models):
    family = open_model(models["wav2vec2"])
    labels = family.labels("Café no. 21, it's 3rd!", seconds=5)
    spelled = family.processor.tokenizer.decode(labels, group_tokens=False)
    assert spelled == "CAFE NO TWENTY ONE IT'S THIRD"


@pytest.mark.parametrize(
    ("model", "text", "reason"),
    [
        ("wav2vec2", "?!", "nothing that the model can spell"),
        ("wav2vec2", "word " * 20, "too long for its audio"),
        ("whisper", " ", "empty"),
        ("whisper", "word " * 20, "over the model's 64 tokens"),
    ],
)
def test_unusable_text_says_why(models, model, text, reason):
    with pytest.raises(UnusableUtterance, match=reason):
        open_model(models[model]).labels(text, seconds=0.5)


def test_the_real_whisper_gets_its_language_and_no_second_start_token():
    family = open_model("openai/whisper-tiny", "de")
    tokens = family.processor.tokenizer.convert_ids_to_tokens(family.labels("Hallo", 1))
    assert tokens[:3] == ["<|de|>", "<|transcribe|>", "<|notimestamps|>"]
    assert tokens[-1] == "<|endoftext|>"


def test_the_running_mean_is_the_weighted_mean():
    mean = RunningMean({"w": torch.tensor([1.0, 1.0])})
    mean.add({"w": torch.tensor([2.0, 1.0])}, 1)
    mean.add({"w": torch.tensor([6.0, 5.0])}, 3)
    assert mean.change()["w"].tolist() == [4.0, 3.0]


def test_running_out_of_memory_gives_advice():
    assert "fewer workers" in Failure.of(torch.OutOfMemoryError("CUDA out of memory. Tried")).text


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_missing_gpu_is_refused():
    with pytest.raises(InputError, match="no GPU"):
        detect_hardware("auto", "cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_cuda_trains_as_the_cpu_does(checkpoint):
    training = LocalTraining("sgd", 1e-3, 1, "eval")
    on_gpu = trained(checkpoint, training, hardware=Hardware("cuda", "fp32"))
    torch.testing.assert_close(on_gpu, trained(checkpoint, training), atol=1e-4, rtol=1e-3)


def test_plain_attention_in_bf16_gives_what_pytorchs_kernel_does():
    parts = torch.randn(3, 2, 3, 400, 8, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2)
    attended, _ = lean_attention(SimpleNamespace(is_causal=False), *parts.bfloat16(), None)
    torch.testing.assert_close(attended.float(), expected, atol=0.03, rtol=0)
