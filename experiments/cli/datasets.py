"""Getting the paper's corpora, and a look at any corpus."""

import zipfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pooch

from fedasr.corpora.audio import read_audio
from fedasr.corpora.utterances import Corpus
from fedasr.errors import AuditError, InputError, Skipped, first_line
from fedasr.planning.speaker_ids import check_ids
from fedasr.report.tables import Cell, Table
from fedasr.skips import Skips, described
from fedasr.storage.files import check_writable

_VALUES_SHOWN = 12
RAVDESS_URL = "https://zenodo.org/records/1188976/files/Audio_Speech_Actors_01-24.zip"
RAVDESS_CHECKSUM = "md5:bc696df654c87fed845eb13823edef8a"
HOW_TO_GET = """\
RAVDESS (Livingstone and Russo, 2018), CC BY-NC-SA 4.0, 199 MiB:
    fedasr data ravdess --download DIR        then use ravdess:DIR

Speech Accent Archive (Weinberger, George Mason University), CC BY-NC-SA 2.0:
    Download "Speech Accent Archive" from Kaggle, which takes an account, and unpack it so that
    DIR holds speakers_all.csv, reading-passage.txt and recordings/. Then use saa:DIR

TORGO (Rudzicz, Namasivayam and Wolff, 2012), for academic use, not to be redistributed:
    Get F, FC, M and MC from its page at the University of Toronto, under the terms given there,
    and unpack them into one folder. Then use torgo:DIR

`fedasr data CORPUS` summarizes a corpus."""


def download(url: str, folder: Path) -> int:
    """Fetches, checks and unpacks RAVDESS. Returns how many files it held."""
    check_writable(folder, "The corpus")
    pooch.get_logger().setLevel("WARNING")
    try:
        # pooch names the archive by its address, so it takes the place of no file of the user's.
        path = pooch.retrieve(url, RAVDESS_CHECKSUM, path=folder, progressbar=True)
    except (OSError, ValueError) as error:
        raise AuditError(f"{url} could not be fetched: {first_line(error)}") from error
    with zipfile.ZipFile(path) as archive:
        names = [member.filename for member in archive.infolist() if not member.is_dir()]
        for name in names:
            # A file that a stopped download left is the beginning of the whole one.
            own = folder / name
            if own.is_file() and not archive.read(name).startswith(own.read_bytes()):
                raise InputError(f"{own} is not the corpus's. Download into another folder.")
        archive.extractall(folder)
    return len(names)


def summarize(corpus: Corpus) -> tuple[Table, list[Skipped]]:
    """Speakers and durations for each value of each attribute. Decodes every recording."""
    check_ids(corpus)
    groups: dict[tuple[str, str], list[tuple[str, float]]] = defaultdict(list)
    skips = Skips(corpus.skipped)
    for utterance in corpus.utterances:
        with skips.catching(utterance.name):
            seconds = read_audio(utterance).recording.seconds
            for group in [("all", ""), *utterance.attributes.items()]:
                groups[group].append((utterance.speaker, seconds))

    if not groups:
        raise InputError("No utterance of the corpus can be used.", *described(skips))
    rows: list[list[Cell]] = []
    for attribute in dict.fromkeys(["all", *corpus.utterances.columns]):
        sizes = Counter({v: len(dict(g)) for (a, v), g in sorted(groups.items()) if a == attribute})
        for value, speakers in sizes.most_common(_VALUES_SHOWN):
            durations = [seconds for _, seconds in groups[attribute, value]]
            spread = (f"{s:.1f}" for s in np.quantile(durations, [0, 0.5, 1]))
            rows.append([attribute, value, speakers, len(durations), " / ".join(spread)])
        if len(sizes) > _VALUES_SHOWN:
            rows.append([attribute, f"and {len(sizes) - _VALUES_SHOWN} more", "", "", ""])
    header = ["Attribute", "Value", "Speakers", "Utterances", "Seconds: least / median / most"]
    return Table(header, rows), list(skips)
