"""One validated description of an audit, for the command line, `flwr run` and Python alike."""

import os
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from fedasr.corpora.reading import absolute_spec
from fedasr.corpora.table_files import read_text
from fedasr.corpora.values import column_name
from fedasr.errors import InputError, listing
from fedasr.options.lists import join_commas, split_commas
from fedasr.plugins.objects import NOTE, names_an_object
from fedasr.storage.files import absolute_model, folder_name
from fedasr.training.recipe import DEFAULT_LEARNING_RATES, Mode, Optimizer, Recipe

NAMED_ATTRIBUTES = ("gender", "age", "accent", "emotion", "dysarthria")
"""What an audit asks about where no question is named."""
SPEAKER, TEXT = "speaker", "text"
"""The questions that need no label."""
DEFAULT_MODEL = "facebook/wav2vec2-base-960h"


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _column_names(text: str) -> str:
    return ",".join(dict.fromkeys(filter(None, map(column_name, text.split(",")))))


Names = Annotated[tuple[str, ...], BeforeValidator(split_commas)]
CorpusSpec = Annotated[str, BeforeValidator(_text), AfterValidator(absolute_spec)]
ModelName = Annotated[str, BeforeValidator(_text), AfterValidator(absolute_model)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Steps = Annotated[int, Field(ge=0, le=100_000)]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
AnyCase = BeforeValidator(_lower)


class ConfigError(InputError):
    def __init__(self, problems: Iterable[str], keys: set[str]) -> None:
        super().__init__(*problems)
        self.keys = keys


class Validated(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            faults = error.errors()
            problems = (_explain(fault, type(self).model_fields) for fault in faults)
            raise ConfigError(problems, {str(fault["loc"][0]) for fault in faults}) from None


class AuditConfig(Validated):
    """What to audit, and how. Raises `InputError` with every problem at once."""

    corpus: CorpusSpec = Field(
        description="demo, demo-pairs, a manifest (.csv, .tsv, .xlsx, .json, .jsonl, .parquet), "
        "hf:ID_OR_FOLDER, lhotse:FILE, or kaldi:, commonvoice:, librispeech:, saa:, ravdess: or "
        "torgo: and a folder."
    )
    attribute: Annotated[str, AfterValidator(_column_names)] = Field(
        "",
        description="speaker, text, gender, age, accent, emotion, dysarthria, or any column of a "
        "manifest. Several, as in gender,age, share their updates. By default audit asks all.",
    )
    out: Folder = Field(description="Where the results go.")
    classes: Names = Field(
        (),
        description="The classes to tell apart, such as calm,angry or 18-24,35-44. One with a "
        "comma goes in double quotes.",
    )
    where: Names = Field(
        (), description="Filters, such as gender=male,age=18-44,native_language=dutch|arabic."
    )
    columns: Names = Field((), description="A manifest's own column names, such as text=sentence.")
    max_per_class: Count | None = Field(None, description="Use at most this many speakers a class.")
    max_per_speaker: Count | None = Field(
        None, description="Use at most this many utterances a speaker and class, longest first."
    )

    model: ModelName = Field(
        DEFAULT_MODEL, description="A Hugging Face id, a folder, or MODULE:NAME of a fedasr.Model."
    )
    language: Annotated[str, AnyCase] = Field(
        "en", description="The language of the transcripts, such as de, or deu for MMS."
    )
    optimizer: Annotated[Optimizer, AnyCase] = Field("adamw", description="adamw or sgd.")
    lr: Rate | None = Field(None, description="Learning rate: 1e-5 for adamw, 1e-3 for sgd.")
    steps: Steps = Field(1, description="Local steps, on one utterance each.")
    mode: Annotated[Mode, AnyCase] = Field(
        "train", description="train has dropout and SpecAugment on, eval has them off."
    )
    precision: Annotated[Literal["auto", "fp32", "bf16"], AnyCase] = Field(
        "auto", description="auto, fp32 or bf16. auto takes bf16 where the hardware has it."
    )
    utterances: Count = Field(1, description="Utterances that a client trains on for one update.")
    defense: str = Field("", description="Such as local-dp:epsilon=8, or clip:norm=1+topk.")
    rounds: Count = Field(1, le=1000, description="Rounds of federated averaging to listen to.")
    cohort: Count = Field(
        1, description="Secure aggregation: the server sees only the mean of this many updates."
    )

    attack: Names = Field((), description="Attacks to run, or MODULE:CLASS. Default: all built in.")
    shadow_corpus: CorpusSpec | None = Field(
        None, description="Take the shadows from this corpus, and all targets from the other."
    )
    shadow_optimizer: Annotated[Optimizer, AnyCase] | None = Field(
        None, description="The attacker's guess at the optimizer."
    )
    shadow_lr: Rate | None = Field(None, description="The attacker's guess at the learning rate.")
    shadow_steps: Steps | None = Field(None, description="The attacker's guess at the steps.")
    stale_model: ModelName | None = Field(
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
        999, ge=999, le=99_999, description="Permutations for the p-value, 999 or more."
    )

    engine: Annotated[Literal["flower", "local"], AnyCase] = Field(
        "flower", description="flower, or local for one process without Flower."
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = Field(
        "auto", description="auto, cpu or cuda. auto takes a GPU where there is one."
    )
    workers: Count | None = Field(None, le=256, description="Clients that train at once in Flower.")
    gpu_share: float = Field(1.0, gt=0, le=1, description="The part of a GPU that a client gets.")
    threads: Count | None = Field(None, le=1024, description="CPU threads for each client.")
    seed: Seed = Field(0, description="Fixes selection, splits and training.")

    @classmethod
    def from_run_config(cls, values: Mapping[str, object]) -> "AuditConfig":
        """From Flower's flat keys, in which "" stands for the default."""
        return cls(**{key.replace("-", "_"): v for key, v in values.items() if v != ""})

    def to_run_config(self) -> dict[str, str | int | float]:
        return {
            key.replace("_", "-"): join_commas(value) if isinstance(value, list) else value
            for key, value in self.model_dump(mode="json", exclude_none=True).items()
        }

    def but(self, **changes: Any) -> "AuditConfig":
        """A validated copy with some values changed."""
        return AuditConfig(**(self.model_dump() | changes))

    def by_attribute(self) -> list["AuditConfig"]:
        """Several attributes get a folder each, and their classes are written age:18-24."""
        attributes = self.attribute.split(",")
        if len(attributes) == 1:
            return [self]
        classes = [(column_name(c.partition(":")[0]), c.partition(":")[2]) for c in self.classes]
        if not all(attribute in attributes and name for attribute, name in classes):
            raise InputError("With several attributes, write each class as in age:18-24,age:35-44.")
        return [
            self.but(
                attribute=attribute,
                classes=[name for owner, name in classes if owner == attribute],
                out=self.out / folder_name(attribute),
            )
            for attribute in attributes
        ]

    @property
    def corpora(self) -> list[str]:
        return [spec for spec in (self.corpus, self.shadow_corpus) if spec]

    @property
    def notes(self) -> list[str]:
        """On how it runs. That cannot alter a result."""
        named = (self.model, self.stale_model or "", self.defense, *self.attack)
        notes = [NOTE] if any(map(names_an_object, named)) else []
        if self.engine == "local" and (idle := self.changed("workers", "gpu_share")):
            notes.append(f"The local engine runs in one process, and does not use {listing(idle)}.")
        return notes

    def changed(self, *keys: str) -> list[str]:
        """The flags of those keys whose value is not the default."""
        fields = AuditConfig.model_fields
        return [f"--{k.replace('_', '-')}" for k in keys if getattr(self, k) != fields[k].default]

    @property
    def recipe(self) -> Recipe:
        lr = self.lr or DEFAULT_LEARNING_RATES[self.optimizer]
        return Recipe(self.optimizer, lr, self.steps, self.mode)

    @property
    def shadow_recipe(self) -> Recipe:
        """The attacker's guess: right, except where the config says otherwise."""
        guess = self.recipe
        if self.shadow_optimizer and self.shadow_optimizer != guess.optimizer:
            lr = DEFAULT_LEARNING_RATES[self.shadow_optimizer]
            guess = replace(guess, optimizer=self.shadow_optimizer, lr=lr)
        steps = guess.steps if self.shadow_steps is None else self.shadow_steps
        return replace(guess, lr=self.shadow_lr or guess.lr, steps=steps)


def read_config_file(path: Path, keys: Collection[str]) -> dict[str, Any]:
    try:
        written = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not TOML: {error}. Write key = 'text'. Windows paths need single quotes."
        ) from error
    values = {column_name(key): value for key, value in written.items()}
    if len(values) < len(written):
        raise InputError(f"{path} has a key twice, in different spellings.")
    if unknown := [key for key in written if column_name(key) not in keys]:
        choices = listing(key.replace("_", "-") for key in keys)
        raise InputError(f"{path}: unknown config key {listing(unknown)}. The keys are: {choices}.")
    return {key: value for key, value in values.items() if value != ""}


def _explain(error: Any, fields: Iterable[str]) -> str:
    key = str(error["loc"][0]).replace("_", "-")
    if error["type"] == "extra_forbidden":
        keys = (name.replace("_", "-") for name in fields)
        return f"Unknown config key {key!r}. The keys are: {listing(keys)}."
    if error["type"] == "missing":
        return f"--{key} is required."
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    return f"{key} is {error['input']!r}. {error['msg']}."
