"""What the options of all commands share: their types, their errors, and how they are written.

A config makes the small records once, and the code below it takes only those.
"""

import os
import shlex
import tomllib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from fedasr.corpora.reading import absolute_spec
from fedasr.corpora.table_files import read_text
from fedasr.corpora.values import column_name
from fedasr.defenses.grammar import NONE, parse_spec
from fedasr.errors import InputError, listing
from fedasr.options.lists import join_commas, split_commas
from fedasr.plugins import Choice, Given, choices, names_code
from fedasr.storage.files import absolute_model

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"


@dataclass(frozen=True)
class Shadows:
    corpus: str | None = None
    split: Literal["kfold", "holdout", "loso"] = "kfold"
    folds: int = 6
    holdout: float = 0.25
    per_class: int | None = None
    only: tuple[str, ...] = ()
    """These classes have shadows, and no targets."""


@dataclass(frozen=True)
class Speech:
    corpus: str
    attribute: str = ""
    classes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    max_per_class: int | None = None
    max_per_speaker: int | None = None
    longest: bool = False
    utterances: int = 1
    seed: int = 0
    shadows: Shadows = Shadows()


@dataclass(frozen=True)
class ClientSetup:
    """This is all that a simulated client knows before it gets a task."""

    corpora: Sequence[str] = ()
    columns: tuple[str, ...] = ()
    language: str = ""
    seed: int = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: int | None = None
    """`None` leaves the number to the machine, as it does for the workers."""
    workers: int | None = None
    gpu_share: float = 1.0


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _model(value: Any) -> Choice:
    return absolute_model(name) if isinstance(name := _text(value), str) else one_choice(value)


def one_choice(value: Any) -> Choice:
    if isinstance(value, int | float | list | tuple | dict | None):
        raise ValueError(f"{value!r} should be a name, a class or an object.")
    return choices(value)[0]


def _strategy(value: Any) -> Choice:
    choice = one_choice(value)
    return choice if names_code(choice) else str(choice).strip().lower()


def _several(value: Any) -> tuple[Choice, ...]:
    if isinstance(value, str):
        return split_commas(value)
    named = (split_commas([c]) if isinstance(c, str) else [c] for c in choices(value))
    return tuple(dict.fromkeys(c for some in named for c in some))


def spec_of(defenses: Any) -> str:
    return "+".join(map(str, choices(defenses)))


def as_defenses(value: Any, taken: dict[str, Given] | None = None) -> str | tuple[Choice, ...]:
    """Returns one text, unless an object is among the defenses."""
    steps = choices(value, taken)
    return steps if any(isinstance(step, Given) for step in steps) else spec_of(steps)


Names = Annotated[tuple[str, ...], BeforeValidator(split_commas)]
CorpusSpec = Annotated[str, BeforeValidator(_text), AfterValidator(absolute_spec)]
ModelName = Annotated[Choice, PlainValidator(_model), PlainSerializer(str, str)]
StrategyName = Annotated[Choice, PlainValidator(_strategy), PlainSerializer(str, str)]
Choices = Annotated[
    tuple[Choice, ...], PlainValidator(_several), PlainSerializer(lambda some: [*map(str, some)])
]
DefenseSpec = Annotated[
    str | tuple[Choice, ...], PlainValidator(lambda v: as_defenses(v)), PlainSerializer(spec_of)
]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Steps = Annotated[int, Field(ge=0, le=100_000)]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
AnyCase = BeforeValidator(_lower)
Engine = Annotated[Literal["flower", "local"], AnyCase]


class ConfigError(InputError):
    """`keys` names the options that are not valid."""

    def __init__(self, problems: Iterable[str], keys: set[str]) -> None:
        super().__init__(*problems)
        self.keys = keys


class Validated(pydantic.BaseModel):
    """This is the base of all frozen options. Making one reports every problem at once."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            faults = error.errors()
            problems = (_explain(fault, type(self).model_fields) for fault in faults)
            keys = {str(key) for fault in faults for key in fault["loc"][:1]}
            raise ConfigError(problems, keys) from None

    def but(self, **changes: Any) -> Self:
        """Returns a validated copy with some values changed."""
        return type(self)(**self.given | changes)

    @property
    def given(self) -> dict[str, Any]:
        """Returns the options that the caller set, without the defaults."""
        return {key: value for key, value in self if key in self.model_fields_set}

    def changed(self, *keys: str) -> list[str]:
        """Returns the flags of those keys whose value is not the default."""
        known = type(self).model_fields
        return [f"--{k.replace('_', '-')}" for k in keys if getattr(self, k) != known[k].default]

    def record(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Options(Validated):
    """These are the options that all commands share in which simulated devices train."""

    command: ClassVar[str]

    corpus: CorpusSpec = Field(
        description="demo, demo-pairs, a manifest (.csv, .tsv, .xlsx, .json, .jsonl, .parquet), "
        "hf:ID_OR_FOLDER, lhotse:FILE, or kaldi:, commonvoice:, librispeech:, saa:, ravdess: or "
        "torgo: and a folder."
    )
    out: Folder = Field(description="Where the results go.")
    columns: Names = Field((), description="A manifest's own column names, such as text=sentence.")
    model: ModelName = Field(
        DEFAULT_MODEL, description="A Hugging Face id, a folder, or MODULE:NAME of a fedasr.Model."
    )
    language: Annotated[str, AnyCase] = Field(
        "", description="Such as de, or deu for MMS. Default: the checkpoint's language, or en."
    )
    precision: Annotated[Literal["auto", "fp32", "bf16"], AnyCase] = Field(
        "auto", description="auto, fp32 or bf16. auto takes bf16 where the hardware has it."
    )
    engine: Engine = Field("flower", description="flower, or local for one process without Flower.")
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = Field(
        "auto", description="auto, cpu or cuda. auto takes a GPU where there is one."
    )
    workers: Count | None = Field(None, le=256, description="Clients that train at once in Flower.")
    gpu_share: float = Field(1.0, gt=0, le=1, description="The part of a GPU that a client gets.")
    threads: Count | None = Field(None, le=1024, description="CPU threads for each client.")
    seed: Seed = Field(0, description="Fixes selection, splits and training.")

    @pydantic.model_validator(mode="after")
    def _keep_objects_in_this_process(self) -> Self:
        if any(isinstance(choice, Given) for choice in self.plugins):
            if self.engine == "flower" and "engine" in self.model_fields_set:
                raise ValueError(
                    "Flower's processes cannot run an object of this one. Leave engine out, or put "
                    "the code in a module and name it as MODULE:NAME."
                )
            vars(self)["engine"] = "local"
        return self

    @property
    def corpora(self) -> list[str]:
        """Returns the spec of each corpus that the devices train on."""
        return [self.corpus]

    @property
    def plugins(self) -> list[Choice]:
        """Returns the options' values that are the user's own code."""
        return [self.model] if names_code(self.model) else []

    @property
    def clients(self) -> ClientSetup:
        return ClientSetup(**{key.name: getattr(self, key.name) for key in fields(ClientSetup)})

    def in_language(self, language: str) -> Self:
        """Returns a copy that names the model's language, unless that is English by default."""
        return self if language == (self.language or "en") else self.but(language=language)

    def stamp(self) -> dict[str, Any]:
        """Returns the fields by which a result says how it was asked for."""
        return {"config": self.record(), "command": self.command_line(), "given": list(self.given)}

    def command_line(self) -> str:
        return command_line(["fedasr", self.command], self._as_flags())

    def to_run_config(self) -> dict[str, str | int | float]:
        """Returns the options that were set, as the flat keys of Flower's run config."""
        values = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        # Flower runs in a folder of its own, and only the paths in a spec can still be relative.
        if "defense" in values:
            values["defense"] = _absolute(values["defense"])
        if "candidates" in values:
            values["candidates"] = list(map(_absolute, values["candidates"]))
        return {"command": self.command} | {
            key.replace("_", "-"): join_commas(value) if isinstance(value, list) else value
            for key, value in values.items()
        }

    def _as_flags(self) -> Iterable[tuple[str, Any]]:
        changed = {key for key in self.model_fields_set if self.changed(key)}
        return self.model_dump(mode="json", include=changed).items()


def _absolute(spec: str) -> str:
    absolute = parse_spec(spec).with_paths(
        file=lambda file: str(Path(file).expanduser().absolute()),
        corpus=lambda corpus: corpus if corpus == NONE else absolute_spec(corpus),
        model=absolute_model,
    )
    return str(absolute)


def command_line(command: Sequence[str], options: Iterable[tuple[str, Any]]) -> str:
    words = list(command)
    for name, value in options:
        text = join_commas(value) if isinstance(value, list | tuple) else str(value)
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    return shlex.join(words)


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
    key = "".join(map(str, error["loc"][:1])).replace("_", "-")
    if error["type"] == "extra_forbidden":
        keys = (name.replace("_", "-") for name in fields)
        return f"Unknown config key {key!r}. The keys are: {listing(keys)}."
    if error["type"] == "missing":
        return f"--{key} is required."
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    return f"{key} is {error['input']!r}. {error['msg']}."
