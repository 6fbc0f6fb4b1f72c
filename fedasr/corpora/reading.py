"""From a corpus's name on the command line to its utterances."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedasr.corpora.headers import parse_columns
from fedasr.corpora.kaldi import read_kaldi, read_lhotse
from fedasr.corpora.manifest import MANIFEST_SUFFIXES, read_commonvoice, read_manifests
from fedasr.corpora.published import read_librispeech, read_ravdess, read_saa, read_torgo
from fedasr.corpora.utterances import Corpus, Utterances
from fedasr.errors import InputError, failing_as, listing
from fedasr.storage.files import absolute_model

DEMO, DEMO_PAIRS = "demo", "demo-pairs"
NODES = "nodes"
"""In a Flower deployment: whatever each SuperNode names as its own corpus."""
ARE_PEOPLE = ":ids=people"
LAYOUTS: dict[str, Callable[[Path], Corpus]] = {
    "saa": read_saa,
    "ravdess": read_ravdess,
    "torgo": read_torgo,
    "kaldi": read_kaldi,
    "commonvoice": read_commonvoice,
    "librispeech": read_librispeech,
    "lhotse": read_lhotse,
}
# A dataset's id or folder, and the choices that follow it.
_DATASET = re.compile(r"(?i:hf):(.+?)((?:[:,](?:config|split|revision)=[^,:]+)*)", re.DOTALL)


def absolute_spec(spec: str) -> str:
    """The same corpus, named so that a process in another directory finds it."""
    if spec.endswith(ARE_PEOPLE):
        return absolute_spec(spec.removesuffix(ARE_PEOPLE)) + ARE_PEOPLE
    if (name := spec.strip().lower()) in (DEMO, DEMO_PAIRS, NODES):
        return name
    if dataset := _DATASET.fullmatch(spec.strip()):
        return f"hf:{absolute_model(dataset[1])}{dataset[2]}"
    try:
        layout, path = _parse(spec)
    except InputError:
        return spec  # `read_corpus` names the problem, together with the audit's other ones.
    return f"{layout}:{path}" if layout else str(path)


def read_corpus(spec: str, columns: Sequence[str] = ()) -> Corpus:
    """`columns` maps our column names to those of a manifest, as in "text=sentence"."""
    if spec in (DEMO, DEMO_PAIRS):
        # Here, so that reading a config loads neither NumPy nor the synthesizer.
        from fedasr.corpora.demo import read_demo

        return read_demo(in_pairs=spec == DEMO_PAIRS)
    if spec == NODES:
        raise InputError(f"The corpus {NODES} is for `flwr run` on a SuperLink with SuperNodes.")
    with failing_as(f"Corpus {spec!r}", OSError):
        corpus = _read(spec.removesuffix(ARE_PEOPLE), parse_columns(columns))
    if not corpus.utterances:
        cause = "".join(f" First skipped: {s.path}: {s.reason}." for s in corpus.skipped[:1])
        raise InputError(f"Corpus {spec!r} has no utterances.{cause}")
    return replace(corpus, ids_are_people=spec.endswith(ARE_PEOPLE) or spec.startswith("saa:"))


def _read(spec: str, columns: Mapping[str, str]) -> Corpus:
    if dataset := _DATASET.fullmatch(spec.strip()):
        from fedasr.corpora.hugging_face import read_hugging_face

        return read_hugging_face(absolute_model(dataset[1]), dataset[2], columns)
    layout, path = _parse(spec)
    if not path.exists():
        raise InputError(f"Corpus {spec!r}: {path} does not exist.")
    return LAYOUTS[layout](path) if layout else read_manifests([(path, {})], columns)


def check_columns(columns: Sequence[str], specs: Iterable[str | None]) -> None:
    if columns and not any(map(takes_columns, filter(None, specs))):
        raise InputError(
            "--columns renames a manifest's columns, and no corpus here is a manifest."
        )


def takes_columns(spec: str) -> bool:
    return spec not in (DEMO, DEMO_PAIRS) and spec.partition(":")[0] not in LAYOUTS


def read_corpora(specs: Iterable[str], columns: Sequence[str]) -> Utterances:
    return Utterances.joined([read_corpus(spec, columns).utterances for spec in specs])


def _parse(spec: str) -> tuple[str | None, Path]:
    layout, _, location = spec.strip().partition(":")
    if layout.lower() in LAYOUTS and location:
        return layout.lower(), Path(location).expanduser().resolve()
    if spec.strip().lower().endswith(MANIFEST_SUFFIXES):
        return None, Path(spec.strip()).expanduser().absolute()
    raise InputError(
        f"Unknown corpus {spec!r}. Choose {DEMO}, {DEMO_PAIRS}, "
        f"{listing(f'{name}:DIR' for name in LAYOUTS if name != 'lhotse')}, "
        "lhotse:FILE, hf:ID_OR_FOLDER, "
        f"or a manifest that ends in {listing(MANIFEST_SUFFIXES)}."
    )
