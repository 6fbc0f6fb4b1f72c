"""One validated description of an audit, for the command line, `flwr run` and Python alike."""

from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, PlainSerializer, PlainValidator, model_validator

from fedasr.corpora.values import canonical, column_name
from fedasr.defenses.grammar import parse_spec
from fedasr.errors import InputError, listing
from fedasr.options import base
from fedasr.options.base import AnyCase, Count, Names, Options, Rate, Shadows, Speech, Steps
from fedasr.plugins import Choice, names_code
from fedasr.storage.files import folder_name
from fedasr.training.local_training import DEFAULT_LEARNING_RATES, LocalTraining, Mode, Optimizer

NAMED_ATTRIBUTES = ("gender", "age", "accent", "emotion", "dysarthria")
"""What an audit asks about where no question is named."""
FEWEST_PERMUTATIONS = 99
FOR_ATTRIBUTES = (
    *("classes", "shadow_corpus", "split", "folds", "holdout", "shadows_per_class", "shadow_only"),
    "longest",
)
FOR_SHADOWS = ("shadow_optimizer", "shadow_lr", "shadow_steps", "stale_model")
FOR_OWN_SHADOWS = (
    *("attribute", "out", "classes", "where", "columns", "max_per_class", "max_per_speaker"),
    *("model", "language", "optimizer", "lr", "steps", "mode", "precision", "utterances"),
    *("longest", "batch_size", "epochs", "defense", "attack", "device", "threads", "seed"),
)
"""What `fit` takes, beside its corpus."""
EVALUATED = (*FOR_OWN_SHADOWS, "shadow_corpus", "folds", "permutations", "show_speech")
"""What `evaluate` takes."""
PASSED_ON = ("precision", "engine", "device", "workers", "gpu_share", "threads", "seed")
"""These say how a command runs. Every audit of a reproduction gets them."""


def _column_names(text: str) -> str:
    return ",".join(dict.fromkeys(filter(None, map(column_name, text.split(",")))))


class AuditConfig(Options):
    """A config holds an audit's options, validated and frozen.

        config = fedasr.AuditConfig(corpus="demo", attribute="gender", out="results/a")
        result = fedasr.audit(config.but(seed=1))

    Making one raises `InputError` with every problem at once.
    """

    command: ClassVar[str] = "audit"

    attribute: Annotated[str, AfterValidator(_column_names)] = Field(
        "",
        description="speaker, text, audio, gender, age, accent, emotion, dysarthria, or any "
        "column of a manifest. Several, as in gender,age, share their updates. Default: all.",
    )
    classes: Names = Field(
        (),
        description="The classes to tell apart, such as calm,angry or 18-24,35-44. One with a "
        "comma goes in double quotes.",
    )
    where: Names = Field(
        (), description="Filters, such as gender=male,age=18-44,native_language=dutch|arabic."
    )
    max_per_class: Count | None = Field(None, description="Use at most this many speakers a class.")
    max_per_speaker: Count | None = Field(
        None, description="Use at most this many utterances a speaker and class."
    )
    longest: bool = Field(False, description="Take the longest of them, and not random ones.")

    optimizer: Annotated[Optimizer, AnyCase] = Field("adamw", description="adamw or sgd.")
    lr: Rate | None = Field(None, description="Learning rate: 1e-5 for adamw, 1e-3 for sgd.")
    steps: Steps = Field(1, description="How many steps a device takes for one update.")
    mode: Annotated[Mode, AnyCase] = Field(
        "train", description="train has dropout and SpecAugment on, eval has them off."
    )
    utterances: Count = Field(
        1, le=10_000, description="How many utterances a device trains on for one update."
    )
    batch_size: Count = Field(1, le=10_000, description="How many utterances each step averages.")
    epochs: Count | None = Field(
        None, le=1000, description="Passes over those utterances, in place of --steps."
    )
    defense: base.DefenseSpec = Field(
        "", description="Such as local-dp:epsilon=8, or clip:norm=1+topk."
    )
    rounds: Count = Field(1, le=1000, description="Rounds of federated averaging to record.")
    cohort: Count = Field(
        1, description="Secure aggregation: the server sees only the mean of this many updates."
    )

    server: Annotated[Choice, PlainValidator(base.one_choice), PlainSerializer(str, str)] = Field(
        "",
        description="honest, or a malicious one: trap, quiet-trap, isolate, fake-devices or "
        "MODULE:CLASS. Default: honest, and trap for the audio.",
    )
    strategy: base.StrategyName = Field(
        "fedavg",
        description="fedavg, or MODULE:NAME of any Flower strategy, such as "
        "flwr.serverapp.strategy:FedMedian.",
    )
    show_speech: bool = Field(
        False, description="Show what real people said, and play their voices, in the report."
    )
    attack: base.Choices = Field(
        (), description="Attacks to run, or MODULE:CLASS. Default: all built in."
    )
    shadow_corpus: base.CorpusSpec | None = Field(
        None, description="Take the shadows from this corpus, and all targets from the other."
    )
    shadow_optimizer: Annotated[Optimizer, AnyCase] | None = Field(
        None, description="The attacker's guess at the optimizer."
    )
    shadow_lr: Rate | None = Field(None, description="The attacker's guess at the learning rate.")
    shadow_steps: Steps | None = Field(None, description="The attacker's guess at the steps.")
    stale_model: base.ModelName | None = Field(
        None, description="Also score an attacker whose shadows come from this earlier model."
    )

    split: Annotated[Literal["kfold", "holdout", "loso"], AnyCase] = Field(
        "kfold", description="kfold, holdout, or loso (leave one speaker out)."
    )
    folds: int = Field(6, ge=2, description="Folds for kfold; fewer where a class is smaller.")
    holdout: float = Field(0.25, gt=0, lt=1, description="The targets' share under holdout.")
    shadows_per_class: Count | None = Field(
        None, description="Under holdout: this many shadow speakers a class, in place of a share."
    )
    shadow_only: Names = Field((), description="Under holdout: classes that have no targets.")
    permutations: int = Field(
        999,
        ge=FEWEST_PERMUTATIONS,
        le=99_999,
        description="Permutations for the p-value. A scikit-learn classifier lowers it to 99.",
    )
    keep: Annotated[Literal["features", "updates"], AnyCase] | None = Field(
        None,
        description="Write OUT/capture, with the attacks' features, or also the whole updates.",
    )

    @model_validator(mode="after")
    def _fill_in_the_steps(self) -> Self:
        """By default a device trains on one batch, and passes over its utterances once."""
        if "utterances" not in self.model_fields_set:
            vars(self)["utterances"] = self.batch_size
        if self.batch_size > self.utterances:
            raise ValueError(f"--batch-size can be {self.utterances} at most, the --utterances.")
        steps = -(-(self.epochs or 1) * self.utterances // self.batch_size)
        if "steps" not in self.model_fields_set:
            vars(self)["steps"] = steps
        elif self.epochs and self.steps != steps:
            raise ValueError("Give --steps or --epochs, and not both.")
        elif 0 < self.steps < steps:
            raise ValueError(f"To train on all of its utterances, steps must be at least {steps}.")
        return self

    def by_attribute(self) -> list[Self]:
        """Returns a config for each attribute. Several get a folder each."""
        attributes = self.attribute.split(",")
        if len(attributes) == 1:
            return [self]
        classes = [(column_name(c.partition(":")[0]), c.partition(":")[2]) for c in self.classes]
        if not all(attribute in attributes and name for attribute, name in classes):
            raise InputError("With several attributes, write each class as in age:18-24,age:35-44.")
        configs = []
        for attribute in attributes:
            own = [name for owner, name in classes if owner == attribute]
            folder = self.out / folder_name(attribute)
            configs.append(self.but(attribute=attribute, classes=own, out=folder))
        return configs

    @property
    def corpora(self) -> list[str]:
        return [spec for spec in (self.corpus, self.shadow_corpus) if spec]

    @property
    def plugins(self) -> list[Choice]:
        named = (self.model, self.stale_model or "", self.server, self.strategy, *self.attack)
        return [*filter(names_code, named), *parse_spec(self.defense).own_code]

    @property
    def own_strategy(self) -> Choice | None:
        return self.strategy if names_code(self.strategy) else None

    @property
    def notes(self) -> list[str]:
        """Returns remarks on how the audit runs, which cannot alter its result."""
        if self.engine == "local" and (idle := self.changed("workers", "gpu_share")):
            return [f"The local engine runs in one process, and does not use {listing(idle)}."]
        return []

    def refuse(self, *keys: str) -> None:
        """Raise `InputError` if any of these options was given, as it would have no effect."""
        if idle := self.changed(*keys):
            raise InputError(f"An audit of {self.attribute} has no use for {listing(idle)} here.")

    def record(self) -> dict[str, Any]:
        return super().record() | {"lr": self.local_training.lr}

    @property
    def speech(self) -> Speech:
        return Speech(**{field.name: getattr(self, field.name) for field in fields(Speech)})

    @property
    def shadows(self) -> Shadows:
        own = self.shadows_per_class, tuple(canonical(self.attribute, n) for n in self.shadow_only)
        return Shadows(self.shadow_corpus, self.split, self.folds, self.holdout, *own)

    @property
    def local_training(self) -> LocalTraining:
        lr = self.lr or DEFAULT_LEARNING_RATES[self.optimizer]
        return LocalTraining(self.optimizer, lr, self.steps, self.mode, self.batch_size)

    @property
    def shadow_training(self) -> LocalTraining:
        """Returns the attacker's guess at the training: right, unless the config says otherwise."""
        guess = self.local_training
        if self.shadow_optimizer and self.shadow_optimizer != guess.optimizer:
            lr = DEFAULT_LEARNING_RATES[self.shadow_optimizer]
            guess = replace(guess, optimizer=self.shadow_optimizer, lr=lr)
        steps = guess.steps if self.shadow_steps is None else self.shadow_steps
        return replace(guess, lr=self.shadow_lr or guess.lr, steps=steps)
