"""All that an audit knows of a network."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fedasr.errors import InputError, UnusableUtterance, failing_as, listing
from fedasr.models.layout import Layout, infer_layout
from fedasr.models.spelling import check_spelled
from fedasr.models.weights import hash_weights, shapes_of, weights_of
from fedasr.storage.digests import digest

Example = dict[str, torch.Tensor]
"""One utterance with its transcript, as `Model.loss` takes it."""
NOT_GIVEN = "not given"
"""Stands for the model's name in results."""


class Model(ABC):
    """A model wraps any torch module as a speech recognizer. An audit trains only copies of it.

    Write `build`, `encode`, `decode` and `loss`, and `transcribe` to measure word error rates.
    Devices send the parameters that require a gradient. `docs/examples/my_model.py` is a whole one.
    """

    sample_rate: int = 16_000
    """Recordings are resampled to this rate."""
    language: str = "en"
    """This is the language of the transcripts, as a code such as "de"."""
    longest_seconds: float = math.inf
    """Longer recordings are skipped before training."""
    output_layer: str = ""
    """This names the module whose weight has a row for each label. By default it is inferred."""
    name: str = ""
    """fedasr sets it to what `--model` was given."""
    notes: Sequence[str] = ()
    """These say where training departs from what a checkpoint states."""
    spellings: Mapping[str, str] = {}
    """This maps British spellings to American ones, which a word error rate then counts alike."""
    _source: str = ""

    @abstractmethod
    def build(self) -> torch.nn.Module:
        """Returns the network with the global weights. torch is seeded before the call."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Returns the label ids of a transcript."""

    @abstractmethod
    def decode(self, labels: Sequence[int]) -> str:
        """Turns label ids back into text. Case, spacing and punctuation may be lost."""

    @abstractmethod
    def loss(self, network: Any, example: Example) -> torch.Tensor:
        """Returns the loss on one utterance.

        `example` holds what `inputs` gave and "labels", as a batch of one on the network's device.
        """

    def transcribe(self, network: Any, recordings: Sequence[np.ndarray]) -> list[str]:
        """Returns a text for each recording, which is mono samples at `sample_rate`."""
        raise InputError(f"Model {self.name!r} needs a transcribe method for a word error rate.")

    def inputs(self, samples: np.ndarray) -> Example:
        """Returns what the loss takes of a recording. The default is its "samples"."""
        return {"samples": torch.tensor(samples, dtype=torch.float32)[None]}

    def normalize(self, text: str) -> str:
        """Returns a transcript as the model is to spell it, such as with its digits read out."""
        return " ".join(text.split())

    # What follows is what audits call. A model of one's own can leave all of it alone.

    def load(self, seed: int) -> Any:
        """Returns a new network with the global weights, the same for one seed in any process."""
        with failing_as(f"Model {self.name!r} could not be built"):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                network = self.build()
            if not isinstance(network, torch.nn.Module):
                raise TypeError(f"build gave {type(network).__name__}, not a torch.nn.Module")
            return _copied(network).cpu().float()

    def labels(self, text: str, seconds: float) -> list[int]:
        """Returns label ids that decode back to the transcript, or raises `UnusableUtterance`."""
        if not text.strip():
            raise UnusableUtterance("the transcript is empty")
        with failing_as("the model cannot spell the transcript", fault=UnusableUtterance):
            text = self.normalize(text)
            labels = [int(label) for label in self.encode(text)]
            decoded = self.decode(labels)
        if not (text.strip() and labels):
            raise UnusableUtterance("the transcript has nothing that the model can spell")
        check_spelled(text, decoded)
        return labels

    def example(self, samples: np.ndarray, text: str) -> Example:
        """Returns what `loss` takes, from a transcript and mono samples at `sample_rate`."""
        labels = self.labels(text, len(samples) / self.sample_rate)
        return {**self.inputs(samples), "labels": torch.tensor([labels])}

    @cached_property
    def layout(self) -> Layout:
        """Returns the names and shapes of the network's tensors, and the layer of each."""
        network = self.load(0)
        shapes = shapes_of(weights_of(network))
        trained = [name for name, p in network.named_parameters() if p.requires_grad]
        if not trained:
            raise InputError(f"Model {self.name!r} has no parameter that requires a gradient.")
        output = f"{self.output_layer}.weight" if self.output_layer else None
        if output and output not in shapes:
            modules = [name.removesuffix(".weight") for name in shapes if name.endswith(".weight")]
            raise InputError(f"output_layer must be one of: {listing(reversed(modules))}.")
        state = {name: t for name, t in network.state_dict().items() if torch.is_tensor(t)}
        return infer_layout(shapes, shapes_of(state), output).following(trained)

    @cached_property
    def settings_digest(self) -> str:
        """Returns a digest of what shapes training besides the weights, such as dropout rates."""
        network = self.load(0)
        buffers = hash_weights({name: b.detach().double() for name, b in network.named_buffers()})
        trained = [parameter.requires_grad for parameter in network.parameters()]
        return digest(self.name, self._source, self.language, self.sample_rate, buffers, trained)

    def check(self) -> None:
        """Raises `InputError` now, so that its faults are named along with a request's others."""
        _ = self.layout

    def check_length(self, seconds: float) -> None:
        """Raises `UnusableUtterance` if a recording is longer than `longest_seconds`."""
        if seconds > self.longest_seconds:
            raise UnusableUtterance(
                f"longer than the {self.longest_seconds:g} s that this model trains on within its "
                "memory, so cut it into sentences"
            )

    def cuts(self, seconds: float) -> bool:
        """Returns whether the network hears only the start of a recording this long."""
        return False

    def text_of(self, choices: Sequence[Sequence[int]]) -> str:
        """Returns a text from the likeliest token ids, best first, at a decoder's positions."""
        return ""

    def trains_like(self, other: "Model") -> bool:
        """Returns whether both models make the same update from the same weights."""
        return self.settings_digest == other.settings_digest


def _copied(network: torch.nn.Module) -> torch.nn.Module:
    """`build` may hand out a module that its owner still uses."""
    # `weight_norm` leaves a computed weight on its module, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for module in network.modules()
        for value in vars(module).values()
        if torch.is_tensor(value) and not value.is_leaf
    }
    return deepcopy(network, computed)


class OpaqueModel(Model):
    """This stands in for a network that only `--trainer` has, and takes any transcript."""

    name = settings_digest = NOT_GIVEN
    layout = Layout()

    def build(self) -> torch.nn.Module:
        raise InputError("only --trainer has its network")

    def encode(self, text: str) -> list[int]:
        return list(map(ord, text))

    def decode(self, labels: Sequence[int]) -> str:
        return "".join(map(chr, labels))

    def loss(self, network: Any, example: Example) -> torch.Tensor:
        raise InputError("only --trainer has its loss")
