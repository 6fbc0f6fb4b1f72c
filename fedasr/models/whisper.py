"""Whisper: log-mel input of a fixed length, and a decoder trained with cross-entropy."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from fedasr.errors import InputError, UnusableUtterance
from fedasr.models.decoding import Cap
from fedasr.models.huggingface import HuggingFaceModel, Processor, quietly
from fedasr.models.model import Example
from fedasr.models.spelling import without_shouting

_FIRST_MULTILINGUAL_VOCABULARY = 51865


class Whisper(HuggingFaceModel):
    auto_class = "AutoModelForSpeechSeq2Seq"

    @cached_property
    def processor(self) -> Processor:
        processor = super().processor
        known = sorted(_languages(processor.tokenizer)) if self._prompt else ["en"]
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

    @property
    def spellings(self) -> Mapping[str, str]:
        return self.processor.tokenizer.english_spelling_normalizer or {}

    @staticmethod
    def accepts(config: Any) -> bool:
        return config.model_type == "whisper"

    @staticmethod
    def front_end(names: Sequence[str]) -> list[str]:
        return [n for n in names if n.endswith(("encoder.conv1.weight", "encoder.conv2.weight"))]

    def prepare(self, network: Any) -> None:
        # Whisper's audio positions are fixed sinusoids, but loading marks them as trainable.
        network.get_encoder().embed_positions.requires_grad_(False)
        self._complete(network.generation_config)

    def _complete(self, settings: Any) -> None:
        """Older fine-tuned checkpoints lack what `generate` builds its prompt from."""
        tokenizer = self.processor.tokenizer
        known = {"no_timestamps_token_id": tokenizer.convert_tokens_to_ids("<|notimestamps|>")}
        if self._prompt:
            tasks = ("transcribe", "translate")
            known |= {
                "is_multilingual": True,
                "lang_to_id": {f"<|{code}|>": id_ for code, id_ in _languages(tokenizer).items()},
                "task_to_id": {t: tokenizer.convert_tokens_to_ids(f"<|{t}|>") for t in tasks},
            }
        for key, value in known.items():
            if getattr(settings, key, None) is None:
                setattr(settings, key, value)

    def normalize(self, text: str) -> str:
        return without_shouting(super().normalize(text))

    def encode(self, text: str) -> list[int]:
        tokenizer = self.processor.tokenizer
        words = tokenizer(f" {text}", add_special_tokens=False, split_special_tokens=True)
        # The network puts the start token in front by itself.
        labels = [*tokenizer.prefix_tokens[1:], *words.input_ids, tokenizer.eos_token_id]
        if len(labels) > (limit := self.config.max_target_positions):
            raise UnusableUtterance(f"the transcript is over the model's {limit} tokens")
        return labels

    def decode(self, labels: Sequence[int]) -> str:
        tokenizer = self.processor.tokenizer
        # The ids from the end of the text on are markers, and no transcript holds one.
        words = [id_ for id_ in labels if id_ < tokenizer.eos_token_id]
        return tokenizer.decode(words, clean_up_tokenization_spaces=False)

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
        caps = [Cap.of(len(samples) / self.sample_rate, self.language) for samples in recordings]
        longest = max(cap.tokens for cap in caps)
        with quietly():
            sequences = network.generate(
                spectrograms.to(network.device),
                max_new_tokens=min(longest + 1, self.config.max_target_positions - prefix),
                force_unique_generate_call=True,
                **self._prompt,
            )
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [
            tokenizer.decode(tokens[: prefix + cap.tokens], **options)[: cap.letters]
            for tokens, cap in zip(sequences.tolist(), caps, strict=True)
        ]

    def text_of(self, choices: Sequence[Sequence[int]]) -> str:
        tokenizer = self.processor.tokenizer
        words = ([id_ for id_ in ids if id_ < tokenizer.eos_token_id] for ids in choices)
        tokens = [ids[0] for ids in list(words)[len(tokenizer.prefix_tokens) :] if ids]
        return self.decode(tokens).strip()

    def cuts(self, seconds: float) -> bool:
        return seconds > self.processor.feature_extractor.chunk_length


def _languages(tokenizer: Any) -> dict[str, int]:
    """The library also lists those of later Whispers, and would give them a neighbor's token."""
    ids = {code: tokenizer.convert_tokens_to_ids(f"<|{code}|>") for code in LANGUAGES}
    return {code: id_ for code, id_ in ids.items() if id_ not in (None, tokenizer.unk_token_id)}
