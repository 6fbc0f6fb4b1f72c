"""The files in an output folder."""

from itertools import count
from pathlib import Path

from pydantic import BaseModel

from fedasr.files import write_private
from fedasr.report.audit_page import audit_page
from fedasr.report.predictions import Predictions
from fedasr.result import RESULT_FILE, Result


def write_audit(folder: Path, result: Result, predictions: Predictions) -> None:
    write_result(folder, result)
    write_private(folder / "predictions.csv", predictions.table().to_csv())
    audit_page(result).write(folder)


def write_result(folder: Path, result: BaseModel) -> None:
    """A different result that is already there moves to `earlier/`, with its predictions."""
    content = result.model_dump_json(indent=2) + "\n"
    current = folder / RESULT_FILE
    if current.is_file() and _outcome(current.read_bytes()) != _outcome(content.encode()):
        free = (folder / "earlier" / str(number) for number in count(1))
        archive = next(path for path in free if not path.exists())
        archive.mkdir(mode=0o700, parents=True)
        for name in (RESULT_FILE, "predictions.csv", "report.html", "figures", "tables"):
            if (folder / name).exists():
                (folder / name).rename(archive / name)
    write_private(current, content)


def _outcome(content: bytes) -> bytes:
    """Without `run`, the last field, which changes when the same audit is served from the store."""
    return content.partition(b'\n  "run": {')[0]
