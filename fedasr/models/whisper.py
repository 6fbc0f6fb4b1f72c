"""Whisper: log-mel input of a fixed length, and a decoder trained with cross-entropy."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from fedasr.errors import InputError, UnusableUtterance
from fedasr.models.huggingface import HuggingFaceModel, quietly
from fedasr.models.model import Example

_FIRST_MULTILINGUAL_VOCABULARY = 51865
_MOST_TOKENS_A_SECOND = 6


class Whisper(HuggingFaceModel):
    auto_class = "AutoModelForSpeechSeq2Seq"

    @cached_property
    def processor(self) -> Any:
        processor = super().processor
        known = sorted(LANGUAGES) if self._prompt else ["en"]
        if self.language not in known:
            raise InputError(
                f"The model has no language {self.language!r}. It has: {', '.join(known)}."
            )
        processor.tokenizer.set_prefix_tokens(**self._prompt, predict_timestamps=False)
        return processor

    @property
    def _prompt(self) -> dict[str, str]:
        multilingual = self.config.vocab_size >= _FIRST_MULTILINGUAL_VOCABULARY
        return {"language": self.language, "task": "transcribe"} if multilingual else {}

    @staticmethod
    def accepts(config: Any) -> bool:
        return config.model_type == "whisper"

    @staticmethod
    def front_end(names: Sequence[str]) -> list[str]:
        return [n for n in names if n.endswith(("encoder.conv1.weight", "encoder.conv2.weight"))]

    def prepare(self, network: Any) -> None:
        # Whisper's audio positions are fixed sinusoids, but loading marks them as trainable.
        network.get_encoder().embed_positions.requires_grad_(False)

    def labels(self, text: str, seconds: float) -> list[int]:
        text = " ".join(text.split())
        if not text:
            raise UnusableUtterance("the transcript is empty")
        # Corpora in capitals would train Whisper to shout rather than to hear.
        text = text.capitalize() if text.isupper() else text
        tokenizer = self.processor.tokenizer
        words = tokenizer(f" {text}", add_special_tokens=False, split_special_tokens=True)
        # The network puts the start token in front by itself.
        labels = [*tokenizer.prefix_tokens[1:], *words.input_ids, tokenizer.eos_token_id]
        if len(labels) > (limit := self.config.max_target_positions):
            raise UnusableUtterance(f"the transcript is over the model's {limit} tokens")
        return labels

    def inputs(self, samples: np.ndarray) -> Example:
        # The extractor computes with torch, and must not take on a caller's precision.
        with torch.autocast("cpu", enabled=False):
            batch = self.processor.feature_extractor(
                samples, sampling_rate=self.sample_rate, return_tensors="pt"
            )
        return {"input_features": batch.input_features}

    def transcribe(self, network: Any, recordings: Sequence[np.ndarray]) -> list[str]:
        tokenizer = self.processor.tokenizer
        spectrograms = torch.cat([self.inputs(samples)["input_features"] for samples in recordings])
        prefix = len(tokenizer.prefix_tokens)
        # A damaged model repeats itself without end, and one utterance would decide the WER.
        limits = [
            round(_MOST_TOKENS_A_SECOND * (len(s) / self.sample_rate + 1)) for s in recordings
        ]
        with quietly():
            sequences = network.generate(
                spectrograms.to(network.device),
                max_new_tokens=min(max(limits) + 1, self.config.max_target_positions - prefix),
                force_unique_generate_call=True,
                **self._prompt,
            )
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [
            tokenizer.decode(tokens[: prefix + limit], **options)
            for tokens, limit in zip(sequences, limits, strict=True)
        ]

    def text_of(self, choices: Sequence[Sequence[int]]) -> str:
        tokenizer = self.processor.tokenizer
        # The ids from the end of the text on are markers, and no transcript holds one.
        words = ([id_ for id_ in ids if id_ < tokenizer.eos_token_id] for ids in choices)
        tokens = [ids[0] for ids in list(words)[len(tokenizer.prefix_tokens) :] if ids]
        return tokenizer.decode(tokens, clean_up_tokenization_spaces=False).strip()

    def cuts(self, seconds: float) -> bool:
        return seconds > self.processor.feature_extractor.chunk_length
