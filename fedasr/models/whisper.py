"""Whisper and Moonshine, whose decoders are trained with cross-entropy."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from transformers import AutoModelForSpeechSeq2Seq
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from fedasr.errors import InputError, UnusableUtterance, failing_as
from fedasr.models.huggingface import HuggingFaceModel, Processor, quietly
from fedasr.models.lean import use_lean_attention
from fedasr.models.model import Example

_ENGLISH_TOKENS_A_SECOND = 6
# Other scripts are spelled in bytes, up to three tokens a letter, so their letters are counted.
_TOKENS_A_SECOND, _LETTERS_A_SECOND = 60, 30
_FIRST_MULTILINGUAL_VOCABULARY, _END_OF_ENGLISH_TEXT = 51865, 50256


class Seq2Seq(HuggingFaceModel):
    auto_class = AutoModelForSpeechSeq2Seq

    def normalize(self, text: str) -> str:
        """Corpora in capitals would train a model with both cases to shout rather than to hear."""
        text = super().normalize(text)
        return text.capitalize() if text.isupper() else text

    def _tokens(self, prefix: Sequence[int], text: str, end: int, limit: int) -> list[int]:
        words = self.processor.tokenizer(text, add_special_tokens=False, split_special_tokens=True)
        if len(labels := [*prefix, *words.input_ids, end]) > limit:
            raise UnusableUtterance(f"the transcript is over the model's {limit} tokens")
        return labels

    def _generate(self, network: Any, *inputs: Any, **options: Any) -> list[list[int]]:
        fault = f"Model {self.name!r} cannot decode with its generation_config.json"
        with failing_as(fault, TypeError, ValueError), quietly():
            return network.generate(*inputs, return_dict_in_generate=False, **options).tolist()

    def _caps(self, samples: np.ndarray) -> tuple[int, int | None]:
        """Returns the most tokens and letters to decode, as a loop would decide the WER."""
        seconds = len(samples) / self.sample_rate + 1
        if self.language == "en":
            return round(_ENGLISH_TOKENS_A_SECOND * seconds), None
        return round(_TOKENS_A_SECOND * seconds), round(_LETTERS_A_SECOND * seconds)


class Moonshine(Seq2Seq):
    model_types = ("moonshine",)
    front_end_weights = ("encoder.conv2.weight", "encoder.conv3.weight")
    longest_seconds = 120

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
        texts = []
        for samples in recordings:
            most_tokens, most_letters = self._caps(samples)
            heard = self.inputs(samples)["input_values"].to(network.device)
            most_tokens = min(most_tokens, self.config.max_position_embeddings - 1)
            (tokens,) = self._generate(network, heard, max_new_tokens=most_tokens)
            texts.append(self.decode(tokens)[:most_letters])
        return texts


class Whisper(Seq2Seq):
    model_types = ("whisper",)
    front_end_weights = ("encoder.conv1.weight", "encoder.conv2.weight")
    input_names = ("input_features",)

    def code_of(self, language: str) -> str:
        """Checkpoints write Hindi, hi or <|hi|>, and users also hi-IN."""
        name = language.strip("<|>").lower().replace("_", "-").partition("-")[0]
        return TO_LANGUAGE_CODE.get(name, name)

    def own_language(self) -> str:
        """Older checkpoints force its token. These tokens follow the start token, in order."""
        forced = dict(self.stated.get("forced_decoder_ids", ())).get(1)
        codes = dict(enumerate(LANGUAGES, self.config.decoder_start_token_id + 1))
        return super().own_language() or codes.get(forced or 0, "")

    def check(self) -> None:
        super().check()
        if self.config.pad_token_id is None:
            raise InputError(f"Model {self.name!r} has no pad_token_id in its config.json.")

    @cached_property
    def input_sizes(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.config.num_mel_bins, 2 * self.config.max_source_positions

    @cached_property
    def processor(self) -> Processor:
        processor = super().processor
        known = sorted(_languages(processor.tokenizer)) if self._prompt else ["en"]
        if self.language not in known:
            lacks = f"The model's tokenizer has no language {self.language!r}."
            raise InputError(f"{lacks} For --language it has: {', '.join(known) or 'none'}.")
        processor.tokenizer.set_prefix_tokens(**self._prompt, predict_timestamps=False)
        return processor

    @property
    def _prompt(self) -> dict[str, str]:
        # Added tokens can make an English vocabulary as large as a multilingual one.
        is_large = self.config.vocab_size >= _FIRST_MULTILINGUAL_VOCABULARY
        multilingual = is_large and self.config.eos_token_id != _END_OF_ENGLISH_TEXT
        return {"language": self.language, "task": "transcribe"} if multilingual else {}

    @cached_property
    def spellings(self) -> Mapping[str, str]:  # type: ignore[override]
        return self.processor.tokenizer.english_spelling_normalizer or {}

    def prepare(self, network: Any) -> None:
        # Whisper's audio positions are fixed sinusoids, but loading marks them as trainable.
        network.get_encoder().embed_positions.requires_grad_(False)
        use_lean_attention(network)
        # Older fine-tuned checkpoints lack what `generate` builds its prompt from.
        settings, tokenizer = network.generation_config, self.processor.tokenizer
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
        # A saved model then decodes as it was trained.
        vars(settings).update(self._prompt, _from_model_config=False)

    def encode(self, text: str) -> list[int]:
        tokenizer, limit = self.processor.tokenizer, self.config.max_target_positions
        # The network puts the start token in front by itself.
        return self._tokens(tokenizer.prefix_tokens[1:], f" {text}", tokenizer.eos_token_id, limit)

    def decode(self, labels: Sequence[int]) -> str:
        words = [id_ for id_ in labels if id_ in self._text_ids]
        return self.processor.tokenizer.decode(words, clean_up_tokenization_spaces=False)

    @cached_property
    def _text_ids(self) -> frozenset[int]:
        """The ids from the end of the text on are markers, but for those that fine-tuning added."""
        added = self.processor.tokenizer.added_tokens_decoder.items()
        words = (id_ for id_, t in added if not (t.special or t.content.startswith("<|")))
        return frozenset([*range(self.processor.tokenizer.eos_token_id), *words])

    def transcribe(self, network: Any, recordings: Sequence[np.ndarray]) -> list[str]:
        spectrograms = (self.inputs(each)["input_features"] for each in recordings)
        encoded = [network.get_encoder()(each.to(network.device))[0] for each in spectrograms]
        prefix = len(self.processor.tokenizer.prefix_tokens)
        caps = [self._caps(samples) for samples in recordings]
        longest = max(most_tokens for most_tokens, _ in caps)
        # In bfloat16, a CPU attends from one token four times as slowly.
        with torch.autocast("cpu", enabled=False):
            sequences = self._generate(
                network,
                encoder_outputs=BaseModelOutput(cast(Any, torch.cat(encoded).float())),
                max_new_tokens=min(longest + 1, self.config.max_target_positions - prefix),
                force_unique_generate_call=True,
                **self._prompt,
            )
        return [
            self.decode(tokens[: prefix + most_tokens])[:most_letters]
            for tokens, (most_tokens, most_letters) in zip(sequences, caps, strict=True)
        ]

    def text_of(self, choices: Sequence[Sequence[int]]) -> str:
        spoken = choices[len(self.processor.tokenizer.prefix_tokens) :]
        words = ([id_ for id_ in ids if id_ in self._text_ids] for ids in spoken)
        return self.decode([ids[0] for ids in words if ids]).strip()

    def cuts(self, seconds: float) -> bool:
        return seconds > self.processor.feature_extractor.chunk_length


def _languages(tokenizer: Any) -> dict[str, int]:
    """The library also lists those of later Whispers, and would give them a neighbor's token."""
    ids = {code: tokenizer.convert_tokens_to_ids(f"<|{code}|>") for code in LANGUAGES}
    return {code: id_ for code, id_ in ids.items() if id_ not in (None, tokenizer.unk_token_id)}
