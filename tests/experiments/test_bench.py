import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from flwr.supercore.object_ref import validate

import fedasr
from experiments.bench import benchmark, stock, turns
from experiments.bench.benchmark import peak_memory
from fedasr.imports import ROOT
from tests import speech


@pytest.mark.parametrize("reference", stock.COMPONENTS.values())
def test_flower_finds_the_stock_app(reference):
    assert validate(reference, project_dir=ROOT) == (True, None)


@pytest.mark.parametrize("method", [turns.BARE, turns.SCRIPT, "local engine"])
def test_a_turn_is_timed_from_the_end_of_its_first_update(method, options, monkeypatch, capsys):
    """On a clock by which the first update takes 100 s and each other one 2 s."""
    work, done = turns.METHODS[method], [0]

    def clocked(config, tick):
        work(config, lambda count, due, *_: done.append(count) or tick(count, due))

    monkeypatch.setitem(turns.METHODS, method, clocked)
    clock = SimpleNamespace(perf_counter=lambda: done[-1] and 98 + 2 * done[-1])
    monkeypatch.setattr(turns, "time", clock)
    turns.main(method, fedasr.AuditConfig(**options))
    assert (float(capsys.readouterr().out), done[-1]) == (2, 24)


def test_the_table_sets_medians_against_each_other(models, manifest, run, tmp_path, monkeypatch):
    seconds = {method: [n, 9 * n, 2 * n] for n, method in enumerate(turns.METHODS, start=1)}
    monkeypatch.setattr(benchmark, "_take_turn", lambda method, *_: (seconds[method].pop(), 1e9))
    options = {"corpus": manifest, "model": models["wav2vec2"], "out": tmp_path / "out"}
    assert run("bench", clips=4, passes=3, **options).code == 0
    last = speech.read_rows(tmp_path / "out/bench.csv")[-1]
    assert (last["Contender"], last["Range"]) == ("flower engine", "5.00-45.00")
    assert [float(last[f"x {other}"]) for other in ("bare", "script", "stock")] == [5, 2.5, 1.25]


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
