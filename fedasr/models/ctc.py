"""Waveform models trained with CTC: Wav2Vec2, HuBERT and their relatives."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from fedasr.errors import UnusableUtterance
from fedasr.models.attention import use_lean_attention
from fedasr.models.huggingface import HuggingFaceModel
from fedasr.models.model import Example
from fedasr.models.spelling import spell


class Ctc(HuggingFaceModel):
    auto_class = "AutoModelForCTC"
    # A summed loss grows with the text, and a zeroed infinite one would pass for a quiet update.
    config_overrides: ClassVar[dict[str, Any]] = {
        "ctc_loss_reduction": "mean",
        "ctc_zero_infinity": False,
    }

    @staticmethod
    def accepts(config: Any) -> bool:
        return hasattr(config, "conv_stride") and hasattr(config, "ctc_loss_reduction")

    @staticmethod
    def front_end(names: Sequence[str]) -> list[str]:
        kernels = [n for n in names if ".conv_layers." in n and n.endswith(".conv.weight")]
        projections = ("feature_projection.projection.weight", "feature_projection.weight")
        return kernels[-1:] + [name for name in names if name.endswith(projections)]

    def prepare(self, network: Any) -> None:
        use_lean_attention(network)
        # Despite its name, the flag only asks for the gradient of the waveform, which is costly.
        network.base_model.feature_extractor._requires_grad = False

    def labels(self, text: str, seconds: float) -> list[int]:
        spelled = spell(text, self._alphabet, self.language)
        if not spelled:
            raise UnusableUtterance("the transcript has nothing that the model can spell")
        labels = self.processor.tokenizer(spelled).input_ids
        # CTC needs a frame for each token, and a blank between repeats.
        needed = len(labels) + sum(a == b for a, b in pairwise(labels))
        if needed > self._frames(max(round(seconds * self.sample_rate), self._min_samples)):
            raise UnusableUtterance("the transcript is too long for its audio")
        return labels

    def inputs(self, samples: np.ndarray) -> Example:
        samples = np.pad(samples, (0, max(self._min_samples - len(samples), 0)))
        batch = self.processor.feature_extractor(
            samples, sampling_rate=self.sample_rate, return_tensors="pt"
        )
        return {"input_values": batch.input_values}

    def transcribe(self, network: Any, recordings: Sequence[np.ndarray]) -> list[str]:
        # One at a time: padding changes what Wav2Vec2-Base hears.
        waveforms = (self.inputs(samples)["input_values"] for samples in recordings)
        outputs = (network(waveform.to(network.device)) for waveform in waveforms)
        return [self.processor.tokenizer.decode(output.logits[0].argmax(-1)) for output in outputs]

    @cached_property
    def _alphabet(self) -> frozenset[str]:
        tokenizer = self.processor.tokenizer
        delimiter = getattr(tokenizer, "word_delimiter_token", None)
        return frozenset(t for t in tokenizer.get_vocab() if len(t) == 1 and t != delimiter)

    @cached_property
    def _min_samples(self) -> int:
        """Time masking fails on fewer frames than one mask, so shorter audio is padded."""
        return (self.config.mask_time_length + 2) * math.prod(self.config.conv_stride)

    def _frames(self, samples: int) -> int:
        for kernel, stride in zip(self.config.conv_kernel, self.config.conv_stride, strict=True):
            samples = (samples - kernel) // stride + 1
        return samples
