"""The model and its local training. `--trainer task:train` trains shadows the same way."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import WhisperForConditionalGeneration, WhisperProcessor

MODEL = os.environ.get("ASR_MODEL", "openai/whisper-tiny")
SAMPLE_RATE = 16_000

Weights = dict[str, torch.Tensor]


@cache
def load_model() -> Any:
    return WhisperForConditionalGeneration.from_pretrained(MODEL)


@cache
def load_processor() -> Any:
    return WhisperProcessor.from_pretrained(MODEL)


def train(weights: Weights, speech: list[tuple[np.ndarray, str]]) -> Weights:
    model = load_model()
    model.load_state_dict(weights)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for samples, text in speech:
        batch = load_processor()(samples, sampling_rate=SAMPLE_RATE, text=text, return_tensors="pt")
        model(input_features=batch["input_features"], labels=batch["labels"][:, 1:]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def save(weights: Weights, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in weights.items()}, path)
