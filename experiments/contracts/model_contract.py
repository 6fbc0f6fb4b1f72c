"""The contract of a model."""

from dataclasses import dataclass

import numpy as np
import torch

from experiments.contracts.clauses import CPU, TEXT, AnyModel, enforce, opened, require, step, tone
from fedasr.hardware.machine import Hardware, detect_hardware
from fedasr.models.model import Example, Model
from fedasr.models.weights import all_finite, hash_weights, shapes_of, weights_of
from fedasr.statistics.wer import transcripts
from fedasr.training.loop import seeded

_HALF = Hardware("cpu", "bf16")


def check_model(model: AnyModel, *, language: str = "en", text: str = TEXT) -> None:
    """Test a model against what audits rely on, on the CPU and on a GPU if there is one.

    Args:
        model: An object, a class, or a name as `--model` takes it.
        language: Of `text`.
        text: A few letters that it can spell, and that take less than a second to say.

    Raises:
        AssertionError: With each clause that it breaks.
        InputError: If it is no model at all.
    """
    recognizer = opened(model, language)
    enforce(_Contract(recognizer, text), recognizer.name)


@dataclass(frozen=True)
class _Contract:
    model: Model
    text: str

    def _recording(self, pitch: float = 200, seconds: float = 1.0) -> np.ndarray:
        return tone(self.model.sample_rate, pitch, seconds)

    def _example(self, pitch: float = 200) -> Example:
        return self.model.example(self._recording(pitch), self.text)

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
        shorter = model.example(self._recording(), self.text[: len(self.text) // 2 or 1])
        examples = (self._example(), self._example(pitch=900), shorter)
        loss, by_audio, by_text = (model.loss(network, example) for example in examples)
        require(loss.ndim == 0 and loss.isfinite(), f"it is {loss}, and no finite number")
        require(by_audio != loss, "it is the same for other audio")
        require(by_text != loss, "it is the same for another text")

    def training_lowers_its_loss(self) -> None:
        model, network, example = self.model, self.model.load(0), self._example()
        before = step(model, network, example, steps=3, mode="eval")
        after = model.loss(network, example).item()
        require(after < before, f"it went from {before:g} to {after:g}")

    def a_seed_repeats_an_update_in_float32_and_in_bfloat16(self) -> None:
        """With dropout on. Where the hardware has bfloat16, audits use it."""
        model = self.model
        for hardware in (CPU, _HALF):
            networks = [model.load(0), model.load(0)]
            start = hash_weights(weights_of(networks[0]))
            for network in networks:
                step(model, network, self._example(), hardware)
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
        recordings = [self._recording(seconds=0.6), self._recording(900, seconds=1.5)]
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
                step(model, network, self._example(), gpu, mode=mode)
            if type(model).transcribe is not Model.transcribe:
                transcripts(network, model, [self._recording()], gpu)
