"""A Kaldi data directory: `wav.scp`, `text` and `utt2spk`, and optionally `segments`.

Each `spk2NAME` or `utt2NAME` file gives the attribute NAME. `utt2uniq` names the original of each
augmented utterance.
"""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fedasr.corpora.table_files import read_text
from fedasr.corpora.utterances import Corpus, Entry, Utterance
from fedasr.corpora.values import attributes_from, column_name, tidy
from fedasr.errors import InputError, Skipped, UnusableUtterance, listing

_NOT_ATTRIBUTES = frozenset({"spk2utt", "utt2spk", "utt2dur", "utt2num_frames", "utt2uniq"})
_CHANNELS = {"A": 0, "B": 1} | {str(number): number for number in range(64)}
_IN_ARCHIVE = re.compile(r"(.+):(\d+)")
_NEVER_RUN = "its command does more than decode one file, and commands are never run"
_STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")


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


@dataclass(frozen=True)
class Piped:
    file: str
    channel: int | None = None


def read_pipe(command: str) -> Piped:
    """Finds the file that a command in `wav.scp`, or in a lhotse cut, decodes. None is ever run.

    A command that does more might change the speech, and raises `UnusableUtterance`.
    """
    try:
        words = list(_lexer(command))
        stages: list[list[str]] = [[]]
        for word in words[:-1] if words[-1:] == ["|"] else words:
            if word == "|":
                stages.append([])
            else:
                stages[-1].append(word)
        first, *later = (_PROGRAMS[PurePosixPath(stage[0]).name](stage[1:]) for stage in stages)
    except (ValueError, LookupError):
        raise UnusableUtterance(_NEVER_RUN) from None
    if first.file == "-" or any(stage.file != "-" for stage in later):
        raise UnusableUtterance(_NEVER_RUN)
    channels = (stage.channel for stage in (first, *later) if stage.channel is not None)
    return Piped(first.file, next(channels, None))


def locate(source: str, folder: Path) -> Path:
    """A recipe's paths start from its root, which lies at or above its data directory."""
    candidates = [base / source for base in (folder, *folder.parents[:3])]
    return next((path for path in candidates if path.is_file()), folder.parent / source)


def _lexer(command: str) -> shlex.shlex:
    lexer = shlex.shlex(
        re.sub(r"\s2> ?/dev/null", "", command), posix=True, punctuation_chars="|;&"
    )
    lexer.whitespace_split, lexer.commenters = True, ""
    return lexer


def _operands(
    words: Sequence[str], flags: str, valued: str = ""
) -> tuple[list[str], dict[str, str]]:
    """What is no option, and the options' values. An option outside the patterns is an error."""
    operands, values, rest = [], {}, iter(words)
    for word in rest:
        if word in _STANDARD_STREAMS:
            operands.append("-")
        elif not word.startswith("-"):
            operands.append(word)
        elif re.fullmatch(valued, word):
            values[word] = next(rest, "")
        elif not re.fullmatch(flags, word):
            raise ValueError(word)
    return operands, values


def _plain(flags: str, valued: str = "") -> Callable[[Sequence[str]], Piped]:
    def read(words: Sequence[str]) -> Piped:
        file, *output = _operands(words, flags, valued)[0]
        if output not in ([], ["-"]):
            raise ValueError(output)
        return Piped(file)

    return read


def _from_one(number: str) -> int:
    if int(number) < 1:
        raise ValueError(number)
    return int(number) - 1


def _sph2pipe(words: Sequence[str]) -> Piped:
    (file,), values = _operands(words, "-p", "-f|-c")
    return Piped(file, _from_one(values["-c"]) if "-c" in values else None)


def _sox(words: Sequence[str]) -> Piped:
    formats = "-[tbcer]|--(type|bits|channels|encoding|rate|endian)"
    (file, output, *effects), _ = _operands(words, r"-[qRDGsL]|-V\d?|-[tbcer][\w.-]+", formats)
    # Before the input, a rate overrides the file's own, which changes the speed.
    if output != "-" or any(re.match("-r|--rate", word) for word in words[: words.index(file)]):
        raise ValueError(output)
    channel = None
    for effect, value in zip(effects[::2], effects[1::2], strict=True):
        if effect == "remix" and value != "-":
            channel = _from_one(value)
        elif effect not in ("rate", "channels", "remix"):
            raise ValueError(effect)
    return Piped(file, channel)


def _ffmpeg(words: Sequence[str]) -> Piped:
    valued = "-(i|f|ar|ac|ab|v|loglevel|acodec|c:a|sample_fmt|threads)"
    (output,), values = _operands(words, "-(y|vn|nostdin|nostats|hide_banner)", valued)
    if output != "-" or words.count("-i") != 1:
        raise ValueError(output)
    return Piped("-" if values["-i"] in _STANDARD_STREAMS else values["-i"])


_PROGRAMS: dict[str, Callable[[Sequence[str]], Piped]] = {
    "flac": _plain("-[cds]+|--(decode|stdout|silent|totally-silent)"),
    "cat": _plain(""),
    "wav-copy": _plain(""),
    "lame": _plain("--(decode|silent|quiet)|-S"),
    "mpg123": _plain("-[qm]", "-w|-r"),
    "opusdec": _plain("--(quiet|force-wav)", "--rate"),
    "sph2pipe": _sph2pipe,
    "sox": _sox,
    "ffmpeg": _ffmpeg,
}
