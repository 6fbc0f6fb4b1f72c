"""The same command again, with nothing changed: its result stands.

Most of an audit that is all in the store goes to importing libraries. This module needs few, and
not PyTorch. As in `make`, a file counts as unchanged if its size and times are.
"""

import os
import platform
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from fedasr.corpora.reading import DEMO, DEMO_PAIRS, LAYOUTS, read_corpus
from fedasr.errors import InputError
from fedasr.options.audit import AuditConfig
from fedasr.report.output import is_same, load_result
from fedasr.results.findings import RESULT_FILE, Overview, Run
from fedasr.storage.digests import code_digest, digest
from fedasr.storage.files import Say, occupied, write_private
from fedasr.storage.store import Store

# Past these, looking through a corpus would take longer than the imports.
_MOST_TABLE_BYTES, _MOST_UTTERANCES = 2**23, 20_000
_OUTPUTS = (RESULT_FILE, "report.html", "predictions.csv", "figures/*", "tables/*")


@dataclass(frozen=True)
class _Finished:
    shown: list[Path]
    """The folders of the results that the command returned."""
    written: list[Path]
    """Those, and the folders of an overview's questions."""
    stamp: str


def unless_unchanged(
    options: Mapping[str, Any], audit: Callable[[], list[Any]], say: Say
) -> list[Any]:
    """What `audit` returns, or what it did return for these options, code, corpus and model."""
    key = None
    # The audit will name every problem.
    with suppress(InputError, OSError, ValueError):
        key = _key(config := AuditConfig(**options))
    if key is None:
        return audit()
    if (earlier := Store().recall(key, _Finished)) and config.out.is_dir():
        with occupied(config.out, say):
            if earlier.stamp == _stamp_results(earlier.written):
                say("Nothing has changed since this audit last ran, so its result stands.")
                for folder in earlier.written:
                    _count_as_stored(folder)
                _remember(key, earlier.shown, earlier.written)
                return [load_result(folder) for folder in earlier.shown]
    results = audit()
    if not _is_self_contained(config):
        return results
    shown = [Path(result.config["out"]) for result in results]
    parts = [config.out / name for r in results if isinstance(r, Overview) for name in r.questions]
    with occupied(config.out, say):
        # Another run may have written there since, and a client that failed gets another try.
        found: list[Any] = [load_result(folder) for folder in (*shown, *parts)]
        are_ours = all(map(is_same, results, found))
        if are_ours and not any(each.run.failed for each in found if each.kind != "overview"):
            _remember(key, shown, [*shown, *parts])
    return results


def _key(config: AuditConfig) -> str | None:
    """`None` where a corpus or a model cannot be vouched for."""
    inputs = [
        *(_stamp_corpus(spec, config.columns) for spec in config.corpora),
        *(_stamp_model(name) for name in (config.model, config.stale_model) if name),
    ]
    if None in inputs or "RAY_ADDRESS" in os.environ:
        return None
    libraries = sorted(
        {info.name for entry in sys.path for info in Path(entry).glob("*.dist-info")}
    )
    hardware = platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return digest("finished", code_digest(), libraries, hardware, config.model_dump_json(), inputs)


def _is_self_contained(config: AuditConfig) -> bool:
    """Whether no attack or defense draws on a file of the user's, which could change unseen."""
    from fedasr.defenses.specs import BUILT_IN, split_spec

    defenses = (BUILT_IN.get(part.partition(":")[0]) for part in split_spec(config.defense))
    are_ours = all(defense and "file" not in defense.model_fields for defense in defenses)
    return are_ours and not any(":" in name for name in config.attack)


def _stamp_corpus(spec: str, columns: Sequence[str]) -> str | None:
    if spec not in (DEMO, DEMO_PAIRS):
        # A dataset on the Hub is no file, and raises.
        layout, _, location = spec.partition(":")
        tables = Path(location).glob("*") if layout in LAYOUTS else [Path(spec)]
        if any(table.stat().st_size > _MOST_TABLE_BYTES for table in tables):
            return None
    corpus = read_corpus(spec, columns)
    if len(corpus.utterances) > _MOST_UTTERANCES:
        return None
    rows = list(corpus.utterances)
    return digest(repr((rows, corpus.skipped, corpus.notes)), _stamp(row.path for row in rows))


def _stamp_model(name: str) -> str | None:
    """On the Hub, a snapshot's folder is named after its commit."""
    is_local = Path(name).is_absolute()
    folder = Path(name) if is_local else Path(hf_hub_download(name, "config.json")).parent
    if (folder / "adapter_config.json").exists():
        return None
    return _stamp(folder.glob("*")) if is_local else str(folder)


def _stamp_results(folders: Iterable[Path]) -> str:
    """With the store's updates, as a repeated audit says that they are all there."""
    outputs = (file for folder in folders for name in _OUTPUTS for file in folder.glob(name))
    return _stamp([*outputs, *Store().root.glob("updates/*/*")])


def _stamp(paths: Iterable[Path]) -> str:
    stats = ((str(path), path.stat()) for path in sorted(set(paths)) if path.exists())
    return digest([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats])


def _remember(key: str, shown: list[Path], written: list[Path]) -> None:
    Store().remember(key, _Finished, _Finished(shown, written, _stamp_results(written)))


def _count_as_stored(folder: Path) -> None:
    """As a run from the store would."""
    result: Any = load_result(folder)
    if result.kind != "overview" and result.run.trained:
        result.run = Run(stored=result.run.trained + result.run.stored)
        write_private(folder / RESULT_FILE, result.model_dump_json(indent=2) + "\n")
