"""What a recommendation will try: the kinds of recipe, and all that is checked before training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from experiments.studies.pricing import Pricing
from fedasr.corpora.reading import check_columns, read_corpus
from fedasr.defenses.defense import Update
from fedasr.defenses.deployment import FUTILE
from fedasr.defenses.grammar import Step
from fedasr.defenses.in_training import Bases, fit_bases
from fedasr.defenses.specs import Defenses
from fedasr.errors import InputError, Problems, listing
from fedasr.models.families import open_model
from fedasr.models.layout import FRONT_END
from fedasr.models.model import Model
from fedasr.options.base import Speech
from fedasr.options.studies import RecommendConfig
from fedasr.planning.held_out import UtilitySplit, split_speakers
from fedasr.planning.plan import CheckedUtterance, Sample, Selector, in_turns
from fedasr.report.wording import too_little_speech
from fedasr.results.recommendation import is_enough_speech
from fedasr.statistics.wer import words_of
from fedasr.storage.files import cache_dir, check_output, check_writable
from fedasr.storage.sealed import write_sealed
from fedasr.storage.store import load_tensors, save_tensors
from fedasr.training.local_training import LocalTraining
from server.engines.local import LocalEngine
from server.federation.runtime import single_update

_PUBLIC_SPEAKERS, _PUBLIC_EACH, _RANK = 48, 12, 64
FITTED_ON = 48
"""So many public utterances give the subspaces."""
_SMALLER = 4
"""A simulation has this many clients a round or more, and the search so many times fewer."""
_LEAST_UPDATES, _MOST_UPDATES = 256, 1024
# At this rate, an update is the gradient itself.
_GRADIENT = LocalTraining("sgd", lr=1.0, mode="eval")


class Kind(NamedTuple):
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


class SimulatedSize(NamedTuple):
    rounds: int
    clients: int

    @property
    def updates(self) -> int:
        return self.rounds * self.clients


@dataclass(frozen=True)
class Study:
    config: RecommendConfig
    split: UtilitySplit
    kinds: list[Kind]
    public: list[CheckedUtterance]
    warnings: list[str]

    @property
    def size(self) -> SimulatedSize:
        """Less speech would hold undefended training back the most, and flatter the recipes."""
        utterances = min(sum(map(len, self.split.training)), _MOST_UPDATES)
        return self._size(self.config.simulated_updates or max(utterances, _LEAST_UPDATES))

    @property
    def search_size(self) -> SimulatedSize:
        rounds, clients = self._size(self.config.simulated_updates or _LEAST_UPDATES)
        return SimulatedSize(rounds, max(clients // _SMALLER, 1))

    def _size(self, updates: int) -> SimulatedSize:
        rounds = min(self.config.rounds, updates // _SMALLER)
        most = min(self.config.per_round, len(self.split.training))
        return SimulatedSize(rounds, min(updates // rounds, most))

    @property
    def tries_subspace(self) -> bool:
        return bool(self.public) and "subspace" in self.config.train

    @property
    def prices_public(self) -> bool:
        """The default is synthetic speech, on which nobody would train."""
        return "public_corpus" in self.config.given

    @contextmanager
    def if_it_fits(self, kind: str) -> Iterator[None]:
        """What the user asked for has to fit. Of the usual kinds, the others will do."""
        try:
            yield
        except InputError as error:
            if "train" in self.config.given or (kind == "subspace" and self.prices_public):
                raise
            self.warnings.append(f"Not tried: {kind}. {error}")


def prepare_study(config: RecommendConfig) -> Study:
    problems = Problems()
    with problems.gather():
        check_output(config.out)
    with problems.gather():
        check_writable(cache_dir(), "The store (FEDASR_CACHE)")
    with problems.gather():
        # The simulation takes every step, so its price would be that of another deployment.
        if (halted := config.deployment.model_copy(update={"colluding": 0}).halted) > FUTILE:
            raise InputError(
                f"With --dropouts {config.dropouts:g}, {halted:.0%} of the rounds lack the "
                "majority that secure aggregation needs. Count in --per-round only the devices "
                "that are likely to finish, and lower --dropouts."
            )
    with problems.gather():
        check_columns(config.columns, config.corpora)
        model = open_model(config.model, config.language)
        model.check()
    problems.raise_any()
    # An app that follows the recipe reads the language from the result.
    config = config.but(language=model.language)
    speech = Speech(config.corpus, columns=config.columns, seed=config.seed)
    split = split_speakers(speech, model, config.test_utterances)
    kinds = [KINDS[name] for name in dict.fromkeys(config.train) if name != "subspace"]
    study = Study(config, split, kinds, [], list(split.warnings))
    words = sum(len(words_of(each.text, config.language).split()) for each in split.test)
    if not is_enough_speech(words, speakers := len({each.speaker for each in split.test})):
        study.warnings.append(too_little_speech(words, speakers))
    if "subspace" in config.train or study.prices_public:
        with study.if_it_fits("subspace"):
            study.public.extend(public_speech(study, model))
    return study


def public_speech(study: Study, model: Model) -> list[CheckedUtterance]:
    """The subspace is sent to everyone, so it must owe nothing to the speakers it is to protect."""
    spec, split = study.config.public_corpus, study.split
    selector = Selector(model, study.config.seed)
    speech = selector.by_speaker(read_corpus(spec).utterances, _PUBLIC_SPEAKERS, _PUBLIC_EACH)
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


def subspace_kind(study: Study, pricing: Pricing) -> Kind:
    """The server makes it by itself, as a file in `config.out`."""
    config, speech = study.config, study.public[:FITTED_ON]
    engine, start = LocalEngine(config.clients, speech), pricing.conditions(Defenses(), _GRADIENT)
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
    saved = load_tensors(stored, key)
    tensors: Bases = saved[0] if saved else fit_bases(gradients(), _RANK)
    if not tensors:
        raise InputError("The model trains no linear layer to take a subspace of.")
    save_tensors(stored, key, tensors)
    write_sealed(path := Path(config.out, f"subspace-{key[:8]}-{_RANK}.safetensors"), tensors)
    return Kind("a subspace from public speech", str(Step.of("subspace", file=path)))
