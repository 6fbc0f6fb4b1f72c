"""A Hugging Face dataset: a Hub id, a repository's folder, an `audiofolder` or a saved dataset.

`datasets` says which files make up a config and a split. They are then read in place, as manifests:
loading them would copy all the speech into its cache, and take a second audio decoder.
"""

import json
import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

import huggingface_hub as hub

from fedasr.corpora.headers import Allowance
from fedasr.corpora.manifest import MANIFEST_SUFFIXES, read_manifests
from fedasr.corpora.utterances import Corpus
from fedasr.errors import InputError, failing_as, listing, missing_extra
from fedasr.storage.digests import digest
from fedasr.storage.files import cache_dir, free_bytes, write_private

_ON_THE_HUB = re.compile(r"hf://datasets/([^@]+)@([^/]+)/(.+)")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_Splits = dict[str, list[str]]


def read_hugging_face(name: str, choices: str, columns: Mapping[str, str]) -> Corpus:
    """`choices` are as in `:config=NAME,split=NAME,revision=NAME`. Splits are an attribute."""
    chosen = dict(pair.split("=", 1) for pair in re.split("[:,]", choices) if pair)
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"Corpus 'hf:{name}{choices}': {name} is not a folder.")
    try:
        import datasets
    except ImportError as error:
        raise missing_extra("hf", "hf:ID_OR_FOLDER") from error
    with failing_as(f"The dataset {name} cannot be opened"):
        splits, notes = _listed(datasets, name, chosen.get("config"), chosen.get("revision"))
        wanted = chosen["split"].split("+") if "split" in chosen else list(splits)
        if unknown := [split for split in wanted if split not in splits]:
            raise InputError(f"{name} has no split {unknown[0]!r}. It has: {listing(splits)}.")
        # Some repositories list every file again under a split of its own.
        files = {file: split for split in reversed(wanted) for file in splits[split]}
        tables = sorted(file for file in files if file.lower().endswith(MANIFEST_SUFFIXES))
        if not tables:
            raise InputError(
                f"The dataset {name} has no Parquet, Arrow, CSV or JSON file that gives "
                "transcripts and speakers. An audiofolder needs its metadata.csv. A table must "
                f"be unpacked, and end in {listing(MANIFEST_SUFFIXES)}."
            )
        _check_space(name, list(files))
        if len(files) > 1 and _ON_THE_HUB.fullmatch(tables[0]):
            # One table shows whether the columns are there, before the rest is fetched.
            read_manifests([(_local(tables[0]), {})], columns)
        paths = {file: _local(file) for file in files}
    corpus = read_manifests([(paths[file], {"split": files[file]}) for file in tables], columns)
    return replace(corpus, notes=notes + corpus.notes)


def _listed(
    datasets: Any, name: str, config: str | None, revision: str | None
) -> tuple[_Splits, list[str]]:
    """Also returns notes. `datasets` cannot list an id's files offline, so the list is kept."""
    if Path(name).is_absolute():
        if revision:
            raise InputError(f"{name} is a folder, and has no revisions.")
        return _files_by_split(datasets, name, config), []
    kept = cache_dir() / "datasets" / f"{digest(name, config, revision)}.json"
    with suppress(ConnectionError):
        if splits := _files_by_split(datasets, name, config, revision=revision):
            write_private(kept, json.dumps(splits))
            return splits, []
    note = f"The Hub could not be asked, so {name} is read as far as this machine's cache has it."
    if kept.is_file():
        return json.loads(kept.read_bytes()), [note]
    folder = hub.snapshot_download(
        name, repo_type="dataset", revision=revision, local_files_only=True
    )
    return _files_by_split(datasets, str(folder), config), [note]


def _files_by_split(datasets: Any, name: str, config: str | None, **options: Any) -> _Splits:
    if any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):
        if config:
            raise InputError(f"{name} was written by save_to_disk, and has no configs.")
        return _saved_splits(Path(name))
    # It would report even a local folder's use to a download counter.
    with patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False):
        try:
            files = datasets.load_dataset_builder(name, config, **options).config.data_files
        except ValueError as error:
            if not re.match("Config name|BuilderConfig", str(error)):
                raise
            # Its second line lists the configs.
            gist = " ".join(str(error).splitlines()[:2])[:600]
            raise InputError(f"{name}: {gist} Choose one as in hf:ID:config=NAME.") from error
    splits = {
        str(split): [each for file in names for each in _unzipped(datasets, file)]
        for split, names in (files or {}).items()
    }
    if any(file.lower().endswith(MANIFEST_SUFFIXES) for file in chain(*splits.values())):
        return splits
    # It takes a word such as dev in a recording's path for a split, which has no table then.
    return {"all": tables} if (tables := _metadata_in(name)) else splits


def _metadata_in(folder: str) -> list[str]:
    """Like `datasets`, it leaves out hidden folders."""
    found = (path for name in _METADATA for path in Path(folder).rglob(name))
    return [str(path) for path in found if "/." not in f"/{path.relative_to(folder)}"]


def _unzipped(datasets: Any, file: str) -> list[str]:
    """A local ZIP archive stands for the tables in it, once it is unpacked into the cache."""
    if not (file.lower().endswith(".zip") and Path(file).is_file()):
        return [file]
    with zipfile.ZipFile(file) as archive:
        Allowance(Path(file), math.inf).take(sum(each.file_size for each in archive.infolist()))
    return _metadata_in(datasets.DownloadManager().extract(file))


def _saved_splits(folder: Path) -> _Splits:
    """`load_from_disk` would unpack the tables, before their size is checked."""
    parts = {"": folder}
    if not (folder / "state.json").is_file():
        names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        parts = {name: folder / name for name in names}
    splits = {}
    for name, part in parts.items():
        state = json.loads((part / "state.json").read_bytes())
        files = [str(part / file["filename"]) for file in state["_data_files"]]
        splits[name or state["_split"] or "train"] = files
    return splits


def _check_space(name: str, files: Sequence[str]) -> None:
    absent = {
        parts[3]: parts[2]
        for parts in filter(None, map(_ON_THE_HUB.fullmatch, files))
        if not hub.try_to_load_from_cache(name, parts[3], revision=parts[2], repo_type="dataset")
    }
    needed = 0
    # If the Hub cannot say, the download will name the cause.
    with suppress(Exception):
        for revision in set(absent.values()):
            held = hub.HfApi().dataset_info(name, revision=revision, files_metadata=True).siblings
            needed += sum(file.size or 0 for file in held or () if file.rfilename in absent)
    cache = Path(hub.constants.HF_HUB_CACHE).absolute()
    if needed > (free := free_bytes(cache)):
        raise InputError(
            f"{name} takes {needed / 1e9:,.1f} GB more, and {cache} has {free / 1e9:,.1f} GB free. "
            "Choose a part as in hf:ID:split=NAME, or set HF_HOME to a larger disk."
        )


def _local(file: str) -> Path:
    """The Hub's cache keeps a repository's layout, so an audiofolder's paths hold there."""
    if not (parts := _ON_THE_HUB.fullmatch(file)):
        return Path(file)
    repository, revision, name = parts.groups()
    return Path(hub.hf_hub_download(repository, name, repo_type="dataset", revision=revision))
