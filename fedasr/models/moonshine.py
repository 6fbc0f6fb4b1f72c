"""Moonshine: waveforms of any length, and a decoder trained with cross-entropy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedasr.errors import UnusableUtterance
from fedasr.models.decoding import Cap
from fedasr.models.huggingface import HuggingFaceModel, quietly
from fedasr.models.model import Example
from fedasr.models.spelling import without_shouting


class Moonshine(HuggingFaceModel):
    """This family has the Moonshine models, which hear the waveform and have a decoder."""

    auto_class = "AutoModelForSpeechSeq2Seq"
    longest_seconds = 120

    @staticmethod
    def accepts(config: Any) -> bool:
        return config.model_type == "moonshine"

    @staticmethod
    def front_end(names: Sequence[str]) -> list[str]:
        return [n for n in names if n.endswith(("encoder.conv2.weight", "encoder.conv3.weight"))]

    def normalize(self, text: str) -> str:
        return without_shouting(super().normalize(text))

    def encode(self, text: str) -> list[int]:
        words = self.processor.tokenizer(text, add_special_tokens=False, split_special_tokens=True)
        labels = [*words.input_ids, self.config.eos_token_id]
        if len(labels) > (limit := self.config.max_position_embeddings):
            raise UnusableUtterance(f"the transcript is over the model's {limit} tokens")
        return labels

    def decode(self, labels: Sequence[int]) -> str:
        return self.processor.tokenizer.decode(labels, skip_special_tokens=True)

    def loss(self, network: Any, example: Example) -> torch.Tensor:
        # The library's own loss needs a padding token, which Moonshine's configs may lack.
        labels = example["labels"]
        start = torch.full_like(labels[:, :1], self.config.decoder_start_token_id)
        said = torch.cat([start, labels[:, :-1]], dim=1)
        output = network(example["input_values"], decoder_input_ids=said, use_cache=False)
        return torch.nn.functional.cross_entropy(output.logits[0].float(), labels[0])

    def transcribe(self, network: Any, recordings: Sequence[np.ndarray]) -> list[str]:
        # One at a time: padding changes what the front end's normalization hears.
        return [self._transcript(network, samples) for samples in recordings]

    def _transcript(self, network: Any, samples: np.ndarray) -> str:
        cap = Cap.of(len(samples) / self.sample_rate, self.language)
        with quietly():
            (tokens,) = network.generate(
                self.inputs(samples)["input_values"].to(network.device),
                max_new_tokens=min(cap.tokens, self.config.max_position_embeddings - 1),
            )
        return self.decode(tokens.tolist())[: cap.letters]
