"""The kinds of recipe: which weights a device trains."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from scipy.special import ndtri

from experiments.studies.pricing import Pricing
from fedasr.corpora.reading import read_corpus
from fedasr.defenses.defense import Update
from fedasr.defenses.grammar import Step
from fedasr.defenses.in_training import Bases, bases_file, fit_bases, narrowed
from fedasr.defenses.specs import Channel
from fedasr.errors import InputError, listing
from fedasr.models.layout import FRONT_END
from fedasr.models.model import Model
from fedasr.options.base import Options
from fedasr.options.studies import RecommendConfig
from fedasr.planning.held_out import UtilitySplit
from fedasr.planning.plan import CheckedUtterance, Sample, Selector, in_turns
from fedasr.storage.files import write_private
from fedasr.storage.store import load_tensors, save_tensors
from fedasr.training.local_training import LocalTraining
from server.engines.local import LocalEngine
from server.federation.runtime import single_update

SUBSPACE = "subspace"
_PUBLIC_SPEAKERS, _PUBLIC_EACH, _RANK = 48, 12, 64
FITTED_ON = 48
"""So many public utterances give the subspaces."""
# At this rate, an update is the gradient itself.
_GRADIENT = LocalTraining("sgd", lr=1.0, mode="eval")


@dataclass(frozen=True)
class Kind:
    trains: str
    spec: str


EVERY_WEIGHT = Kind("all weights", "")
KINDS = {
    "biases": Kind("biases and norms", "biases"),
    "adapters": Kind("adapters", "lora:rank=4"),
    "encoder": Kind("the encoder's layers", "freeze:train=encoder.layers"),
    "decoder": Kind("the decoder's layers", "freeze:train=decoder.layers"),
    "all": EVERY_WEIGHT,
}


def public_speech(
    spec: str, config: Options, model: Model, split: UtilitySplit
) -> list[CheckedUtterance]:
    """The subspace is sent to everyone, so it must owe nothing to the speakers it is to protect."""
    corpus, selector = read_corpus(spec), Selector(model, config.seed)
    speech = selector.by_speaker(corpus.utterances, _PUBLIC_SPEAKERS, _PUBLIC_EACH)
    held = [*(u for spoken in split.training for u in spoken), *split.validation, *split.test]
    digests = {utterance.recording.digest for utterance in held}
    shared = {
        spoken[0].speaker
        for spoken in speech
        if spoken[0].speaker in split.names or any(u.recording.digest in digests for u in spoken)
    }
    if shared:
        raise InputError(
            f"The public corpus shares a speaker's name or audio with the corpus: "
            f"{listing(sorted(shared)[:3])}."
        )
    if not speech:
        raise InputError(f"The model can train on nothing in the public corpus {spec}.")
    return in_turns(speech)


def subspace_kinds(
    config: RecommendConfig, public: Sequence[CheckedUtterance], pricing: Pricing
) -> tuple[Kind, Kind]:
    """A wide one and a narrow one. The server makes them by itself, as files in `config.out`."""
    speech = public[:FITTED_ON]
    engine, start = LocalEngine(config.clients, speech), pricing.conditions(Channel(), _GRADIENT)
    samples, layout = [Sample((utterance,)) for utterance in speech], pricing.model.layout
    key = start.key(_RANK, [sample.content for sample in samples])
    layers = [
        name
        for name, module in pricing.model.load(config.seed).named_modules()
        if isinstance(module, torch.nn.Linear)
        and layout.layer_of(f"{name}.weight") not in (None, FRONT_END)
    ]

    def gradients() -> Iterator[Update]:
        for done, sample in enumerate(samples):
            pricing.runtime.progress(done, len(samples), "fitting a subspace to public speech")
            update = single_update(engine, start, sample)
            yield {name: update[f"{name}.weight"] for name in layers if f"{name}.weight" in update}

    stored = pricing.runtime.store.tensors_path(key)
    tensors: Bases = (
        saved[0] if (saved := load_tensors(stored, key)) else fit_bases(gradients(), _RANK)
    )
    if not tensors:
        raise InputError("The model trains no linear layer to take a subspace of.")
    save_tensors(stored, key, tensors)

    def kind(trains: str, rank: int) -> Kind:
        path = Path(config.out, f"subspace-{key[:8]}-{rank}.safetensors")
        write_private(path, bases_file(narrowed(tensors, rank)))
        return Kind(f"{trains} from public speech", str(Step.of(SUBSPACE, file=path)))

    # At so many weights, the noise of local DP in the mean of all devices is as long as an update.
    weights = ndtri(0.5 + config.limit) ** 2 * config.devices
    few = min(max(math.isqrt(int(weights / (len(tensors) / 2))), 1), _RANK)
    return kind("a subspace", _RANK), kind("a few directions", few)
