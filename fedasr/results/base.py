"""What every command returns, and stores as `result.json`."""

import importlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import pydantic_core
from pydantic import BaseModel, BeforeValidator, SerializeAsAny, ValidationError

from fedasr.errors import InputError, first_line
from fedasr.options.lists import join_commas
from fedasr.storage.files import RESULT_FILE

Record = dict[str, str | float]
Details = dict[str, str | float | None]
_NOT_IN_ROWS = ("out", "engine", "workers", "gpu_share", "show_speech", "keep", "candidates")
"""They alter no figure, or each row has its own."""


class Measurement(NamedTuple):
    names: Mapping[str, str]
    figures: Mapping[str, float | None]
    details: Mapping[str, str | float | None] = {}
    """The details are what has no mean over seeds: verdicts, intervals and p-values."""

    @property
    def record(self) -> Record:
        """Returns the row with NaN for a missing number, so that its column stays numeric."""
        cells = {**self.names, **self.figures, **self.details}
        return {key: math.nan if cell is None else cell for key, cell in cells.items()}


def ends(name: str, interval: tuple[float, float]) -> Details:
    return {f"{name}_low": interval[0], f"{name}_high": interval[1]}


class Report(BaseModel):
    """Every command returns a report, which is plain data. Its `kind` names its subclass."""

    _kinds: ClassVar[dict[str, type["Report"]]] = {}

    schema_version: Literal[1] = 1
    kind: str
    given: list[str] = []
    """These are the names of the options that the caller set. `config` has their values."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if isinstance(kind := cls.model_fields["kind"].default, str):
            cls._kinds.setdefault(kind, cls)

    @classmethod
    def load(cls, folder: str | Path) -> Any:
        """Reads whatever result fedasr wrote into this folder. Its `kind` says what that is."""
        if not (path := Path(folder, RESULT_FILE)).is_file():
            raise InputError(f"{folder} has no {RESULT_FILE}.")
        try:
            return _of_its_kind(pydantic_core.from_json(path.read_bytes()))
        except ValidationError as error:
            fault = error.errors()[0]
            cause = f"{'.'.join(map(str, fault['loc']))} {fault['msg']}"
        except ValueError as error:
            cause = first_line(error)
        raise InputError(f"{path} is damaged or from a newer fedasr: {cause}")

    def measurements(self) -> Iterator[Measurement]:
        """Yields the result's rows. By default there is one, with the fields that are floats."""
        yield Measurement({}, {name: value for name, value in self if isinstance(value, float)})

    def rows(self) -> list[Record]:
        """Returns its figures and the options that were given, as rows for a data frame."""
        config, options = getattr(self, "config", {}), {}
        for name in self.given:
            if name not in _NOT_IN_ROWS and (value := config.get(name)) is not None:
                options[name] = join_commas(value) if isinstance(value, list) else value
        records = (measurement.record for measurement in self.measurements())
        return [row | {k: v for k, v in options.items() if k not in row} for row in records]

    def _page(self) -> Any:
        """A notebook shows the page by itself, so this alone reaches up to the renderer."""
        return importlib.import_module("fedasr.report.render").render(self)

    def _repr_html_(self) -> str:
        return self._page().summary_html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython would otherwise print, and a notebook save, every field."""
        page = self._page()
        printer.text(f"{page.lead} {page.grounds}".strip())


class Priced(Report):
    """This is a result with word error rates, which were measured on held-out speakers."""

    headline: str = ""
    metric: str = "WER"
    """The metric is "CER" where the text has no spaces. Then each `wer` counts characters."""
    test_speakers: int
    test_words: int
    warnings: list[str]
    config: dict[str, Any]
    command: str


def _of_its_kind(stored: Any) -> Report:
    if isinstance(stored, Report):
        return stored
    kind = stored.get("kind") if isinstance(stored, dict) else None
    if not isinstance(kind, str) or kind not in Report._kinds:
        raise ValueError(f"its kind, {kind!r}, is not known")
    return Report._kinds[kind].model_validate(stored)


_Kind = TypeVar("_Kind", bound=Report)
Nested = Annotated[SerializeAsAny[_Kind], BeforeValidator(_of_its_kind)]
"""A field that holds another result, which keeps the fields of its own kind."""
