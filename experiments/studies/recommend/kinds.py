"""The kinds of recipe: which weights a device trains."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from experiments.studies.compare.federation import Federation
from experiments.studies.compare.utility import UtilitySplit
from fedasr.corpora.reading import read_corpus
from fedasr.defenses.channel import Channel
from fedasr.defenses.defense import Update
from fedasr.defenses.subspace import bases_file, fit_bases, in_spec
from fedasr.errors import InputError, listing
from fedasr.models.layout import FRONT_END, Layout
from fedasr.models.model import Model
from fedasr.options.audit import AuditConfig
from fedasr.planning.plan import CheckedUtterance, Sample, Selector, in_turns
from fedasr.progress import Progress
from fedasr.storage.files import write_private
from fedasr.storage.store import Store
from fedasr.training.recipe import Recipe

SUBSPACE = "subspace"
_PUBLIC_UTTERANCES, _RANK = 48, 64
# At this rate, an update is the gradient itself.
_GRADIENT = Recipe("sgd", lr=1.0, mode="eval")


@dataclass(frozen=True)
class Kind:
    trains: str
    """In words."""
    spec: str


EVERY_WEIGHT = Kind("all weights", "")


def _biases_and_norms(layout: Layout) -> str:
    matrices = [f".{name}." for name, shape in layout.shapes.items() if len(shape) > 1]

    def shortest(name: str) -> str:
        """The part of a vector's name that chooses no matrix."""
        parts = [*reversed(name.split(".")[-2:]), name]
        return next(part for part in parts if not any(f".{part}." in each for each in matrices))

    vectors = [name for name, shape in layout.shapes.items() if len(shape) == 1]
    if not vectors:
        raise InputError("The model has no biases or norms.")
    return "freeze:train=" + "|".join(dict.fromkeys(map(shortest, vectors)))


KINDS: dict[str, Callable[[Layout], Kind]] = {
    "biases": lambda layout: Kind("biases and norms", _biases_and_norms(layout)),
    "adapters": lambda layout: Kind("adapters", "lora:rank=4"),
    "encoder": lambda layout: Kind("the encoder's layers", "freeze:train=encoder.layers"),
    "decoder": lambda layout: Kind("the decoder's layers", "freeze:train=decoder.layers"),
    "all": lambda layout: EVERY_WEIGHT,
}


def public_speech(
    spec: str, config: AuditConfig, model: Model, split: UtilitySplit
) -> list[CheckedUtterance]:
    """The subspace is sent to everyone, so it must owe nothing to the speakers it is to protect."""
    corpus, selector = read_corpus(spec), Selector(model, config.seed)
    speech = selector.by_speaker(corpus.utterances, _PUBLIC_UTTERANCES, _PUBLIC_UTTERANCES // 4)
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
    return in_turns(speech)[:_PUBLIC_UTTERANCES]


def subspace_kind(
    config: AuditConfig, speech: Sequence[CheckedUtterance], progress: Progress
) -> Kind:
    """Its file goes to `config.out`, named by what it was made from."""
    federation = Federation(config, [speech])
    samples = [Sample((utterance,)) for utterance in speech]
    key = federation.key(Channel(), _GRADIENT, _RANK, [sample.content for sample in samples])
    layout, weights = federation.model.layout, federation.start(Channel()).weights
    layers = [
        name
        for name, module in federation.model.load(config.seed).named_modules()
        if isinstance(module, torch.nn.Linear)
        and layout.layer_of(f"{name}.weight") not in (None, FRONT_END)
    ]

    def gradients() -> Iterator[Update]:
        for done, sample in enumerate(samples):
            progress(done, len(samples))
            update = federation.update(Channel(), _GRADIENT, sample, weights)
            yield {name: update[f"{name}.weight"] for name in layers if f"{name}.weight" in update}

    store = Store()
    if (tensors := store.aggregate(key)) is None:
        if not (tensors := fit_bases(gradients(), _RANK)):
            raise InputError("The model trains no linear layer to take a subspace of.")
        store.put_aggregate(key, tensors)
    path = Path(config.out, f"subspace-{key[:8]}.safetensors")
    write_private(path, bases_file(tensors))
    return Kind("a subspace from public speech", f"{SUBSPACE}:file={in_spec(path)}")
