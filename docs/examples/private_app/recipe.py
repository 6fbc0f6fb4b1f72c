"""The recipe, the model under it, and its local training.

To take a recipe from `fedasr recommend`: python recipe.py RESULT.json [recommended_untrusted]
"""

import json
import sys
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fedasr

SAMPLE_RATE = 16_000
FILE = Path(__file__).with_name("recipe.json")


@dataclass(frozen=True)
class Recipe:
    """It ships with the app's code, so no message and no run config can change it."""

    model: str
    language: str
    model_spec: str
    spec: str
    lr: float
    steps: int
    server_rate: float
    reply_after: float
    """Seconds. The slowest device has to load the model and train in nine tenths of them."""

    @property
    def is_summed(self) -> bool:
        return "distributed-dp" in self.spec


RECIPE = Recipe(**json.loads(FILE.read_bytes()))


def adopt(path: str, choice: str = "recommended") -> None:
    """Keeps the recipe alone: the rest of a result describes the corpus and its speakers."""
    result = json.loads(Path(path).read_bytes())
    if not (chosen := result.get(choice)):
        sys.exit(f"{path} has no recipe named {choice}.")
    if result["deployment"]["colluding"] and chosen["secagg"]:
        sys.exit(f"The sum in {path} is too small for its colluders. Recommend again.")
    recipe = Recipe(
        model=result["config"]["model"],
        language=result["config"]["language"] or "en",
        model_spec=chosen["model_spec"],
        spec=chosen["mod_spec"],
        lr=chosen["client"]["lr"],
        steps=chosen["client"]["steps"],
        server_rate=chosen["server"]["rate"],
        reply_after=RECIPE.reply_after,
    )
    FILE.write_text(json.dumps(asdict(recipe), indent=2) + "\n")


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


if __name__ == "__main__":
    adopt(*sys.argv[1:])
