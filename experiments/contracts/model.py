"""The contract of a model, and how any contract is run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import nn

from fedasr.hardware.machine import Hardware, detect_hardware
from fedasr.models.families import open_model
from fedasr.models.model import Example, Model
from fedasr.models.weights import all_finite, hash_weights, shapes_of, weights_of
from fedasr.plugins import choices
from fedasr.statistics.wer import transcripts
from fedasr.storage.files import absolute_model
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import seeded, train

CPU, _HALF = Hardware("cpu", "fp32"), Hardware("cpu", "bf16")
TEXT = "a red hall"

AnyModel = str | os.PathLike[str] | Model | type[Model]
_WIDTH, _HOP, _BYTES = 16, 320, 256


@dataclass(frozen=True)
class Contract:
    """Each public method of a subclass is a clause: it raises unless what its name says is so."""

    model: Model
    text: str = field(default=TEXT, kw_only=True)

    def enforce(self, name: str) -> None:
        breaches: dict[str, Exception] = {}
        for clause in (key for key in vars(type(self)) if not key.startswith("_")):
            try:
                getattr(self, clause)()
            except Exception as error:
                cause = str(error) if type(error) is AssertionError else repr(error)
                breaches[f"- {clause.replace('_', ' ')}: {cause}"] = error
        if breaches:
            lines = "\n".join([f"{name} breaks its contract, which is that", *breaches])
            raise AssertionError(lines) from next(iter(breaches.values()))

    def _tone(self, pitch: float = 200, seconds: float = 1.0) -> np.ndarray:
        time = np.arange(round(seconds * self.model.sample_rate)) / self.model.sample_rate
        noise = np.random.default_rng(0).standard_normal(len(time))
        return (0.3 * np.sin(2 * np.pi * pitch * time) + 0.02 * noise).astype(np.float32)

    def _step(self, network: Any, samples: np.ndarray, on: Hardware = CPU, **how: Any) -> float:
        """Trains on one recording as a device does, and returns the loss before it."""
        examples = repeat(self.model.example(samples, self.text))
        return train(self.model, network, examples, LocalTraining(**how), on, 0)


def require(holds: object, otherwise: str) -> None:
    """Unlike `assert`, it also runs under `python -O`."""
    if not holds:
        raise AssertionError(otherwise)


def opened(model: AnyModel, language: str = "") -> Model:
    name = absolute_model(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    return open_model(choices(name)[0], language)


class StandIn(Model):
    def build(self) -> nn.Module:
        def block() -> nn.Module:
            inner = (nn.Linear(_WIDTH, 2 * _WIDTH), nn.GELU(), nn.Linear(2 * _WIDTH, _WIDTH))
            return nn.Sequential(nn.LayerNorm(_WIDTH), *inner)

        first, second = nn.Conv1d(1, _WIDTH, _HOP, _HOP // 2), nn.Conv1d(_WIDTH, _WIDTH, 3, 2)
        front, layers = nn.Sequential(first, nn.GELU(), second), nn.Sequential(block(), block())
        return nn.ModuleDict({"front": front, "layers": layers, "head": nn.Linear(_WIDTH, _BYTES)})

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, labels: Sequence[int]) -> str:
        return bytes(labels).decode()

    def loss(self, network: Any, example: Example) -> torch.Tensor:
        frames = network.front(example["samples"]).T
        scores, labels = network.head(network.layers(frames)).log_softmax(-1), example["labels"]
        lengths = torch.tensor([len(scores), labels.shape[1]])
        return nn.functional.ctc_loss(scores, labels[0], lengths[0], lengths[1])


def check_model(model: AnyModel, *, language: str = "", text: str = TEXT) -> None:
    """Test a model against what audits rely on, on the CPU and on a GPU if there is one.

    Args:
        model: An object, a class, or a name as `--model` takes it.
        language: Of `text`. The default is the model's own.
        text: A few letters that it can spell, and that take less than a second to say.

    Raises:
        AssertionError: With each clause that it breaks.
        InputError: If it is no model at all.
    """
    recognizer = opened(model, language)
    _ModelContract(recognizer, text=text).enforce(recognizer.name)


class _ModelContract(Contract):
    def a_seed_gives_the_same_weights_in_a_new_network(self) -> None:
        """The server and each client build W_g for themselves."""
        hashes = []
        for elsewhere in (0, 1):
            with seeded(elsewhere, CPU):
                state = torch.get_rng_state()
                weights = weights_of(self.model.load(0))
                require(torch.equal(state, torch.get_rng_state()), "loading drew from torch's seed")
            hashes.append(hash_weights(weights))
            for tensor in weights.values():
                tensor.add_(1)
        require(hashes[0] == hashes[1], "two loads differ. Draw random weights from torch alone")

    def its_layout_is_that_of_its_network(self) -> None:
        layout, shapes = self.model.layout, shapes_of(weights_of(self.model.load(0)))
        require(list(layout.shapes.items()) == list(shapes.items()), "their tensors differ")
        require(layout.front_end, "no trained matrix is small enough for the front-end attacks")

    def its_labels_decode_back_to_the_transcript(self) -> None:
        """`labels` raises where they do not."""
        self.model.labels(self.text, seconds=1)

    @torch.no_grad()
    def its_loss_depends_on_the_audio_and_the_text(self) -> None:
        model, network = self.model, self.model.load(0).eval()
        text, shorter = self.text, self.text[: len(self.text) // 2 or 1]
        speech = (self._tone(), text), (self._tone(pitch=900), text), (self._tone(), shorter)
        loss, by_audio, by_text = (model.loss(network, model.example(*each)) for each in speech)
        require(loss.ndim == 0 and loss.isfinite(), f"it is {loss}, and no finite number")
        require(by_audio != loss, "it is the same for other audio")
        require(by_text != loss, "it is the same for another text")

    def training_lowers_its_loss(self) -> None:
        network = self.model.load(0)
        before = self._step(network, self._tone(), steps=3, mode="eval")
        after = self.model.loss(network, self.model.example(self._tone(), self.text)).item()
        require(after < before, f"it went from {before:g} to {after:g}")

    def a_seed_repeats_an_update_in_float32_and_in_bfloat16(self) -> None:
        """With dropout on. Where the hardware has bfloat16, audits use it."""
        for hardware in (CPU, _HALF):
            networks = [self.model.load(0), self.model.load(0)]
            start = hash_weights(weights_of(networks[0]))
            for network in networks:
                self._step(network, self._tone(), hardware)
            first, again = map(weights_of, networks)
            where = f"in {hardware.precision}"
            require(all_finite(first.values()), f"the weights are not finite {where}")
            require(hash_weights(first) != start, f"no weight changed {where}")
            require(hash_weights(first) == hash_weights(again), f"two updates differ {where}")

    @torch.no_grad()
    def a_transcript_does_not_depend_on_its_batch(self) -> None:
        """A model that cannot transcribe can still be audited."""
        model = self.model
        if type(model).transcribe is Model.transcribe:
            return
        network = model.load(0).eval()
        recordings = [self._tone(seconds=0.6), self._tone(900, seconds=1.5)]
        alone = [text for samples in recordings for text in model.transcribe(network, [samples])]
        together = list(model.transcribe(network, recordings))
        require([type(text) for text in alone] == [str, str], "it should give one str a recording")
        require(together == alone, f"{alone} became {together}")
        with _HALF.autocast():
            model.transcribe(network, recordings[:1])

    def it_works_on_a_gpu(self) -> None:
        if (gpu := detect_hardware("auto")).device == "cuda":
            model, network = self.model, self.model.load(0).to(gpu.device)
            for mode in ("train", "eval"):
                self._step(network, self._tone(), gpu, mode=mode)
            if type(model).transcribe is not Model.transcribe:
                transcripts(network, model, [self._tone()], gpu)
