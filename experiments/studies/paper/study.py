"""From the experiments that were asked for to the audits that they consist of."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from experiments.studies.paper import protocols
from experiments.studies.paper.protocols import Protocol
from fedasr.corpora.reading import read_corpus
from fedasr.corpora.utterances import Corpus
from fedasr.errors import InputError, Problems, listing
from fedasr.options.audit import AuditConfig
from fedasr.options.studies import ReproduceConfig
from fedasr.results.summaries import audit_folder
from fedasr.storage.files import absolute_model, check_output, folder_name
from server.audit.preparation import Audit, prepare_attribute


@dataclass(frozen=True)
class Step:
    experiment: str
    protocol: Protocol
    model: str

    @property
    def is_finetuned(self) -> bool:
        return self.experiment in ("diverse-finetuning", "unseen-accents")

    @property
    def has_stale_attacker(self) -> bool:
        return self.experiment == "diverse-finetuning"


@dataclass
class Study:
    config: ReproduceConfig
    experiments: Sequence[str]
    shared: Mapping[str, Any] = field(default_factory=dict)

    def check(self) -> None:
        """A corpus that is left out is "not run". One that is given must be there."""
        problems, config = Problems(), self.config
        for name in set(self.experiments) - set(protocols.EXPERIMENTS):
            problems.add(f"Unknown experiment {name!r}. Choose: {listing(protocols.EXPERIMENTS)}.")
        corpora = [spec for name in ("saa", "ravdess", "torgo") if (spec := config.corpus(name))]
        if not corpora:
            problems.add("Give --saa, --ravdess or --torgo. `fedasr data` says how to get them.")
        for spec in filter(None, [*corpora, config.wer_corpus]):
            with problems.gather():
                read_corpus(spec)
        with problems.gather():
            check_output(config.out)
        with problems.gather():
            AuditConfig(corpus="demo", attribute="gender", out=config.out, **self.shared)
        problems.raise_any()

    def notes(self) -> Iterator[str]:
        """Of options that were given, but serve only experiments that were left out."""
        served = {
            "wer_corpus": {"diverse-finetuning"},
            "wer_utterances": {"diverse-finetuning"} if self.config.wer_corpus else set(),
            "epochs": {"diverse-finetuning", "unseen-accents"},
        }
        for key, experiments in served.items():
            if key in self.config.model_fields_set and experiments.isdisjoint(self.experiments):
                yield f"These experiments do not use --{key.replace('_', '-')}."
        if len(self.models) > 1 and self.config.model and "table1" not in self.experiments:
            yield "These experiments use only the first --model."

    @cached_property
    def models(self) -> list[str]:
        return [absolute_model(name) for name in self.config.model or protocols.MODELS]

    def steps(self) -> Iterator[Step]:
        by_experiment = {
            "table1": protocols.TABLE_1,
            "layers": protocols.LAYERS,
            "accents": [protocols.accents(self._saa)],
            "diverse-finetuning": [protocols.finetuned_accents(self._saa)],
            "unseen-accents": [protocols.unseen_accents(self._saa)],
            "sensitivity": protocols.sensitivity(int(self.shared.get("seed", 0))),
        }
        for experiment in filter(self.experiments.__contains__, by_experiment):
            for model in self.models if experiment == "table1" else self.models[:1]:
                yield from (Step(experiment, p, model) for p in by_experiment[experiment])

    def prepare(self, step: Step, finetuned: bool = False) -> Audit:
        """Raises `InputError` with the reason why it cannot be run."""
        protocol, options = step.protocol, dict(step.protocol.options)
        if not (corpus := self.config.corpus(protocol.corpus)):
            raise InputError(f"--{protocol.corpus} was not given.")
        if "classes" in options and len(options["classes"]) < 2:
            raise InputError("The corpus has too few languages with enough speakers.")
        if cap := self.config.max_per_class:
            least = options.get("shadows_per_class", 0) + 2
            options["max_per_class"] = min(options["max_per_class"], max(cap, least))
        options["model"] = self.finetuned_model(step.model) if finetuned else step.model
        if finetuned and step.has_stale_attacker:
            options["stale_model"] = step.model
        out = self.config.out / audit_folder(step.model, protocol.task)
        return prepare_attribute(AuditConfig(**{**self.shared, **options}, corpus=corpus, out=out))

    def finetuned_model(self, model: str) -> Path:
        config, seed = self.config, self.shared.get("seed", 0)
        name = f"{Path(model).name} {config.epochs} {config.max_per_class} {seed}"
        return config.out / "models" / folder_name(name)

    def finetuning(self, model: str) -> AuditConfig:
        """On the speakers of the audited accents whom that audit does not use."""
        audit = self.prepare(Step("accents", protocols.accents(self._saa), model))
        used = "|".join(sorted(set(audit.plan.split.speakers)))
        classes = [name for name in audit.config.classes if name not in audit.config.shadow_only]
        left = {
            utterance.attributes.get("native_language")
            for utterance in (self._saa.utterances if self._saa else ())
            if utterance.speaker not in audit.plan.split.speakers
        }
        if len(classes := [name for name in classes if name in left]) < 2:
            raise InputError("No speakers are left for the fine-tuning.")
        cap = min(protocols.FINETUNING_SPEAKERS, self.config.max_per_class or 10**9)
        out = self.finetuned_model(model)
        return audit.config.but(
            where=[f"speaker!={used}"], classes=classes, max_per_class=cap, out=out
        )

    @cached_property
    def _saa(self) -> Corpus | None:
        spec = self.config.corpus("saa")
        return read_corpus(spec) if spec else None
