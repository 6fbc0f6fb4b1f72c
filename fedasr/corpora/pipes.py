"""The commands that Kaldi and lhotse give in place of a file. None is ever run.

Most only decode one file, so the file is read directly. Any other is refused, as it might change
the speech.
"""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fedasr.errors import UnusableUtterance

_NEVER_RUN = "its command does more than decode one file, and commands are never run"
_STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")


@dataclass(frozen=True)
class Piped:
    file: str
    channel: int | None = None


def read_pipe(command: str) -> Piped:
    """Raises `UnusableUtterance`."""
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
