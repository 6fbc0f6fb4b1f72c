"""Which trap fits which model."""

from attacks.traps.quiet_whisper import QuietWhisperTrap
from attacks.traps.trap import Trap
from attacks.traps.wav2vec2 import Wav2Vec2Trap
from attacks.traps.whisper import WhisperTrap
from attacks.traps.whisper_biases import BiasTrap
from fedasr.models.ctc import WaveformCtc
from fedasr.models.model import Model
from fedasr.models.whisper import Whisper
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining


def build_trap(
    model: Model, start: GlobalModel, training: LocalTraining, quiet: bool = False
) -> Trap | None:
    """Return the trap for this model and training, or None, which does not mean that none exists.

    A `quiet` trap leaves a model that still recognizes speech.
    """
    if training.steps == 0 or training.lr == 0:
        return None
    # Dropout would blur the position embedding, by which Whisper's units fire.
    if isinstance(model, Whisper) and not (training.mode == "train" and model.config.dropout):
        if quiet:
            return QuietWhisperTrap.build(model, start, training)
        return WhisperTrap.build(model, start, training) or BiasTrap.build(model, start, training)
    if isinstance(model, WaveformCtc) and not quiet:
        return Wav2Vec2Trap.build(model, start, training)
    return None
