"""The recipe, the model under it, and its local training."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import fedasr

SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class Recipe:
    model: str
    language: str
    model_spec: str
    mod_spec: str
    lr: float
    steps: int
    server_rate: float
    per_round: int
    rounds: int
    dropouts: float

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "Recipe":
        """A real app would have these values in its code, where the server cannot change them."""
        result = json.loads(Path(config["recommendation"]).read_bytes())
        recommended, deployment = result["recommended"], result["deployment"]
        if not (recommended and recommended["secagg"]):
            raise ValueError("This app takes a recommendation with secure aggregation.")
        spec, dropouts = recommended["mod_spec"], deployment["dropouts"]
        if config["per-round"]:
            # Fewer devices each add a larger share, so the sum keeps its noise and its guarantee.
            spec, dropouts = re.sub(r"cohort=\d+", f"cohort={config['per-round']}", spec), 0
        return cls(
            model=result["config"]["model"],
            language=result["config"]["language"],
            model_spec=recommended["model_spec"],
            mod_spec=spec,
            lr=recommended["client"]["lr"],
            steps=recommended["client"]["steps"],
            server_rate=recommended["server"]["rate"],
            per_round=config["per-round"] or deployment["per_round"],
            rounds=config["rounds"] or deployment["rounds"],
            dropouts=dropouts,
        )


@cache
def load_model(recipe: Recipe) -> Any:
    model = WhisperForConditionalGeneration.from_pretrained(recipe.model)
    model.get_encoder().embed_positions.requires_grad_(False)
    fedasr.defend_model(model, recipe.model_spec)
    return model


@cache
def load_processor(recipe: Recipe) -> Any:
    prompt = {"language": recipe.language, "task": "transcribe"}
    is_multilingual = getattr(load_model(recipe).generation_config, "is_multilingual", False)
    processor = WhisperProcessor.from_pretrained(recipe.model)
    processor.tokenizer.set_prefix_tokens(**prompt if is_multilingual else {})
    return processor


def trained(recipe: Recipe) -> dict[str, torch.Tensor]:
    return {name: p for name, p in load_model(recipe).named_parameters() if p.requires_grad}


def train(
    recipe: Recipe, weights: list[np.ndarray], speech: list[tuple[np.ndarray, str]]
) -> list[np.ndarray]:
    """Returns W_s - W_g: SecAgg+ can round a small difference far more finely than a weight."""
    model, parameters = load_model(recipe).train(), list(trained(recipe).values())
    for parameter, values in zip(parameters, weights, strict=True):
        parameter.detach().copy_(torch.from_numpy(values))
    optimizer = torch.optim.SGD(parameters, recipe.lr)
    for samples, text in speech:
        text = f" {text.capitalize() if text.isupper() else text}"
        batch = load_processor(recipe)(
            samples, sampling_rate=SAMPLE_RATE, text=text, return_tensors="pt"
        )
        model(input_features=batch["input_features"], labels=batch["labels"][:, 1:]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p.detach().numpy() - w for p, w in zip(parameters, weights, strict=True)]
