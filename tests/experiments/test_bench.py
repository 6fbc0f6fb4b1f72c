import subprocess
import sys

import psutil
import pytest
from flwr.supercore.object_ref import validate

from experiments.bench import contenders, stock
from experiments.bench import run as bench
from experiments.bench.memory import peak_memory
from fedasr.imports import ROOT
from tests import speech


@pytest.mark.parametrize("reference", stock.COMPONENTS.values())
def test_flower_finds_the_stock_app(reference):
    assert validate(reference, project_dir=ROOT) == (True, None)


def test_every_contender_gets_a_row(models, manifest, run, tmp_path, monkeypatch, capsys):
    """Those without Flower really run, in this process."""

    def take_turn(contender, config, store):
        if "flower" in contender.lower():
            return 2.0, 3 * 10**9
        contenders.main(contender, config)
        return float(capsys.readouterr().out.split()[-1]), 10**9

    monkeypatch.setattr(bench, "_take_turn", take_turn)
    options = {"corpus": manifest, "model": models["wav2vec2"], "out": tmp_path / "out"}
    assert run("bench", clips=4, passes=1, **options).code == 0
    rows = {row["Contender"]: row for row in speech.read_rows(tmp_path / "out/bench.csv")}
    assert list(rows) == list(contenders.CONTENDERS)
    assert float(rows[contenders.BARE]["x bare"]) == float(rows["flower engine"]["x stock"]) == 1
    assert float(rows["flower engine"]["Peak GB"]) == 3


def test_peak_memory_counts_a_child_of_a_child(monkeypatch):
    """The grandchild holds its memory until it has been seen."""
    holder = "block = b'x' * 200_000_000; open(0).read()"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {holder!r}])"
    with subprocess.Popen([sys.executable, "-c", parent], stdin=subprocess.PIPE) as process:
        read = psutil.Process.memory_full_info

        def read_and_release(member):
            if (usage := read(member)).uss > 150_000_000:
                process.stdin.close()
            return usage

        monkeypatch.setattr(psutil.Process, "memory_full_info", read_and_release)
        assert 150_000_000 < peak_memory(process) < 300_000_000
