"""A Kaldi data directory: `wav.scp`, `text` and `utt2spk`, and optionally `segments`.

Each `spk2NAME` or `utt2NAME` file gives the attribute NAME. `utt2uniq` names the original of each
augmented utterance.
"""

import re
from pathlib import Path

from fedasr.corpora.pipes import locate, read_pipe
from fedasr.corpora.table_files import read_text
from fedasr.corpora.utterances import Corpus, Entry, Utterance
from fedasr.corpora.values import attributes_from, column_name, tidy
from fedasr.errors import InputError, Skipped, UnusableUtterance, listing

_NOT_ATTRIBUTES = frozenset({"spk2utt", "utt2spk", "utt2dur", "utt2num_frames", "utt2uniq"})
_CHANNELS = {"A": 0, "B": 1} | {str(number): number for number in range(64)}
_IN_ARCHIVE = re.compile(r"(.+):(\d+)")


def read_kaldi(root: Path) -> Corpus:
    folder = _data_directory(root)
    sources, texts, speakers = (_read_map(folder / name) for name in ("wav.scp", "text", "utt2spk"))
    segments, originals = (
        _read_map(path) if path.is_file() else {}
        for path in (folder / "segments", folder / "utt2uniq")
    )
    segments = segments or {id_: f"{id_} 0 -1" for id_ in sources}
    by_speaker, by_utterance = _read_attributes(folder, "spk2"), _read_attributes(folder, "utt2")

    utterances, skipped = [], []
    speaker_of: dict[str, str] = {}
    for id_, segment in segments.items():
        try:
            if (original := originals.get(id_, id_)) != id_ and original in segments:
                raise UnusableUtterance(f"an augmented copy: utt2uniq gives {original}")
            recording, start, end, channel = _segment(segment)
            source, text, speaker = sources.get(recording), texts.get(id_), speakers.get(id_)
            if not (source and text and speaker):
                raise UnusableUtterance("it is not in all of wav.scp, text and utt2spk")
            path, entry, piped_channel = _recording(source, folder)
        except UnusableUtterance as error:
            skipped.append(Skipped(id_, str(error)))
            continue
        cells = {name: values.get(speaker, "") for name, values in by_speaker.items()}
        cells |= {name: values.get(id_, "") for name, values in by_utterance.items()}
        # Where the original is absent, its copies are still of one person.
        speaker = speaker_of.setdefault(original, speaker)
        channel = channel if piped_channel is None else piped_channel
        utterances.append(
            Utterance(path, text, speaker, attributes_from(cells), start, end, channel, entry)
        )
    skipped += [Skipped(id_, "it has a text and no audio") for id_ in texts if id_ not in segments]
    return Corpus(utterances, skipped)


def _data_directory(root: Path) -> Path:
    if (root / "wav.scp").is_file():
        return root
    inside = sorted(path.parent for path in root.glob("*/wav.scp"))
    if len(inside) != 1:
        raise InputError(f"{root} has no wav.scp. Data directories inside it: {listing(inside)}.")
    return inside[0]


def _recording(source: str, folder: Path) -> tuple[Path, Entry | None, int | None]:
    """From a file's name, an archive's with an offset, or a command. Last comes the channel."""
    if source.endswith("|"):
        piped = read_pipe(source)
        return locate(piped.file, folder), None, piped.channel
    if archived := _IN_ARCHIVE.fullmatch(source):
        return locate(archived[1], folder), Entry("ark", int(archived[2])), None
    return locate(source, folder), None, None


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


def _segment(fields: str) -> tuple[str, float, float | None, int | None]:
    """Returns its recording, start, end and channel."""
    try:
        recording, start, end, *more = fields.split()
        if not (0 <= float(start) < 1e9 and float(end) < 1e9):
            raise ValueError
    except ValueError:
        raise UnusableUtterance("its segment needs a recording, a start and an end") from None
    channel = _CHANNELS.get(more[0].upper()) if more else None
    return recording, float(start), float(end) if float(end) >= 0 else None, channel
