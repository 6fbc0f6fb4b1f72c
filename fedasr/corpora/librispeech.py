"""LibriSpeech (Panayotov, Chen, Povey and Khudanpur, ICASSP 2015): read audiobooks.

The layout is `<subset>/<reader>/<chapter>/`, with a recording for each line of the chapter's
`.trans.txt`. `SPEAKERS.TXT`, beside the subsets, gives each reader's sex.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from fedasr.corpora.table_files import read_text
from fedasr.corpora.utterances import Corpus, Utterance, audio_files
from fedasr.corpora.values import attributes_from, tidy
from fedasr.errors import InputError, Skipped


def read_librispeech(root: Path) -> Corpus:
    """The corpus's folder, or one of its subsets'."""
    chapters = sorted(path for path in root.rglob("*.trans.txt") if not path.name.startswith("."))
    if not chapters:
        raise InputError(f"{root} has no .trans.txt file at any depth, as LibriSpeech would.")
    recordings = {(path.parent, path.stem): path for path in audio_files(root)}
    readers_at, utterances, notes = cache(_readers), [], set()
    for chapter in chapters:
        tables = (folder / "SPEAKERS.TXT" for folder in chapter.parents[:4])
        table = next(filter(Path.is_file, tables), None)
        if table is None:
            notes.add("There is no SPEAKERS.TXT beside the subsets, so gender is not known.")
        for line in filter(None, map(tidy, read_text(chapter).splitlines())):
            id_, _, text = line.partition(" ")
            reader = id_.partition("-")[0]
            path = recordings.pop((chapter.parent, id_), chapter.with_name(f"{id_}.flac"))
            attributes = readers_at(table).get(reader, {}) if table else {}
            utterances.append(Utterance(path, text, reader, attributes))
    skipped = [Skipped(str(path), "it has no transcript") for path in recordings.values()]
    return Corpus(utterances, skipped, sorted(notes))


def _readers(table: Path) -> dict[str, Mapping[str, str]]:
    """Its lines read ID | SEX | SUBSET | MINUTES | NAME, and a name may hold a bar."""
    lines = (line.split("|") for line in read_text(table).splitlines() if not line.startswith(";"))
    return {
        cells[0].strip(): attributes_from({"gender": cells[1], "subset": cells[2]})
        for cells in lines
        if len(cells) > 2
    }
