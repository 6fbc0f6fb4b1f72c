"""A checkpoint on the Hugging Face Hub or in a folder."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from transformers import logging

from fedasr.digests import derive_seed, digest
from fedasr.errors import InputError, counted, first_line
from fedasr.models.layout import Layout
from fedasr.models.model import Example, Model
from fedasr.models.weights import shapes_of, weights_of


class HuggingFaceModel(Model):
    """What the families share. The processor and the weights are read only when asked for."""

    auto_class: ClassVar[str]
    """The name of the transformers class that builds the network."""
    config_overrides: ClassVar[dict[str, Any]] = {}

    def __init__(self, name: str, language: str, config: Any) -> None:
        super().__init__(name, language)
        config.update(self.config_overrides)
        # A config can name compiled code on the Hub as its attention.
        config._attn_implementation = None
        self.config = config

    @staticmethod
    @abstractmethod
    def accepts(config: Any) -> bool:
        """Whether a checkpoint with this config belongs to the family."""

    @staticmethod
    @abstractmethod
    def front_end(names: Sequence[str]) -> list[str]:
        """The weights whose input is closest to the audio while having many channels."""

    @abstractmethod
    def inputs(self, samples: np.ndarray) -> Example:
        """The network's keyword arguments for a batch of one, without labels."""

    @abstractmethod
    def prepare(self, network: Any) -> None:
        """Make a freshly loaded network ready for training."""

    @cached_property
    def processor(self) -> Any:
        with reading(self.name):
            return transformers.AutoProcessor.from_pretrained(self.name, trust_remote_code=False)

    def check_processor(self) -> None:
        """Read it now, so that its faults are named together with a request's others."""
        _ = self.processor

    @property
    def sample_rate(self) -> int:
        return self.processor.feature_extractor.sampling_rate

    def example(self, samples: np.ndarray, text: str) -> Example:
        labels = self.labels(text, len(samples) / self.sample_rate)
        return {**self.inputs(samples), "labels": torch.tensor([labels])}

    def loss(self, network: Any, example: Example) -> torch.Tensor:
        return network(**example).loss

    @cached_property
    def settings_digest(self) -> str:
        return digest(*self._settings())

    def trains_like(self, other: Model) -> bool:
        # Saving a model notes the weights' dtype in its config, and `load` overrides that.
        if not isinstance(other, HuggingFaceModel):
            return False
        return self._settings(dtype=None) == other._settings(dtype=None)

    @cached_property
    def layout(self) -> Layout:
        with reading(self.name), torch.device("meta"):
            skeleton = self._auto_class.from_config(deepcopy(self.config))
        shapes = shapes_of(weights_of(skeleton))
        front_end = frozenset(self.front_end(list(shapes)))
        return Layout(shapes, front_end, shapes_of(skeleton.state_dict()))

    def load(self, seed: int, stock: bool = False) -> Any:
        """A `stock` network has none of our changes for speed, and serves as their yardstick."""
        with reading(self.name):
            torch.default_generator.manual_seed(seed)
            network, report = self._auto_class.from_pretrained(
                self.name,
                config=deepcopy(self.config),
                dtype=torch.float32,
                use_safetensors=True,
                # Otherwise a GPU runs compiled code that is fetched from the Hub.
                use_kernels=False,
                output_loading_info=True,
            )
        missing = sorted(report["missing_keys"])
        if absent := [name for name in missing if not name.endswith("masked_spec_embed")]:
            raise InputError(
                f"Model {self.name!r} has no weights for {counted(len(absent), 'tensor')}, such "
                f"as {absent[0]}. Use a checkpoint that was trained for speech recognition."
            )
        # Wav2Vec2 checkpoints lack the mask vector. Left to the library, each load would differ.
        for name in missing:
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            network.get_parameter(name).detach().uniform_(generator=generator)
        if not stock:
            self.prepare(network)
        return network

    def save(self, network: Any, folder: Path) -> None:
        with quietly():
            network.save_pretrained(folder)
            self.processor.save_pretrained(folder)

    def _settings(self, **overrides: Any) -> tuple[Any, ...]:
        config = {k: v for k, v in self.config.to_dict().items() if not k.startswith("_")}
        processor = self.processor
        inputs = processor.feature_extractor.to_json_string()
        return config | overrides, inputs, processor.tokenizer.get_vocab(), self.language

    @property
    def _auto_class(self) -> Any:
        return getattr(transformers, self.auto_class)


@contextmanager
def quietly() -> Iterator[None]:
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Load quietly, leave the caller's random state alone, and name the model on failure."""
    try:
        with quietly(), torch.random.fork_rng(devices=[]):
            yield
    except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"Model {name!r} could not be loaded. Give a Hugging Face id, or a folder "
            f"with a config, a processor and safetensors weights. ({first_line(error)})"
        ) from error
