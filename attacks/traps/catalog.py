"""Which trap fits which model."""

from attacks.traps.trap import Trap
from attacks.traps.whisper import WhisperTrap
from fedasr.models.model import Model
from fedasr.models.whisper import Whisper
from fedasr.training.global_model import GlobalModel
from fedasr.training.recipe import Recipe


def build_trap(
    model: Model, start: GlobalModel, recipe: Recipe, quiet: bool = False
) -> Trap | None:
    """Return the trap for this model and training, or None, which does not mean that none exists.

    A `quiet` trap leaves a model that still recognizes speech.
    """
    if recipe.steps == 0 or recipe.lr == 0:
        return None
    if isinstance(model, Whisper) and not quiet:
        # Dropout would blur the position embedding, by which the units fire.
        drops = recipe.mode == "train" and model.config.dropout > 0
        return None if drops else WhisperTrap.build(model, start, recipe)
    return None
