"""What a Common Voice table of a million rows adds to an audit of ten of its clips.

python -m tests.measurements.large_table MODEL
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fedasr.corpora.reading import DEMO, read_corpus

_AUDITED, _ROWS = 10, 1_000_000
_HEADER = "client_id\tpath\tsentence_id\tsentence\tup_votes\tage\tgender\taccents\tlocale\n"


def write_table(folder: Path, rows: int) -> None:
    """Ten rows have a gender. The others are as long as real ones, and ten share a speaker."""
    (folder / "clips").mkdir(parents=True)
    with (folder / "validated.tsv").open("w", encoding="utf-8") as table:
        table.write(_HEADER)
        for voice in read_corpus(DEMO).utterances[:_AUDITED]:
            shutil.copy(voice.path, folder / "clips")
            gender = voice.attributes["gender"]
            table.write(
                f"{voice.speaker}\t{voice.path.name}\t\t{voice.text}\t2\t\t{gender}\t\ten\n"
            )
        for row in range(_AUDITED, rows):
            speaker = hashlib.sha512(str(row // 10).encode()).hexdigest()
            text = f"This is sentence number {row}, which is of the usual length."
            table.write(f"{speaker}\tcommon_voice_en_{row}.mp3\t{row:064x}\t{text}\t2\t\t\t\ten\n")


def measure(rows: int, model: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        write_table(corpus := Path(scratch, "corpus"), rows)
        out = Path(scratch, "out")
        words = ["--corpus", f"commonvoice:{corpus}", "--attribute", "gender", "--model", model]
        audit = subprocess.Popen(
            [sys.executable, "-m", "fedasr", "audit", *words, "--engine", "local", "--out", out],
            env=os.environ | {"FEDASR_CACHE": str(Path(scratch, "cache"))},
            stdout=subprocess.DEVNULL,
        )
        _, status, used = os.wait4(audit.pid, 0)
        if status:
            sys.exit("The audit failed.")
        peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return (
            f"{rows:,} rows: {used.ru_utime + used.ru_stime:.0f} CPU-seconds, {peak / 1e9:.2f} GB, "
            f"a report of {(out / 'report.html').stat().st_size / 1e3:.0f} kB"
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for size in (_AUDITED, _ROWS):
        print(measure(size, sys.argv[1]))
