"""`fedasr doctor`: the versions and hardware, and a model on the device against the CPU."""

import json
import math
import platform
import string
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from attacks.catalog import choose_attacks
from attacks.featurizer import extract_features
from fedasr.defenses.specs import Defenses
from fedasr.errors import first_line
from fedasr.hardware.machine import Hardware, describe_machine, has_gpu
from fedasr.models.families import open_model
from fedasr.models.huggingface import quietly
from fedasr.models.layout import Layout
from fedasr.models.model import Example, Model
from fedasr.models.weights import Weights, load_weights, on_device, trainable_weights
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import seeded, train
from fedasr.version import VERSION, library_versions

_END, _START = "<|endoftext|>", "<|startoftranscript|>"


def save_wav2vec2_base(folder: Path, **sizes: object) -> None:
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    vocabulary = folder / "vocab.json"
    vocabulary.write_text(json.dumps({letter: id_ for id_, letter in enumerate(letters)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(vocabulary))
    extractor = transformers.Wav2Vec2FeatureExtractor()
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
    _save(transformers.Wav2Vec2ForCTC, transformers.Wav2Vec2Config(**sizes), folder)


def save_whisper_tiny(folder: Path, **sizes: object) -> None:
    """It spells byte by byte, and leaves the rest of its vocabulary unused."""
    tokens = {token: id_ for id_, token in enumerate([*sorted(ByteLevel.alphabet()), _END])}
    tokenizer = transformers.WhisperTokenizer(vocab=tokens, merges=[], pad_token=_END)
    tokenizer.add_tokens([_START, "<|notimestamps|>"], special_tokens=True)
    tokenizer.set_prefix_tokens()
    extractor = transformers.WhisperFeatureExtractor()
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    settings = {
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], tokens[_END]),
        "decoder_start_token_id": tokenizer.convert_tokens_to_ids(_START),
        "vocab_size": 51_864,
        "begin_suppress_tokens": None,
    }
    config = transformers.WhisperConfig(**settings | sizes)
    _save(transformers.WhisperForConditionalGeneration, config, folder)


def _save(architecture: type, config: object, folder: Path) -> None:
    with quietly(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        architecture(config).save_pretrained(folder)


MODELS: dict[str, Callable[[Path], None]] = {
    "Wav2Vec2-Base": save_wav2vec2_base,
    "Whisper-Tiny": save_whisper_tiny,
}

_LIBRARIES = {
    **dict.fromkeys(["torch", "torchaudio", "transformers", "numpy", "scikit-learn"], "any audit"),
    **dict.fromkeys(["flwr", "ray"], "--engine flower"),
    **dict.fromkeys(["soundfile", "av"], "reading audio"),
}
_SECONDS, _TEXT = 3.5, "kids are talking by the door"
# Devices draw dropout differently, and Adam's signs would magnify rounding.
_COMPARED = LocalTraining("sgd", lr=1.0, mode="eval")
_LEAST_COSINE, _LOSS_WITHIN = {"fp32": 0.99, "bf16": 0.9}, 0.02
_SECONDS_TIMED = 1.5
# Rounding to float32 stays well below this, and to TF32 well above.
_MOST_ERROR = 3e-5


class Finding(NamedTuple):
    subject: str
    text: str
    is_fault: bool = False


def examine(hardware: Hardware) -> Iterator[Finding]:
    yield Finding("fedasr", f"{VERSION} on Python {platform.python_version()}")
    installed = library_versions(tuple(_LIBRARIES))
    for library, need in _LIBRARIES.items():
        yield Finding(library, installed.get(library, f"not installed; {need} needs it"))
    free = psutil.virtual_memory().available / 2**30
    yield Finding("machine", f"{describe_machine()}, {free:.0f} GiB of it free")
    yield Finding("device", f"{_describe(hardware)}, in {hardware.precision}")
    yield from _kernels(hardware)
    for name, save in MODELS.items():
        try:
            with tempfile.TemporaryDirectory() as folder:
                save(Path(folder))
                yield from _training(name, folder, hardware)
        except Exception as error:
            yield Finding(name, f"{type(error).__name__}: {first_line(error)}", is_fault=True)


def _describe(hardware: Hardware) -> str:
    if hardware.device == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
        card = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
        return f"{card}, {free:.0f} of {total:.0f} GiB free"
    unused = "a GPU is left unused" if has_gpu() else "PyTorch finds no GPU that it was built for"
    return f"CPU ({unused}), threads: {torch.get_num_threads()}"


def _kernels(hardware: Hardware) -> Iterator[Finding]:
    """By default, cuDNN rounds a convolution to TF32 and cannot train an LSTM in eval mode."""

    def gradient(layer: torch.nn.Module, signal: torch.Tensor) -> torch.Tensor:
        with hardware.kernels(layer.eval()):
            loss = layer(signal)[0].square().sum()
            return torch.autograd.grad(loss, next(layer.parameters()))[0].cpu()

    with seeded(0, hardware):
        layers = {"convolution": torch.nn.Conv1d(256, 256, 3), "LSTM": torch.nn.LSTM(64, 16)}
        signal = torch.randn(4, 256, 64)
    for name, layer in layers.items():
        exact = gradient(deepcopy(layer).double(), signal.double())
        try:
            found = gradient(layer.to(hardware.device), signal.to(hardware.device))
        except RuntimeError as fault:
            yield Finding(name, first_line(fault), is_fault=True)
        else:
            error = float((found - exact).norm() / exact.norm())
            text = f"in fp32 and eval mode, its gradient is off by {error:.0e} of its length"
            yield Finding(name, text, is_fault=not error < _MOST_ERROR)


def _training(name: str, folder: str, hardware: Hardware) -> Iterator[Finding]:
    model, rng = open_model(folder), np.random.default_rng(0)
    start, network = GlobalModel.build(model, Defenses(), 0), model.load(0)
    example, updates, losses = _random_example(model, rng), [], []
    for on in (Hardware("cpu", "fp32"), hardware):
        load_weights(network.to(on.device), start.weights)
        losses.append(train(model, network, [example], _COMPARED, on, 0))
        after = trainable_weights(network)
        updates.append({key: t.cpu() - start.weights[key] for key, t in after.items()})
    cosine, (expected, loss) = _least_cosine(updates.pop(), updates.pop(), start.layout), losses
    is_close = math.isclose(loss, expected, rel_tol=_LOSS_WITHIN)
    agrees = is_close and cosine >= _LEAST_COSINE[hardware.precision]
    found = f"least cosine of a layer {cosine:.4f}, loss {loss:.3f} for {expected:.3f}"
    yield Finding(name, f"against the CPU in fp32: {found}", is_fault=not agrees)

    before, featurizers = on_device(start.weights, hardware.device), choose_attacks([]).featurizers
    ends: list[float] = []
    # The first update also loads libraries and kernels. Each ends by waiting for a GPU's results.
    while len(ends) < 2 or ends[-1] - ends[0] < _SECONDS_TIMED:
        load_weights(network, before)
        train(model, network, [_random_example(model, rng)], LocalTraining(), hardware, len(ends))
        extract_features(featurizers, start.layout, before, trainable_weights(network))
        ends.append(time.perf_counter())
    rate = (len(ends) - 1) / (ends[-1] - ends[0])
    yield Finding(name, f"{rate:.2f} updates a second, with the default attacks")


def _random_example(model: Model, rng: np.random.Generator) -> Example:
    """Each has lengths of its own, as in a corpus: some kernels plan anew for each length."""
    clip = rng.uniform(-0.1, 0.1, int(rng.uniform(_SECONDS - 1, _SECONDS + 1) * model.sample_rate))
    return model.example(clip.astype(np.float32), _TEXT[rng.integers(12) :])


def _least_cosine(one: Weights, other: Weights, layout: Layout) -> float:
    """Over the layers, as the whole update's would show only the largest. NaN is handed on."""
    sums: dict[str | None, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for name, a in one.items():
        b = other[name]
        sums[layout.layer_of(name)] += [float(product.sum()) for product in (a * b, a * a, b * b)]
    between, *squares = np.array(list(sums.values())).T
    return float(np.min(between / np.sqrt(np.prod(squares, axis=0)).clip(min=1e-300)))
