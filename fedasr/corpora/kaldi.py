"""Kaldi's data directories and lhotse's cuts, whose recordings may be given as commands."""

import gzip
import json
import math
import re
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from fedasr.corpora.headers import Allowance
from fedasr.corpora.table_files import read_text
from fedasr.corpora.utterances import Corpus, Utterance
from fedasr.corpora.values import attributes_from, channel_number, column_name, tidy
from fedasr.errors import InputError, UnusableUtterance, failing_as, listing, missing_extra
from fedasr.skips import Skips

_NOT_ATTRIBUTES = frozenset({"spk2utt", "utt2spk", "utt2dur", "utt2num_frames", "utt2uniq"})
_IN_ARCHIVE = re.compile(r"(.+):(\d+)")
_NEVER_RUN = "its command does more than decode one file, and commands are never run"
_STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")
# The options that only decode: those without a value, and those with one.
_PROGRAMS = {
    **dict.fromkeys(["cat", "wav-copy"], ("", "")),
    "flac": ("-[cds]+|--(decode|stdout|silent|totally-silent)", ""),
    "lame": ("--(decode|silent|quiet)|-S", ""),
    "mpg123": ("-[qm]", "-w|-r"),
    "opusdec": ("--(quiet|force-wav)", "--rate"),
    "sph2pipe": ("-p", "-f|-c"),
    "sox": (
        r"-([qRDGsL]|V\d?|[tbcer][\w.-]+)",
        "-[tbcer]|--(type|bits|channels|encoding|rate|endian)",
    ),
    "ffmpeg": (
        "-(y|vn|nostdin|nostats|hide_banner)",
        "-(i|f|ar|ac|ab|v|loglevel|acodec|c:a|sample_fmt|threads)",
    ),
}
_OVERHANG_SECONDS = 0.01
_LONGEST_LINE = 2**24


def read_kaldi(root: Path) -> Corpus:
    """Reads `wav.scp`, `text`, `utt2spk`, and optionally `segments`.

    Each `spk2NAME` or `utt2NAME` file gives the attribute NAME. `utt2uniq` names the original of
    each augmented utterance.
    """
    found = list(root.glob("wav.scp")) or root.glob("*/wav.scp")
    if len(inside := sorted(path.parent for path in found)) != 1:
        raise InputError(f"{root} has no wav.scp. Data directories inside it: {listing(inside)}.")
    (folder,) = inside
    # A path is kept as it is: another spelling of an accent or a space names another file.
    sources = _read_map(folder / "wav.scp", str.strip)
    texts, speakers = _read_map(folder / "text"), _read_map(folder / "utt2spk")
    segments = _read_map(folder / "segments") if (folder / "segments").is_file() else {}
    segments = segments or {id_: f"{id_} 0 -1" for id_ in sources}
    originals = _read_map(folder / "utt2uniq") if (folder / "utt2uniq").is_file() else {}
    by_speaker, by_utterance = _read_attributes(folder, "spk2"), _read_attributes(folder, "utt2")

    utterances, skips = [], Skips()
    speaker_of: dict[str, str] = {}
    for id_, segment in segments.items():
        with skips.catching(id_):
            if (original := originals.get(id_, id_)) != id_ and original in segments:
                raise UnusableUtterance(f"an augmented copy: utt2uniq gives {original}")
            recording, start, end, channel = _segment(segment)
            source, text, speaker = sources.get(recording), texts.get(id_), speakers.get(id_)
            if not (source and text and speaker):
                raise UnusableUtterance("it is not in all of wav.scp, text and utt2spk")
            piped = read_pipe(source) if source.endswith("|") else Piped(source)
            archived = _IN_ARCHIVE.fullmatch(source)
            file, entry = (archived[1], int(archived[2])) if archived else (piped.file, None)
            cells = {name: values.get(speaker, "") for name, values in by_speaker.items()}
            cells |= {name: values.get(id_, "") for name, values in by_utterance.items()}
            # Where the original is absent, its copies are still of one person.
            said = text, speaker_of.setdefault(original, speaker), attributes_from(cells)
            channel = channel if piped.channel is None else piped.channel
            utterances.append(Utterance(_locate(file, folder), *said, start, end, channel, entry))
    unheard = [id_ for id_ in texts if id_ not in segments]
    skips.add_all("it has a text and no audio", len(unheard), unheard)
    own_ids = sum(speakers.get(id_) == id_ for id_ in segments)
    return Corpus.of(utterances, skips, utterances_as_speakers=own_ids)


def _read_map(path: Path, clean: Callable[[str], str] = tidy) -> dict[str, str]:
    entries: dict[str, str] = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        key, value, *_ = [*line.split(maxsplit=1), "", ""]
        key, value = tidy(key), clean(value)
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
    try:
        recording, start, end, *more = fields.split()
        if not (0 <= float(start) < 1e9 and float(end) < 1e9):
            raise ValueError
    except ValueError:
        raise UnusableUtterance("its segment needs a recording, a start and an end") from None
    channel = channel_number(more[0]) if more else None
    return recording, float(start), float(end) if float(end) >= 0 else None, channel


class Piped(NamedTuple):
    file: str
    channel: int | None = None


def read_pipe(command: str) -> Piped:
    """Finds the file that a command decodes, and refuses one that might change the speech."""
    command = re.sub(r"\s2> ?/dev/null", "", command)
    lexer = shlex.shlex(command, posix=True, punctuation_chars="|;&")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        stages = [list(words) for is_bar, words in groupby(lexer, "|".__eq__) if not is_bar]
        first, *later = (_decoded(PurePosixPath(stage[0]).name, stage[1:]) for stage in stages)
    except (ValueError, LookupError):
        raise UnusableUtterance(_NEVER_RUN) from None
    if first.file == "-" or any(stage.file != "-" for stage in later):
        raise UnusableUtterance(_NEVER_RUN)
    channels = (stage.channel for stage in (first, *later) if stage.channel is not None)
    return Piped(first.file, next(channels, None))


def _locate(source: str, folder: Path) -> Path:
    """A recipe's paths start from its root, which lies at or above its data directory."""
    candidates = [base / source for base in (folder, *folder.parents[:3])]
    return next((path for path in candidates if path.is_file()), folder.parent / source)


def _decoded(program: str, words: list[str]) -> Piped:
    """Raises ValueError or LookupError where one stage of a pipe does more than decode."""
    flags, valued = _PROGRAMS[program]
    operands, values = list[str](), {}
    rest = iter("-" if word in _STANDARD_STREAMS else word for word in words)
    for word in rest:
        # Before sox's input, a rate overrides the file's own, which changes the speed.
        if program == "sox" and not operands and re.match("-r|--rate", word):
            raise ValueError(word)
        if word == "-" or not word.startswith("-"):
            operands.append(word)
        elif re.fullmatch(valued, word):
            values[word] = next(rest, "")
        elif not re.fullmatch(flags, word):
            raise ValueError(word)
    if "-i" in values:
        operands.insert(0, values["-i"])
    file, output, *effects = operands if len(operands) > 1 else (*operands, "-")
    changes = dict(zip(effects[::2], effects[1::2], strict=True))
    channel = values.get("-c", "-") if program == "sph2pipe" else changes.get("remix", "-")
    is_plain = changes.keys() <= {"rate", "channels", "remix"} and words.count("-i") < 2
    if output != "-" or not is_plain or not re.fullmatch(r"-|[1-9]\d*", channel):
        raise ValueError(words)
    return Piped(file, None if channel == "-" else int(channel) - 1)


def read_lhotse(path: Path) -> Corpus:
    """Each supervision is an utterance, and its custom fields are attributes."""
    # lhotse only parses the file. Its loader would run a recording's command, or fetch its URL.
    try:
        import lhotse
    except ImportError as error:
        raise missing_extra("lhotse", "lhotse:FILE") from error
    utterances, skips, own_ids = [], Skips(), 0
    # lhotse checks no field's type, so a damaged cut can raise anything.
    parsing = partial(failing_as, "the cut is damaged", fault=UnusableUtterance)
    for number, entry in enumerate(_entries(path, lhotse), start=1):
        with skips.catching(f"{path}, cut {number}"), parsing():
            fields = json.loads(entry) if isinstance(entry, bytes) else entry
            if not isinstance(cut := lhotse.serialization.deserialize_item(fields), lhotse.cut.Cut):
                kind = type(cut).__name__
                raise UnusableUtterance(f"a {kind} is no cut: see `lhotse cut simple`")
            mixed = [track.cut for track in getattr(cut, "tracks", ())]
            if len(heard := [c for c in mixed if not isinstance(c, lhotse.cut.PaddingCut)]) == 1:
                (cut,) = heard
            if not cut.supervisions:
                skips.add(cut.id, "the cut has no supervision")
            for supervision in cut.supervisions:
                own_ids += supervision.speaker == supervision.id == supervision.recording_id
                with skips.catching(supervision.id), parsing():
                    utterances.append(_utterance(cut, supervision, path.parent))
    return Corpus.of(utterances, skips, utterances_as_speakers=own_ids)


def _entries(path: Path, lhotse: Any) -> Iterator[Any]:
    """Each cut's line, or its fields where the file is one list."""
    opened: Any = gzip.open if path.suffix == ".gz" else open
    with failing_as(f"{path} is not a file of lhotse cuts"), opened(path, "rb") as file:
        allowance = Allowance(path, math.inf)
        while block := file.read(2**20):
            allowance.take(len(block))
        file.seek(0)
        if ".jsonl" in path.suffixes:
            yield from filter(bytes.strip, iter(partial(file.readline, _LONGEST_LINE), b""))
        else:
            kind = "json" if ".json" in path.suffixes else "yaml"
            yield from getattr(lhotse.serialization, f"load_{kind}")(path)


def _utterance(cut: Any, supervision: Any, folder: Path) -> Utterance:
    if hasattr(cut, "tracks"):
        raise UnusableUtterance("the cut is a mix of several")
    if not cut.has_recording:
        raise UnusableUtterance("the cut has no recording")
    for change in cut.recording.transforms or ():
        if (change["name"] if isinstance(change, dict) else type(change).__name__) != "Resample":
            raise UnusableUtterance("the cut is augmented")
    if supervision.start < -_OVERHANG_SECONDS or supervision.end > cut.duration + _OVERHANG_SECONDS:
        raise UnusableUtterance("the cut holds only a part of its supervision")
    if not 0 < cut.start + supervision.end < math.inf:
        raise UnusableUtterance("the cut is damaged: its times are not seconds")
    text, speaker = (tidy(str(field or "")) for field in (supervision.text, supervision.speaker))
    if not (text and speaker):
        raise UnusableUtterance(f"the supervision has no {'speaker' if text else 'text'}")

    own = {"gender": supervision.gender, "language": supervision.language}
    fields = (cut.custom or {}) | (supervision.custom or {}) | {k: v for k, v in own.items() if v}
    cells = {column_name(k): str(v) for k, v in fields.items() if isinstance(v, str | int | float)}
    source, start = _source(cut, supervision), max(cut.start + supervision.start, 0.0)
    path, end = _locate(source.file, folder), start + supervision.duration
    return Utterance(path, text, speaker, attributes_from(cells), start, end, source.channel)


def _source(cut: Any, supervision: Any) -> Piped:
    """The file with the speaker's channels, and which of the file's that is, if just one."""
    from lhotse.utils import to_list

    channels = set(to_list(supervision.channel)) & set(to_list(cut.channel))
    sources = [source for source in cut.recording.sources if channels & set(source.channels)]
    if len(sources) != 1 or 1 < len(channels) < len(sources[0].channels):
        raise UnusableUtterance("its channels are not one, or all, of one file")
    (source,) = sources
    if source.type not in ("file", "command"):
        raise UnusableUtterance(f"its recording is not a file on this machine: {source.type}")
    piped = read_pipe(source.source) if source.type == "command" else Piped(source.source)
    if len(channels) < len(source.channels):
        return Piped(piped.file, source.channels.index(channels.pop()))
    return piped
