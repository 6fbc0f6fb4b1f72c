"""Mozilla Common Voice: a folder with `validated.tsv` and `clips/`, or one of its TSVs."""

from pathlib import Path

from fedasr.corpora.records import Corpus, Utterance
from fedasr.corpora.tables import read_table
from fedasr.corpora.values import attributes_from, tidy


def read_commonvoice(location: Path) -> Corpus:
    table = location / "validated.tsv" if location.is_dir() else location
    utterances = []
    # Its sentences hold bare quotation marks, which are text and not CSV quoting.
    for row in read_table(table, ["client_id", "path", "sentence"], quoted=False):
        cells = {name: row.cells.get(name, "") for name in ("gender", "age", "locale")}
        # The column was renamed between releases.
        cells["accent"] = row.cells.get("accents") or row.cells.get("accent", "")
        clip = table.parent / "clips" / row.cells["path"]
        utterances.append(
            Utterance(
                path=clip if clip.suffix else clip.with_suffix(".mp3"),
                text=tidy(row.cells["sentence"]),
                speaker=row.cells["client_id"],
                attributes=attributes_from(cells),
            )
        )
    return Corpus(utterances)
