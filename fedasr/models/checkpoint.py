"""A checkpoint on the Hugging Face Hub or in a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from fedasr.digests import derive_seed, digest
from fedasr.errors import InputError, counted, first_line
from fedasr.models.ctc import Ctc
from fedasr.models.family import Family
from fedasr.models.layout import Layout
from fedasr.models.quiet import quietly
from fedasr.models.weights import shapes_of, weights_of
from fedasr.models.whisper import Whisper

FAMILIES: tuple[type[Family], ...] = (Whisper, Ctc)


class Checkpoint:
    """Reads the config at once, and the processor and weights only when asked."""

    def __init__(self, name: str, language: str = "en") -> None:
        self.name = name
        self._language = language
        if Path(name).is_absolute() and not Path(name, "config.json").is_file():
            raise InputError(f"Model {name!r} is not a folder with a config.json.")
        with self._reading():
            self._config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        family = next((family for family in FAMILIES if family.accepts(self._config)), None)
        if family is None:
            raise InputError(
                f"Model {name!r} is of type {self._config.model_type!r}. Supported are Whisper "
                "and CTC models that take waveforms, such as Wav2Vec2 and HuBERT."
            )
        self._config.update(family.config_overrides)
        self._family_class = family

    @cached_property
    def family(self) -> Family:
        with self._reading():
            processor = transformers.AutoProcessor.from_pretrained(
                self.name, trust_remote_code=False
            )
        return self._family_class(self._config, processor, self._language)

    @cached_property
    def settings_digest(self) -> str:
        """What shapes training besides the weights, such as dropout rates and the vocabulary."""
        return digest(*self._settings())

    def trains_like(self, other: "Checkpoint") -> bool:
        """Given the same weights. Saving a model notes their dtype, which `load` overrides."""
        return self._settings(dtype=None) == other._settings(dtype=None)

    @cached_property
    def layout(self) -> Layout:
        with self._reading(), torch.device("meta"):
            skeleton = self._auto_class.from_config(deepcopy(self._config))
        shapes = shapes_of(weights_of(skeleton))
        front_end = frozenset(self._family_class.front_end(list(shapes)))
        return Layout(shapes, front_end, shapes_of(skeleton.state_dict()))

    def load(self, seed: int, stock: bool = False) -> Any:
        """The network with the global weights, the same for the same seed in any process.

        A `stock` one has none of our changes for speed, and serves as their yardstick.
        """
        with self._reading():
            torch.default_generator.manual_seed(seed)
            network, report = self._auto_class.from_pretrained(
                self.name,
                config=deepcopy(self._config),
                dtype=torch.float32,
                use_safetensors=True,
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
            self.family.prepare(network)
        return network

    def save(self, network: Any, folder: Path) -> None:
        with quietly():
            network.save_pretrained(folder)
            self.family.processor.save_pretrained(folder)

    def _settings(self, **overrides: Any) -> tuple[Any, ...]:
        config = {k: v for k, v in self._config.to_dict().items() if not k.startswith("_")}
        processor = self.family.processor
        inputs = processor.feature_extractor.to_json_string()
        return config | overrides, inputs, processor.tokenizer.get_vocab(), self._language

    @property
    def _auto_class(self) -> Any:
        return getattr(transformers, self._family_class.auto_class)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Load quietly, leave the caller's random state alone, and name the model on failure."""
        try:
            with quietly(), torch.random.fork_rng(devices=[]):
                yield
        except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
            raise InputError(
                f"Model {self.name!r} could not be loaded. Give a Hugging Face id, or a folder "
                f"with a config, a processor and safetensors weights. ({first_line(error)})"
            ) from error
