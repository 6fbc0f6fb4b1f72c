"""The Speech Accent Archive (Weinberger, George Mason University), in its Kaggle layout.

Each speaker reads one passage. `speakers_all.csv` describes them, `reading-passage.txt` is the
text, and `recordings/` has one file for each.
"""

from collections import defaultdict
from pathlib import Path

from fedasr.corpora.table_files import read_table, read_text
from fedasr.corpora.utterances import Corpus, Utterance, audio_files
from fedasr.corpora.values import attributes_from, tidy
from fedasr.errors import Skipped, counted


def read_saa(root: Path) -> Corpus:
    rows = read_table(root / "speakers_all.csv", ["filename", "native_language", "sex", "age"])
    passage = tidy(read_text(root / "reading-passage.txt"))
    described = defaultdict(list)
    for row in rows:
        if row.cells.get("file_missing?", "").lower() != "true":
            described[row.cells["filename"].lower()].append(_attributes(row.cells))

    recordings = {path.stem.lower(): path for path in audio_files(root)}
    utterances, skipped = [], []
    for name, path in recordings.items():
        if not (candidates := described.get(name)):
            skipped.append(Skipped(str(path), "speakers_all.csv has no row for it"))
        elif any(candidate != candidates[0] for candidate in candidates):
            skipped.append(Skipped(str(path), "speakers_all.csv gives it to different speakers"))
        elif candidates[0].get("age") == "0":
            skipped.append(Skipped(str(path), "a synthesized voice"))
        else:
            utterances.append(Utterance(path, passage, name, candidates[0]))
    absent = len(described.keys() - recordings.keys())
    note = f"No recording for {counted(absent, 'speaker')} of speakers_all.csv."
    return Corpus(utterances, skipped, [note] if absent else [])


def _attributes(cells: dict[str, str]) -> dict[str, str]:
    kept = {name: cells.get(name, "") for name in ("age", "native_language", "country")}
    attributes = attributes_from({**kept, "gender": cells["sex"]})
    if language := attributes.get("native_language"):
        attributes["accent"] = "native" if language == "english" else "non-native"
    return attributes
