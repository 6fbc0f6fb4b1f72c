"""The guard of a simulated device, which shipped with the config's model."""

from fedasr.corpora.audio import Audio, read_audio
from fedasr.corpora.reading import read_corpus
from fedasr.defenses.built_in import Guarding
from fedasr.defenses.channel import Channel
from fedasr.defenses.guard import Guard
from fedasr.errors import GuardRefusal, InputError, UnusableUtterance
from fedasr.models.model import Model
from fedasr.models.weights import Weights, trainable_weights, weights_of

_CLIPS = 4


def public_clips(settings: Guarding | None) -> list[tuple[Audio, str]]:
    """What a guard tests the model on. Raises `InputError` if that cannot be read."""
    if not settings or settings.corpus == "none":
        return []
    public = read_corpus(settings.corpus).utterances
    spread = range(0, len(public), len(public) // _CLIPS or 1)[:_CLIPS]
    try:
        return [(read_audio(public[i]), public[i].text) for i in spread]
    except UnusableUtterance as error:
        raise InputError(f"The guard cannot use a clip of {settings.corpus}: {error}.") from error


class SimulatedGuard:
    """A guard's answer does not depend on the speaker, so this checks each W_g only once."""

    def __init__(self, settings: Guarding, model: Model, channel: Channel, seed: int) -> None:
        network = model.load(seed)
        channel.alter_model(network, seed)
        speech = [
            (audio.at_rate(model.sample_rate), text) for audio, text in public_clips(settings)
        ]
        self._guard = Guard(
            weights_of(network),
            trainable_weights(network),
            model if speech else None,
            speech,
            network=network,
            drift=settings.drift,
        )
        self._answers: list[tuple[Weights, str | None]] = []

    def check(self, weights: Weights) -> None:
        """Raises `GuardRefusal` if the device must not train on these weights."""
        known = (a for a in self._answers if all(a[0].get(n) is t for n, t in weights.items()))
        if not (answer := next(known, None)):
            answer = dict(weights), self._guard.refusal(weights)
            # Two are kept, as a server that isolates sends two in turn.
            self._answers = [*self._answers[-1:], answer]
        if answer[1]:
            raise GuardRefusal(answer[1])
