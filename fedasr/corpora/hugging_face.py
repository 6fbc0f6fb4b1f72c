"""A Hugging Face dataset: an id on the Hub, a repository's folder, an `audiofolder`, or what
`save_to_disk` wrote.

`datasets` says which files make up a config and a split. They are then read in place, as manifests:
loading them would copy all the speech into its cache, and take a second audio decoder.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedasr.corpora.manifest import MANIFEST_SUFFIXES, read_manifests
from fedasr.corpora.utterances import Corpus
from fedasr.errors import InputError, first_line, listing, missing_extra

_CHOICE = re.compile(r"(.+?)((?:[:,](?:config|split)=[^,:]+)*)")
_ON_THE_HUB = re.compile(r"hf://datasets/([^@]+)@([^/]+)/(.+)")


def absolute_location(location: str) -> str:
    """A folder is made absolute; an id stays as it is."""
    name, choices = _split_choices(location)
    folder = Path(name).expanduser()
    is_folder = folder.exists() or name.startswith((".", "~"))
    return f"{folder.resolve() if is_folder else name}{choices}"


def read_hugging_face(location: str, columns: Mapping[str, str]) -> Corpus:
    """`location` may end in `:config=NAME,split=NAME`. Each split is an attribute's value."""
    name, choices = _split_choices(location)
    chosen = dict(pair.split("=", 1) for pair in re.split("[:,]", choices) if pair)
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"Corpus 'hf:{location}': {name} is not a folder.")
    try:
        import datasets
    except ImportError as error:
        raise missing_extra("hf", "hf:ID_OR_FOLDER") from error
    try:
        splits = _files_by_split(datasets, name, chosen.get("config"))
        wanted = chosen["split"].split("+") if "split" in chosen else list(splits)
        if unknown := [split for split in wanted if split not in splits]:
            raise InputError(f"{name} has no split {unknown[0]!r}. It has: {listing(splits)}.")
        files = [(_local(file), split) for split in wanted for file in splits[split]]
    except (InputError, MemoryError):
        raise
    except Exception as error:
        choice = " Choose one as in hf:ID:config=NAME." if "onfig" in str(error) else ""
        raise InputError(f"The dataset {name} cannot be opened: {_gist(error)}{choice}") from error
    # Some repositories list every file again under a split of its own.
    tables = {
        file: {"split": split}
        for file, split in reversed(files)
        if file.suffix.lower() in (*MANIFEST_SUFFIXES, ".arrow")
    }
    if not tables:
        raise InputError(
            f"The dataset {name} has no Parquet, Arrow, CSV or JSON file that gives transcripts "
            "and speakers. An audiofolder needs its metadata.csv."
        )
    return read_manifests(sorted(tables.items(), key=lambda table: table[0]), columns)


def _split_choices(location: str) -> tuple[str, str]:
    parts = _CHOICE.fullmatch(location)
    return (parts[1], parts[2]) if parts else (location, "")


def _files_by_split(datasets: Any, name: str, config: str | None) -> dict[str, list[str]]:
    if any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):
        if config:
            raise InputError(f"{name} was written by save_to_disk, and has no configs.")
        saved = datasets.load_from_disk(name, keep_in_memory=False)
        splits = saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
        return {split: [f["filename"] for f in part.cache_files] for split, part in splits.items()}
    # It would report even a local folder's use to a download counter.
    counts, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = (
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS,
        False,
    )
    try:
        files = datasets.load_dataset_builder(name, config).config.data_files
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts
    return {str(split): list(names) for split, names in (files or {}).items()}


def _local(file: str) -> Path:
    """The Hub's cache keeps a repository's layout, so an audiofolder's paths hold there."""
    if not (parts := _ON_THE_HUB.fullmatch(file)):
        return Path(file)
    import huggingface_hub

    repository, revision, name = parts.groups()
    return Path(
        huggingface_hub.hf_hub_download(repository, name, repo_type="dataset", revision=revision)
    )


def _gist(error: Exception) -> str:
    """Its second line lists the configs."""
    lines = str(error).strip().splitlines()
    return " ".join(lines[:2])[:600] if lines else first_line(error)
