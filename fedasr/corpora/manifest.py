"""Corpora that one table describes: a manifest, NeMo's included, or Common Voice."""

import math
import re
import unicodedata
from array import array
from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path, PureWindowsPath

from fedasr.corpora.headers import Header, Record
from fedasr.corpora.table_files import read_records
from fedasr.corpora.utterances import Corpus, Group, Utterance, Utterances, bucket
from fedasr.corpora.values import attributes_from, canonical, channel_number, checked_row, tidy
from fedasr.errors import UnusableUtterance
from fedasr.skips import Skips

MANIFEST_SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet", ".arrow")
_REQUIRED = ("path", "text", "speaker")
# Without a unit, from, to and length may mean something else.
_TIMES = {
    "start": "start|offset|begin|beg|[tx]min|from(?=.)",
    "end": "end|stop|finish|[tx]max|to(?=.)",
    "duration": "duration|dur|length(?=.)",
}
_IN_A_SECOND = {
    **dict.fromkeys(["ms", "msec", "msecs", "millis", "millisecond", "milliseconds"], 1000),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["ss.msec", "mm:ss", "hh:mm:ss", "hh:mm:ss.ms"], 1),  # As ELAN exports them.
    **{"cs": 100, "us": 10**6, "microseconds": 10**6, "ns": 10**9},
    **dict.fromkeys(["min", "minutes"], 1 / 60),
    **dict.fromkeys(["sample", "samples"], 0),  # As many as its file has.
    **dict.fromkeys(["frame", "frames"], math.nan),  # Not known.
}
_TIMED = "(segment|seg|utterance|utt|clip|chunk|speech|audio|time|t)"
_UNIT_NAME = "|".join(map(re.escape, _IN_A_SECOND))
_UNIT = rf"(?:[\W_]+|(?=ms|sec|sample))(?:in_)?({_UNIT_NAME})\W?"
_UNIT_FIRST = "(ms|samples?|frames?)_(?=start|beg|end|stop|offset)"
_COMMON_VOICE_ATTRIBUTES = ("gender", "age", "locale", "accent", "accents")
_UNITS = (100, 1000, 8000, 11_025, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000)
"""In a second: frames, milliseconds, or samples."""
_THOUSANDS = re.compile(r"(\d{1,3}([,. '])\d{3})((?!\2)[.,]\d+)")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:\.\d+)?)")

_Place = tuple[float, float | None, float | None, int | None]
"""Start, end, duration and channel."""


def read_manifests(
    tables: Sequence[tuple[Path, Mapping[str, str]]], columns: Mapping[str, str]
) -> Corpus:
    """Reads tables as one corpus. Each comes with the attributes that all its rows have."""
    skips, spellings = Skips(), _Spellings()
    parts, notes = [], []
    for path, shared in tables:
        rows = _Rows(Header(path, _REQUIRED, columns), skips, spellings)
        parts.append(rows.read(shared))
        channels = {channel for *_, channel in rows.places.values()} - {None}
        if channels and 0 not in channels:
            notes.append(f"The channels of {path.name} count from 0, so 1 is the second.")
    return Corpus(Utterances.joined(parts), list(skips), list(dict.fromkeys(notes)))


def read_commonvoice(location: Path) -> Corpus:
    """A folder with `validated.tsv` and `clips/`, or one of its TSVs."""
    table = location / "validated.tsv" if location.is_dir() else location
    rows = _CommonVoiceRows(Header(table, _REQUIRED, {}), Skips(), _Spellings())
    return Corpus(rows.read({}), list(rows.skips))


class _Spellings(dict[str, str]):
    """This keeps one spelling for each speaker, so that "Anna" and "anna" are not split apart."""

    def __missing__(self, cell: str) -> str:
        speaker = cell if cell.isascii() and cell.isalnum() else tidy(cell)
        # A column of numbers turns into floats where one of its cells is empty.
        speaker = re.sub(r"^(\d+)\.0$", r"\1", speaker) if speaker.endswith(".0") else speaker
        lower = unicodedata.normalize("NFKC", speaker if speaker.islower() else speaker.lower())
        self[cell] = self.setdefault(lower.rstrip("."), speaker)
        return self[cell]


class _Rows:
    """A table's rows, packed: Common Voice has over a million, and an audit takes a few."""

    _subfolder, _quoted = "", True

    def __init__(self, header: Header, skips: Skips, spellings: _Spellings) -> None:
        self._header, self.skips, self._spellings = header, skips, spellings
        self._folder = header.path.parent / self._subfolder
        self._packed, self._ends = bytearray(), array("Q", [0])
        """Each row's path, a line break, and its text."""
        self._lines, self._buckets = array("I"), array("H")
        self._group_of: list[Group] = []
        self.places: dict[int, _Place] = {}
        self._sliced: set[str] = set()

    def read(self, shared: Mapping[str, str]) -> Utterances:
        groups: dict[tuple[str, int], Group] = {}
        known: dict[tuple[object, ...], Mapping[str, str]] = {}
        names = None
        for record in read_records(self._header, quoted=self._quoted):
            cells = record.cells
            if record.names is not names:
                names, self._audio_column = record.names, record.audio_column
                required = itemgetter(*map(names.index, _REQUIRED))
                self._times = self._time_columns(names)
                columns = self._attribute_columns(names)
                labels, label_places = tuple(columns), [*map(names.index, columns.values())]
            path, text, speaker = found = [cell.strip() for cell in required(cells)]
            try:
                if not (path and text and speaker):
                    empty = [name for name, cell in zip(_REQUIRED, found, strict=True) if not cell]
                    raise UnusableUtterance(f"line {record.line} has no {' and no '.join(empty)}")
                text, speaker = checked_row(text, speaker)
                if self._times or "channel" in names:
                    self._note_place(self._file(path), record)
            except UnusableUtterance as error:
                self.skips.add(path or self._header.path, str(error))
                continue
            values = [cells[place] for place in label_places]
            if (attributes := known.get(key := (labels, *values))) is None:
                written = dict(zip(labels, values, strict=True))
                attributes = known[key] = attributes_from({**shared, **written})
            speaker, path, row = self._spellings[speaker], self._file(path), len(self._lines)
            if (group := groups.get((speaker, id(attributes)))) is None:
                group = groups[speaker, id(attributes)] = Group(speaker, attributes, array("I"))
            group.rows.append(row)  # type: ignore[attr-defined]
            self._group_of.append(group)
            self._lines.append(record.line)
            self._buckets.append(bucket(speaker, path.rpartition("/")[2]))
            self._packed += f"{path}\n{text}".encode(errors="surrogatepass")
            self._ends.append(len(self._packed))
        if self._lines and not self._build(0).path.exists() and (self._folder / "clips").is_dir():
            beside, self._folder = self._folder, self._folder / "clips"
            if not self._build(0).path.exists():
                self._folder = beside
        return Utterances(list(groups.values()), self._build, self._buckets)

    def _time_columns(self, names: Sequence[str]) -> dict[str, tuple[str, float]]:
        """Finds titles such as offset, end_ms and Start time (s), each with its unit."""
        found, mapped, titles = {}, self._header.columns, _TIMES
        stems = {name.partition("_")[0] for name in names}
        if {"onset", "offset"} <= stems:
            titles = _TIMES | {"start": "onset", "end": "offset"}
        elif stems & {"end", "stop", "duration"} and not stems & {"start", "begin"}:
            titles = _TIMES | {"start": f"{_TIMES['start']}|onset"}
        for ours, words in titles.items():
            usual = rf"({_TIMED}_?)?({words})([_.]?time(stamp)?|_offset|_ts)?({_UNIT})?"
            usual += rf"|{_UNIT_FIRST}({words})"
            if fitting := [n for n in names if re.fullmatch(ours if ours in mapped else usual, n)]:
                name = min(fitting, key=len)
                title = mapped.get(name, name)
                unit = re.search(f"{_UNIT}$", title) or re.match(_UNIT_FIRST, title)
                found[ours] = name, _IN_A_SECOND[unit[1]] if unit else 1
        return found

    def _attribute_columns(self, names: Sequence[str]) -> dict[str, str]:
        times = [
            n for ours, (n, _) in self._times.items() if ours == "end" or "start" in self._times
        ]
        return {name: name for name in names if name and name not in (*_REQUIRED, *times)}

    def _file(self, cell: str) -> str:
        return cell.replace("\\", "/").replace("\n", " ").replace("\0", " ")

    def _build(self, row: int) -> Utterance:
        packed = self._packed[self._ends[row] : self._ends[row + 1]]
        file, _, text = packed.decode(errors="surrogatepass").partition("\n")
        on_a_drive = file[1:2] == ":" and PureWindowsPath(file).drive
        path, group = Path(file) if on_a_drive else self._folder / file, self._group_of[row]
        start, end, duration, channel = self.places.get(row, (0.0, None, None, None))
        # Without any start, a duration only describes its file.
        if end is None and duration and file in self._sliced:
            end = start + duration
        entry = self._lines[row] - 1 if self._audio_column else None, self._audio_column
        said = tidy(text), group.speaker, group.attributes
        return Utterance(path, *said, start, end, channel, *entry, may_be_whole=end is not None)

    def _time(self, ours: str, file: str, cells: Mapping[str, str], line: int) -> float | None:
        name, in_a_second = self._times.get(ours, (ours, 1))
        cell = canonical(ours, cells.get(name, ""))
        if cell in ("", "nan") or (ours == "end" and cell in ("-1", "-1.0")):
            return None
        if in_a_second != 1 and re.fullmatch(r"\s*[1-9]\d?\d?\.\d{3}\s*", cells[name]):
            raise UnusableUtterance(f"a point may mark thousands: line {line}: write 2500 or 2.5")
        value = _seconds(cell, in_a_second or _sample_rate(self._folder / file))
        if value is None and (ours != "duration" or "start" in self._times):
            raise UnusableUtterance(
                f"a time cannot be read: line {line}: the {name} {cell!r} should be as "
                f"in 12.5 or 1:02:03. If the column means something else: --columns {ours}="
            )
        return value

    def _note_place(self, file: str, record: Record) -> None:
        cells = dict(zip(record.names, record.cells, strict=True))
        first, last, length = (self._time(ours, file, cells, record.line) for ours in _TIMES)
        if first is None and last is not None and ("start" in self._times or self._sliced):
            raise UnusableUtterance(f"line {record.line} has an end and no start")
        if first is not None and last and length:
            # SpeechBrain counts start and stop in samples, beside a duration in seconds.
            units = (u for u in _UNITS if math.isclose((last - first) / length, u, rel_tol=0.02))
            unit = next(units, 1)
            first, last = first / unit, last / unit
        if "start" in self._times:
            self._sliced.add(file)
        channel = channel_number(cells.get("channel", ""))
        self.places[len(self._lines)] = first or 0.0, last, length, channel


class _CommonVoiceRows(_Rows):
    # Its sentences hold bare quotation marks, which are text and not CSV quoting.
    _subfolder, _quoted = "clips", False

    def _attribute_columns(self, names: Sequence[str]) -> dict[str, str]:
        """The accent's column was renamed between releases."""
        return {name.removesuffix("s"): name for name in _COMMON_VOICE_ATTRIBUTES if name in names}

    def _file(self, cell: str) -> str:
        """The first release left out the extension."""
        return cell if "." in cell else f"{cell}.mp3"


def _sample_rate(path: Path) -> int:
    from fedasr.corpora.audio_decoding import open_decoder

    with open_decoder(path) as decoder:
        return decoder.rate


def _seconds(cell: str, in_a_second: float) -> float | None:
    """A lone comma is a decimal one, but for units so small that it marks thousands."""
    if cell.endswith("ms"):
        cell, in_a_second = cell.removesuffix("ms").strip(), 1000
    if grouped := _THOUSANDS.fullmatch(cell):
        cell = re.sub(r"\D", "", grouped[1]) + grouped[3]
    elif in_a_second > 1:
        cell = re.sub(r"[, '](?=\d{3}\b)", "", cell)
    cell = cell.replace(",", ".")
    if clock := _CLOCK.fullmatch(cell):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    try:
        value = float(cell.removesuffix("s")) / in_a_second
    except ValueError:
        return None
    return value if 0 <= value < 1e9 else None
