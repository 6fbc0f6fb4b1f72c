"""Models whose decoder is trained with cross-entropy: what they share, and Moonshine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedasr.errors import UnusableUtterance
from fedasr.models.huggingface import HuggingFaceModel, quietly
from fedasr.models.model import Example

_ENGLISH_TOKENS_A_SECOND = 6
# Other scripts are spelled in bytes, up to three tokens a letter, so their letters are counted.
_TOKENS_A_SECOND, _LETTERS_A_SECOND = 60, 30


class Seq2Seq(HuggingFaceModel):
    auto_class = "AutoModelForSpeechSeq2Seq"

    def normalize(self, text: str) -> str:
        """Corpora in capitals would train a model with both cases to shout rather than to hear."""
        text = super().normalize(text)
        return text.capitalize() if text.isupper() else text

    def _tokens(self, prefix: Sequence[int], text: str, end: int, limit: int) -> list[int]:
        words = self.processor.tokenizer(text, add_special_tokens=False, split_special_tokens=True)
        if len(labels := [*prefix, *words.input_ids, end]) > limit:
            raise UnusableUtterance(f"the transcript is over the model's {limit} tokens")
        return labels

    def _caps(self, samples: np.ndarray) -> tuple[int, int | None]:
        """Returns the most tokens and letters to decode, as a loop would decide the WER."""
        seconds = len(samples) / self.sample_rate + 1
        if self.language == "en":
            return round(_ENGLISH_TOKENS_A_SECOND * seconds), None
        return round(_TOKENS_A_SECOND * seconds), round(_LETTERS_A_SECOND * seconds)


class Moonshine(Seq2Seq):
    longest_seconds = 120

    @staticmethod
    def accepts(config: Any) -> bool:
        return config.model_type == "moonshine"

    @staticmethod
    def front_end(names: Sequence[str]) -> list[str]:
        return [n for n in names if n.endswith(("encoder.conv2.weight", "encoder.conv3.weight"))]

    def encode(self, text: str) -> list[int]:
        return self._tokens((), text, self.config.eos_token_id, self.config.max_position_embeddings)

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
        most_tokens, most_letters = self._caps(samples)
        with quietly():
            (tokens,) = network.generate(
                self.inputs(samples)["input_values"].to(network.device),
                max_new_tokens=min(most_tokens, self.config.max_position_embeddings - 1),
            )
        return self.decode(tokens.tolist())[:most_letters]
