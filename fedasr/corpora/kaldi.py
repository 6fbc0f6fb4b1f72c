"""A Kaldi data directory: `wav.scp`, `text` and `utt2spk`, and optionally `segments`.

Each `spk2NAME` or `utt2NAME` file gives the attribute NAME.
"""

from pathlib import Path

from fedasr.corpora.table_files import read_text
from fedasr.corpora.utterances import Corpus, Utterance
from fedasr.corpora.values import attributes_from, column_name, tidy
from fedasr.errors import InputError, Skipped, listing

_NOT_ATTRIBUTES = frozenset({"spk2utt", "utt2spk", "utt2dur", "utt2num_frames", "utt2uniq"})


def read_kaldi(root: Path) -> Corpus:
    folder = _data_directory(root)
    sources, texts, speakers = (_read_map(folder / name) for name in ("wav.scp", "text", "utt2spk"))
    segments = _read_segments(folder / "segments") or {id_: (id_, 0.0, None) for id_ in sources}
    by_speaker, by_utterance = _read_attributes(folder, "spk2"), _read_attributes(folder, "utt2")

    utterances, skipped = [], []
    for id_, (recording, start, end) in segments.items():
        source, text, speaker = sources.get(recording), texts.get(id_), speakers.get(id_)
        if not (source and text and speaker):
            skipped.append(Skipped(source or id_, f"{id_} is not in all of wav.scp, text, utt2spk"))
        elif source.endswith("|"):
            skipped.append(Skipped(id_, "wav.scp gives a command, and commands are never run"))
        else:
            cells = {name: values.get(speaker, "") for name, values in by_speaker.items()}
            cells |= {name: values.get(id_, "") for name, values in by_utterance.items()}
            path = _locate(source, folder)
            utterances.append(Utterance(path, text, speaker, attributes_from(cells), start, end))
    return Corpus(utterances, skipped)


def _data_directory(root: Path) -> Path:
    if (root / "wav.scp").is_file():
        return root
    inside = sorted(path.parent for path in root.glob("*/wav.scp"))
    if len(inside) != 1:
        raise InputError(f"{root} has no wav.scp. Data directories inside it: {listing(inside)}.")
    return inside[0]


def _locate(source: str, folder: Path) -> Path:
    """Kaldi's paths start from the recipe's root, which lies at or above the data directory."""
    candidates = [base / source for base in (folder, *folder.parents[:2])]
    return next((path for path in candidates if path.is_file()), folder.parent / source)


def _read_map(path: Path) -> dict[str, str]:
    entries: dict[str, str] = {}
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        key, _, value = tidy(line).partition(" ")
        if key and entries.setdefault(key, value) != value:
            raise InputError(f"{path}, line {number}: {key} was already given another value.")
    return entries


def _read_attributes(folder: Path, prefix: str) -> dict[str, dict[str, str]]:
    return {
        column_name(path.name.removeprefix(prefix)): _read_map(path)
        for path in sorted(folder.glob(f"{prefix}*"))
        if path.name not in _NOT_ATTRIBUTES and not path.suffix
    }


def _read_segments(path: Path) -> dict[str, tuple[str, float, float | None]]:
    segments = {}
    for id_, fields in (_read_map(path) if path.is_file() else {}).items():
        try:
            recording, start, end = fields.split()[:3]
            if not (0 <= float(start) < 1e9 and float(end) < 1e9):
                raise ValueError
        except ValueError:
            raise InputError(f"{path}: {id_} needs a recording, a start and an end.") from None
        segments[id_] = (recording, float(start), float(end) if float(end) >= 0 else None)
    return segments
