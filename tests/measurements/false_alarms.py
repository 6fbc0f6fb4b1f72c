"""How often each question leaks on pure noise: `python -m tests.measurements.false_alarms [N]`."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from fedasr.report.tables import Table
from tests import made_up

SPEAKERS = {"gender": 24, "speaker": 32, "text": 24, "audio": 8}


def verdicts(question, defense, seeds, folder, speakers=None, leak=0):
    terms = {"leak": leak, "folder": folder, **made_up.DEFENSES[defense]}
    return [
        made_up.answer(
            *made_up.simulated(question, speakers or SPEAKERS[question], seed, **terms), question
        ).result.verdict
        for seed in seeds
    ]


def main(trials):
    rows = [[question] for question in SPEAKERS]
    with tempfile.TemporaryDirectory() as folder:
        for row in rows:
            for number, defense in enumerate(made_up.DEFENSES):
                seeds = range(number * trials, (number + 1) * trials)
                alarms = np.equal(verdicts(row[0], defense, seeds, Path(folder)), "leaks")
                row.append(f"{alarms.mean():.1%}")
    print(Table(["Question", *made_up.DEFENSES], rows).to_markdown())


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
