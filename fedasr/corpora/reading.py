"""From a corpus's name on the command line to its utterances."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from fedasr.corpora.kaldi import read_kaldi
from fedasr.corpora.manifest import MANIFEST_SUFFIXES, read_commonvoice, read_manifest
from fedasr.corpora.ravdess import read_ravdess
from fedasr.corpora.saa import read_saa
from fedasr.corpora.table_files import parse_columns
from fedasr.corpora.torgo import read_torgo
from fedasr.corpora.utterances import Corpus, Utterance
from fedasr.errors import InputError, listing

DEMO, DEMO_PAIRS = "demo", "demo-pairs"
NODES = "nodes"
"""In a Flower deployment: whatever each SuperNode names as its own corpus."""
LAYOUTS: dict[str, Callable[[Path], Corpus]] = {
    "saa": read_saa,
    "ravdess": read_ravdess,
    "torgo": read_torgo,
    "kaldi": read_kaldi,
    "commonvoice": read_commonvoice,
}


def absolute_spec(spec: str) -> str:
    """The same corpus, named so that a process in another directory finds it."""
    if (name := spec.strip().lower()) in (DEMO, DEMO_PAIRS, NODES):
        return name
    try:
        layout, path = _parse(spec)
    except InputError:
        return spec  # `read_corpus` names the problem, together with the audit's other ones.
    return f"{layout}:{path}" if layout else str(path)


def read_corpus(spec: str, columns: Sequence[str] = ()) -> Corpus:
    """`columns` maps our column names to those of a manifest, as in "text=sentence"."""
    if spec in (DEMO, DEMO_PAIRS):
        # Here, so that reading a config loads neither NumPy nor the synthesizer.
        from fedasr.corpora.demo import read_demo, read_demo_pairs

        return read_demo() if spec == DEMO else read_demo_pairs()
    if spec == NODES:
        raise InputError(f"The corpus {NODES} is for `flwr run` on a SuperLink with SuperNodes.")
    layout, path = _parse(spec)
    if not path.exists():
        raise InputError(f"Corpus {spec!r}: {path} does not exist.")
    try:
        corpus = LAYOUTS[layout](path) if layout else read_manifest(path, parse_columns(columns))
    except OSError as error:
        raise InputError(f"Corpus {spec!r}: {error}") from error
    if not corpus.utterances:
        cause = "".join(f" First skipped: {s.path}: {s.reason}." for s in corpus.skipped[:1])
        raise InputError(f"Corpus {spec!r} has no utterances.{cause}")
    return corpus


def check_columns(columns: Sequence[str], specs: Iterable[str | None]) -> None:
    if columns and not any(map(takes_columns, filter(None, specs))):
        raise InputError(
            "--columns renames a manifest's columns, and no corpus here is a manifest."
        )


def takes_columns(spec: str) -> bool:
    return spec not in (DEMO, DEMO_PAIRS) and spec.partition(":")[0] not in LAYOUTS


def read_corpora(specs: Iterable[str], columns: Sequence[str]) -> list[Utterance]:
    return [utterance for spec in specs for utterance in read_corpus(spec, columns).utterances]


def _parse(spec: str) -> tuple[str | None, Path]:
    layout, _, location = spec.strip().partition(":")
    if layout.lower() in LAYOUTS and location:
        return layout.lower(), Path(location).expanduser().resolve()
    if spec.strip().lower().endswith(MANIFEST_SUFFIXES):
        return None, Path(spec.strip()).expanduser().absolute()
    raise InputError(
        f"Unknown corpus {spec!r}. Choose {DEMO}, {DEMO_PAIRS}, "
        f"{listing(f'{name}:DIR' for name in LAYOUTS)}, "
        f"or a manifest that ends in {listing(MANIFEST_SUFFIXES)}."
    )
