import json
import pkgutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from flwr.supercore.object_ref import validate

import fedasr
from experiments.bench import benchmark, stock, stopwatch, turns
from experiments.bench.benchmark import peak_memory
from fedasr.plugins.packages import ROOT
from tests import speech


@pytest.mark.parametrize("reference", [*stock.COMPONENTS.values(), turns.TIMED_SERVER])
def test_flower_finds_the_benchmarks_apps(reference):
    assert validate(reference, project_dir=ROOT) == (True, None)


@pytest.mark.parametrize(
    ("method", "trainer"),
    [
        (turns.BARE, "experiments.bench.stock.bare_pass"),
        (turns.SCRIPT, "experiments.bench.stock.plain_update"),
        (turns.PRIVATE, "clients.client.train"),
    ],
)
def test_a_turn_is_timed_from_the_end_of_its_first_update(
    method, trainer, options, monkeypatch, capsys, no_figures
):
    """On a clock by which the first training takes 100 s and each other one 2 s."""
    work, done = pkgutil.resolve_name(trainer), []
    monkeypatch.setattr(trainer, lambda *args: done.append(1) or work(*args))
    clock = dict.fromkeys(
        ["perf_counter", "thread_time", "process_time"], lambda: 98 + 2 * len(done)
    )
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(**clock))
    turns.main(method, fedasr.AuditConfig(**options, max_per_class=3))
    assert json.loads(capsys.readouterr().out)[method] == 2


def test_the_tables_set_medians_against_each_other(models, manifest, run, tmp_path, monkeypatch):
    names = [*turns.METHODS, *turns.WHOLE.values()]
    seconds = {name: [n, 9 * n, 2 * n] for n, name in enumerate(names, start=1)}

    def take_turn(method, *_):
        return {row: seconds[row].pop() for row in (method, turns.WHOLE.get(method)) if row}, 1e9

    monkeypatch.setattr(benchmark, "_take_turn", take_turn)
    monkeypatch.setattr(benchmark, "_repeat", lambda *_: 4.0)
    options = {"corpus": manifest, "model": models["wav2vec2"], "out": tmp_path / "out"}
    assert run("bench", clips=4, passes=3, **options).code == 0
    last = speech.read_rows(tmp_path / "out/bench.csv")[-1]
    assert (last["Contender"], last["Range"]) == ("flower engine", "7.00-63.00")
    assert [float(last[f"x {other}"]) for other in ("bare", "script", "stock")] == [7, 3.5, 7 / 6]
    audits = speech.read_rows(tmp_path / "out/audits.csv")
    assert [float(row["x undefended"]) for row in audits] == [1, 9 / 8, 1 / 4]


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
