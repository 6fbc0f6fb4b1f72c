"""The recipe, the model under it, and its local training."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fedasr

SAMPLE_RATE = 16_000
CHOICE = "recommended"
"""Or "recommended_untrusted", for the recipe that holds whatever the server does."""


@dataclass(frozen=True)
class Recipe:
    """It is part of the app's code, so no message and no run config can change it."""

    model: str = "openai/whisper-tiny"
    language: str = "en"
    model_spec: str = "biases"
    # A cohort of 3 is for a trial. With 500 devices a round, of which a tenth is lost, it is 434.
    spec: str = "distributed-dp:epsilon=3.24,norm=0.0035,updates=20,cohort=3"
    lr: float = 0.002
    steps: int = 1
    server_rate: float = 16.0

    @property
    def is_summed(self) -> bool:
        return "distributed-dp" in self.spec

    @classmethod
    def recommended(cls, path: Path) -> "Recipe":
        """Reads the `result.json` of `fedasr recommend`."""
        result = json.loads(path.read_bytes())
        recommended = result[CHOICE]
        if not recommended:
            raise ValueError(f"{path} recommends no recipe.")
        if result["deployment"]["colluding"] and recommended["secagg"]:
            raise ValueError(f"The sum in {path} is too small for its colluders. Recommend again.")
        return cls(
            model=result["config"]["model"],
            language=result["config"]["language"],
            model_spec=recommended["model_spec"],
            spec=recommended["mod_spec"],
            lr=recommended["client"]["lr"],
            steps=recommended["client"]["steps"],
            server_rate=recommended["server"]["rate"],
        )


RECOMMENDATION = Path(__file__).with_name("recommendation.json")
RECIPE = Recipe.recommended(RECOMMENDATION) if RECOMMENDATION.exists() else Recipe()


@cache
def load_model() -> Any:
    # Imported late: of the five messages of a round, only one needs the model.
    from transformers import WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(RECIPE.model)
    model.get_encoder().embed_positions.requires_grad_(False)
    fedasr.defend_model(model, RECIPE.model_spec)
    return model


@cache
def load_processor() -> Any:
    from transformers import WhisperProcessor

    prompt = {"language": RECIPE.language, "task": "transcribe"}
    is_multilingual = getattr(load_model().generation_config, "is_multilingual", False)
    processor = WhisperProcessor.from_pretrained(RECIPE.model)
    processor.tokenizer.set_prefix_tokens(**prompt if is_multilingual else {})
    return processor


def trained() -> dict[str, torch.Tensor]:
    """Only these travel: noise falls on every weight that is sent."""
    return {name: p for name, p in load_model().named_parameters() if p.requires_grad}


def train(weights: dict[str, torch.Tensor], speech: list[tuple[np.ndarray, str]]) -> None:
    """Loads the weights, and takes a step on each utterance."""
    model, parameters = load_model().train(), trained()
    for name, parameter in parameters.items():
        parameter.detach().copy_(weights[name])
    optimizer = torch.optim.SGD(parameters.values(), RECIPE.lr)
    for samples, text in speech:
        text = f" {text.capitalize() if text.isupper() else text}"
        batch = load_processor()(samples, sampling_rate=SAMPLE_RATE, text=text, return_tensors="pt")
        optimizer.zero_grad()
        model(input_features=batch["input_features"], labels=batch["labels"][:, 1:]).loss.backward()
        optimizer.step()
