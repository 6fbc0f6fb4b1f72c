import subprocess
import sys
import time

import numpy as np
import soundfile

from fedasr.corpora.demo import read_demo


def test_the_lengths_of_the_demos_pairs_tell_nothing_about_their_speakers():
    utterances = read_demo(in_pairs=True).utterances
    seconds = np.array([soundfile.info(each.path).duration for each in utterances])
    assert (len({each.text for each in utterances}), seconds.sum() > 100) == (48, True)
    assert abs(np.corrcoef(seconds[::2], seconds[1::2])[0, 1]) < 0.15
    for attribute in ("gender", "accent"):
        labels = np.unique([u.attributes[attribute] for u in utterances], return_inverse=True)[1]
        assert abs(np.corrcoef(seconds, labels)[0, 1]) < 0.15


def test_the_voices_are_the_same_whenever_they_are_made(tmp_path, monkeypatch):
    script, made = "from fedasr.corpora.demo import read_demo; read_demo(True)", []
    for name in ("first", "second"):
        monkeypatch.setenv("FEDASR_CACHE", str(tmp_path / name))
        subprocess.run([sys.executable, "-c", script], check=True)
        made.append([hash(path.read_bytes()) for path in sorted((tmp_path / name).rglob("*.wav"))])
        # The synthesizer's own seed changes once a second.
        time.sleep(1)
    assert (len(made[0]), made[0]) == (48, made[1])
