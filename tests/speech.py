"""Generated voices, and corpora of them in each layout."""

import csv
import re
from itertools import permutations, product

import numpy as np
import soundfile

from fedasr.storage.digests import derive_seed

PITCHES = {"female": 900, "male": 120}
_WORDS = ("red", "green", "blue", "gray", "pink", "gold", "tan", "teal")


def voice(name, pitch=200, seconds=0.6, rate=16_000):
    rng = np.random.default_rng(derive_seed(str(name)))
    time = np.arange(round(seconds * rate)) / rate
    tone = sum(np.sin(2 * np.pi * pitch * rng.uniform(0.97, 1.03) * k * time) / k for k in (1, 2))
    return (0.3 * tone + 0.02 * rng.standard_normal(len(time))).astype(np.float32)


def write_voice(path, pitch=200, seconds=0.6, rate=16_000):
    path.parent.mkdir(parents=True, exist_ok=True)
    # The numbers of pytest's folders change from run to run, and the speech must not.
    name = re.sub(r".*/pytest-\d+/(?:popen-gw\d+/)?([^/]*?)\d*/", r"\1/", path.as_posix())
    soundfile.write(path, voice(name, pitch, seconds, rate), rate)
    return path


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_workbook(path, rows, finish=lambda sheet: None):
    import openpyxl

    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    finish(book.active)
    book.save(path)
    return path


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_manifest(folder, speakers=24, utterances=1, prefix="speaker"):
    """Gender sets the pitch. The coin shows in the text, and the die nowhere."""
    rows = []
    for number, take in product(range(speakers), range(utterances)):
        gender, speaker = list(PITCHES)[number % 2], f"{prefix}{number}"
        path = folder / "audio" / f"{gender}-{speaker}-{take}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, voice(path.name, PITCHES[gender]), 16_000)
        rows.append(
            {
                "path": f"audio/{path.name}",
                "text": f"{_WORDS[number // 2 % 8]} {_WORDS[(number // 16 + 3 * take) % 8]}",
                "speaker": speaker,
                "gender": gender,
                "coin": ("heads", "tails")[number // 2 % 2],
                "die": ("odd", "even")[derive_seed("throw", number) % 2],
            }
        )
    return write_table(folder / "manifest.csv", rows)


def write_pairs(folder, speakers=24, pitch_of=lambda number: 150 + 130 * number):
    """Each speaker has a pitch of their own, and two texts that nobody else says."""
    rows, texts = [], [" ".join(words) for words in permutations(_WORDS, 2)]
    for number, take in product(range(speakers), range(2)):
        pitch, seconds = pitch_of(number), 0.8 + (number * 7 + take * 3) % 5 / 10
        rows.append(
            {
                "path": write_voice(folder / f"{number}-{take}.wav", pitch, seconds),
                "text": texts[(number + 29 * take) % len(texts)],
                "speaker": f"speaker{number}",
                "gender": ("male", "female")[2 * number >= speakers],
            }
        )
    return write_table(folder / "manifest.csv", rows)


def write_saa(folder, groups):
    """`groups` counts speakers by language, sex and age."""
    rows = []
    for (language, sex, age), count in groups.items():
        for _ in range(count):
            name = f"{language}{len(rows)}"
            write_voice(folder / "recordings" / f"{name}.wav", PITCHES.get(sex, 200), seconds=0.3)
            rows.append({"age": age, "filename": name, "native_language": language, "sex": sex})
    write_table(folder / "speakers_all.csv", rows)
    (folder / "reading-passage.txt").write_bytes(b"Please  call.\r\n")
    return folder


def write_ravdess(folder, actors=24, emotions=(2, 3, 4, 5, 6)):
    for actor, emotion in product(range(1, actors + 1), emotions):
        name = f"03-01-0{emotion}-01-01-01-{actor:02}.wav"
        write_voice(folder / f"Actor_{actor:02}" / name, 100 * emotion, seconds=0.8)
    return folder


def write_torgo(folder, utterances):
    for speaker in [
        "F01",
        "F03",
        "F04",
        "M01",
        "M02",
        "M03",
        "M04",
        "M05",
        "FC01",
        "FC02",
        "FC03",
        "MC01",
        "MC02",
        "MC03",
        "MC04",
    ]:
        session = folder / speaker.rstrip("0123456789") / speaker / "Session2"
        (session / "prompts").mkdir(parents=True)
        for number in range(utterances):
            write_voice(session / "wav_arrayMic" / f"{number:04}.wav", seconds=0.3 + number / 100)
            (session / "prompts" / f"{number:04}.txt").write_text(_WORDS[number % 8])
    return folder
