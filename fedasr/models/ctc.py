"""Models trained with CTC: Wav2Vec2, HuBERT and MMS on waveforms, w2v-BERT and Parakeet on mels."""

import math
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCTC

from fedasr.errors import InputError, UnusableUtterance, listing
from fedasr.models.huggingface import HuggingFaceModel, Processor, find_file, reading
from fedasr.models.lean import recomputing, use_lean_attention
from fedasr.models.model import Example
from fedasr.models.spelling import spell
from fedasr.models.weights import open_tensors

# Longer recordings keep only each layer's input for the backward pass.
_SECONDS_KEPT_WHOLE = 15
_MARKER = re.compile(r"<.+>|\[.+\]|_?")
# An alphabet may have a few digraphs. A vocabulary with a larger share of them is of phonemes.
_MOST_DIGRAPHS = 1 / 8


class Ctc(HuggingFaceModel):
    auto_class = AutoModelForCTC
    # A summed loss grows with the text, and a zeroed infinite one would pass for a quiet update.
    config_overrides = {"ctc_loss_reduction": "mean", "ctc_zero_infinity": False}
    least_samples: int
    """Time masking fails on fewer frames than one mask, so shorter audio is padded."""

    @property
    def longest_seconds(self) -> float:  # type: ignore[override]
        return 40 if self._relates_all_frames else 120

    @cached_property
    def processor(self) -> Processor:
        processor = super().processor
        tokenizer = processor.tokenizer
        if getattr(tokenizer, "target_lang", None):
            tokenizer.set_target_lang(self._language_among(tokenizer.vocab))
        # Despite its name, the flag turns the text into capitals, whatever the vocabulary holds.
        if any(token.islower() for token in tokenizer.get_vocab() if len(token) == 1):
            tokenizer.do_lower_case = False
        return processor

    def own_language(self) -> str:
        language = self.stated.get("target_lang") or super().own_language()
        return "en" if language == "eng" else language

    def check(self) -> None:
        super().check()
        _ = self.skeleton, self._blank

    def build(self) -> Any:
        network = super().build()
        if self._language_weights:
            network.load_adapter(self.processor.tokenizer.target_lang)
        return network

    def prepare(self, network: Any) -> None:
        use_lean_attention(network)
        network.config.pad_token_id = self._blank

    def normalize(self, text: str) -> str:
        if self._phonemes:
            if not self._vocabulary.keys() >= set(text.split()):
                raise UnusableUtterance(
                    "the model's vocabulary is of phonemes, such as "
                    f"{' '.join(self._phonemes[:3])}, so a transcript must list those, with spaces"
                )
            return super().normalize(text)
        spelled = spell(text, self._alphabet, self.language)
        # The vocabulary of a script without spaces may have no label for one.
        has_spaces = self._is_subwords or self._vocabulary.keys() & {self._delimiter, " "}
        return spelled if has_spaces else spelled.replace(" ", "")

    def encode(self, text: str) -> list[int]:
        if self._phonemes:
            return [self._vocabulary[phoneme] for phoneme in text.split()]
        # The tokenizer turns each space into its delimiter, even if the space has a label.
        if " " in self._vocabulary and self._delimiter not in self._vocabulary:
            return [self._vocabulary[letter] for letter in text]
        return self.processor.tokenizer(text, add_special_tokens=False).input_ids

    def decode(self, labels: Sequence[int]) -> str:
        if self._phonemes:
            return " ".join(self.processor.tokenizer.convert_ids_to_tokens(labels))
        return self.processor.tokenizer.decode(labels, group_tokens=False)

    def labels(self, text: str, seconds: float) -> list[int]:
        labels = super().labels(text, seconds)
        # CTC needs a frame for each token, and a blank between repeats.
        needed = len(labels) + sum(a == b for a, b in pairwise(labels))
        samples = max(round(seconds * self.sample_rate), self.least_samples)
        frames_of = getattr(self.skeleton, "_get_subsampling_output_length", None)
        frames_of = frames_of or self.skeleton._get_feat_extract_output_lengths
        if needed > int(frames_of(torch.tensor(self.input_length(samples)))):
            raise UnusableUtterance("the transcript is too long for its audio")
        return labels

    def inputs(self, samples: np.ndarray) -> Example:
        return super().inputs(np.pad(samples, (0, max(self.least_samples - len(samples), 0))))

    def input_length(self, samples: int) -> int:
        """Returns the length of the first of `inputs`, for a recording that needs no padding."""
        one, two = self._lengths
        return one + (samples - self.sample_rate) * (two - one) // self.sample_rate

    @cached_property
    def _lengths(self) -> list[int]:
        """Returns the lengths of the inputs for one second and for two."""
        clips = (np.ones(seconds * self.sample_rate, np.float32) for seconds in (1, 2))
        return [HuggingFaceModel.inputs(self, clip)[self.input_names[0]].shape[1] for clip in clips]

    def loss(self, network: Any, example: Example) -> torch.Tensor:
        heard = example[self.input_names[0]]
        # In bfloat16, twice the length takes the same memory, unless that grows with its square.
        is_halved = torch.is_autocast_enabled("cpu") and not self._relates_all_frames
        seconds = _SECONDS_KEPT_WHOLE * (2 if is_halved else 1)
        is_long = heard.shape[1] > self.input_length(seconds * self.sample_rate)
        if is_long and (heard.is_cpu or self._relates_all_frames):
            with recomputing(network):
                return network(**example).loss
        return network(**example).loss

    def transcribe(self, network: Any, recordings: Sequence[np.ndarray]) -> list[str]:
        # One at a time: padding changes what Wav2Vec2-Base hears.
        batches = (self.inputs(samples) for samples in recordings)
        outputs = (network(**{k: v.to(network.device) for k, v in b.items()}) for b in batches)
        paths = (groupby(out.logits[0].argmax(-1).tolist()) for out in outputs)
        return [self.decode([id_ for id_, _ in path if id_ != self._blank]) for path in paths]

    @property
    def _relates_all_frames(self) -> bool:
        """Relative positions take memory for each pair of frames: in w2v-BERT, 9 GB at 120 s."""
        positions = getattr(self.config, "position_embeddings_type", None)
        is_relative = positions in ("relative", "relative_key")
        return is_relative or self.config.model_type in ("wavlm", "sew-d")

    @cached_property
    def _outputs(self) -> int:
        if not self._language_weights:
            return self.config.vocab_size
        with reading(self.name):
            return len(open_tensors(self._language_weights)["lm_head.weight"])

    @cached_property
    def _blank(self) -> int:
        """The loss takes the config's, which is often left at 0 even if that is a letter."""
        stated, own = self.config.pad_token_id, self.processor.tokenizer.pad_token_id
        token = next((t for t, id_ in self._vocabulary.items() if id_ == stated), "")
        if stated in range(self._outputs) and _MARKER.fullmatch(token):
            return own if self._language_weights else stated
        if own not in range(self._outputs):
            raise InputError(
                f"Model {self.name!r} has no label for CTC's blank: its config's pad_token_id, "
                f"{stated}, is that of {token!r}, and it has no output for its tokenizer's, {own}."
            )
        return own

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return {t: i for t, i in self.processor.tokenizer.get_vocab().items() if i < self._outputs}

    @cached_property
    def _phonemes(self) -> list[str]:
        """Returns those that are written with several letters. An alphabet has none."""
        spoken = [token for token in self._vocabulary if not _MARKER.fullmatch(token)]
        longer = [token for token in spoken if sum(map(str.isalpha, token)) > 1]
        return [] if self._is_subwords or len(longer) <= _MOST_DIGRAPHS * len(spoken) else longer

    @property
    def _is_subwords(self) -> bool:
        return not hasattr(self.processor.tokenizer, "word_delimiter_token")

    @property
    def _delimiter(self) -> str:
        """Returns the token between words. Tokenizers of subwords have SentencePiece's."""
        return getattr(self.processor.tokenizer, "word_delimiter_token", None) or "▁"

    @cached_property
    def _alphabet(self) -> frozenset[str]:
        return frozenset(t for t in self._vocabulary if len(t) == 1 and t != self._delimiter)

    def _language_among(self, known: Collection[str]) -> str:
        """MMS has a vocabulary for each language, under a code of three letters."""
        if self.language in known:
            return self.language
        if self.language == "en" and "eng" in known:
            return "eng"
        likeliest = sorted(known, key=lambda code: (not code.startswith(self.language[:2]), code))
        raise InputError(
            f"The model has no language {self.language!r}. It has: {listing(likeliest)}."
        )

    @cached_property
    def _language_weights(self) -> Path | None:
        """The adapters and head of MMS, for another language than the one it was saved with."""
        if not getattr(self.config, "adapter_attn_dim", None):
            return None
        language, saved = self.processor.tokenizer.target_lang, self.stated.get("target_lang")
        if language == saved:
            return None
        files = [f"adapter.{language}.{suffix}" for suffix in ("safetensors", "bin")]
        with reading(self.name):
            found = find_file(self.base or self.name, *files)
        if not found:
            raise InputError(
                f"Model {self.name!r} has no {files[0]} for its language {language}. "
                f"It was saved with --language {saved}."
            )
        return found


class WaveformCtc(Ctc):
    """This family has the CTC models that hear the waveform, such as Wav2Vec2, HuBERT and MMS."""

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return hasattr(config, "conv_stride") and hasattr(config, "ctc_loss_reduction")

    @cached_property
    def front_end_weights(self) -> tuple[str, ...]:  # type: ignore[override]
        last = f".conv_layers.{len(self.config.conv_stride) - 1}.conv.weight"
        return last, "feature_projection.projection.weight", "feature_projection.weight"

    def prepare(self, network: Any) -> None:
        super().prepare(network)
        # Despite its name, the flag only asks for the gradient of the waveform, which is costly.
        network.base_model.feature_extractor._requires_grad = False

    @cached_property
    def least_samples(self) -> int:  # type: ignore[override]
        return (self.config.mask_time_length + 2) * math.prod(self.config.conv_stride)


class SpectrogramCtc(Ctc):
    """This family has the CTC models that hear a spectrogram: w2v-BERT and Parakeet."""

    model_types = ("wav2vec2-bert", "parakeet_ctc")
    input_names = ("input_features", "attention_mask")
    # Parakeet's convolutions alternate between those over time and those over channels.
    front_end_weights = (
        "feature_projection.projection.weight",
        *("subsampling.layers.3.weight", "subsampling.linear.weight"),
    )

    @cached_property
    def input_sizes(self) -> tuple[int, ...]:  # type: ignore[override]
        width = getattr(self.config, "feature_projection_input_dim", None)
        return (width or self.config.encoder_config.num_mel_bins,)

    @cached_property
    def least_samples(self) -> int:  # type: ignore[override]
        one, two = self._lengths
        # BatchNorm needs two frames to train on, and Parakeet makes each from eight.
        frames = getattr(self.config, "mask_time_length", 16) + 4
        return frames * self.sample_rate // (two - one)
