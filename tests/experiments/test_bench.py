import io
import pkgutil
import subprocess
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import psutil
import pytest
import torch
from flwr.supercore.object_ref import validate

import fedasr
from experiments.bench import benchmark, stock
from experiments.bench.benchmark import peak_memory
from fedasr.plugins import ROOT
from server.federation.runtime import Status
from server.federation.uploads import TRAINING
from tests import speech
from tests.grid import DirectGrid


@pytest.mark.parametrize("reference", stock.COMPONENTS.values())
def test_flower_finds_the_benchmarks_apps(reference):
    assert validate(reference, project_dir=ROOT) == (True, None)


def test_a_turn_is_timed_from_the_end_of_its_first_update(monkeypatch):
    clock = SimpleNamespace(perf_counter=iter([100, 102, 106]).__next__)
    monkeypatch.setattr(benchmark, "time", clock)
    watch = benchmark.Stopwatch()
    watch.steps_an_update = 2
    for done in range(7):
        watch(done, 6, TRAINING)
        watch(done, 6, "fitting")
    assert watch.pace() == 3


def test_each_contender_trains_on_every_clip(
    shallow_models, manifest, run, tmp_path, monkeypatch, no_figures, quick_loading
):
    """All in this process, where Flower's nodes are function calls."""
    passes, seconds, backward = [], {}, torch.Tensor.backward

    def run_app(components, run_config, federation, progress):
        server, client = (pkgutil.resolve_name(components[a]) for a in ("serverapp", "clientapp"))
        monkeypatch.setattr(Status, "publish", lambda s: progress(s.done, s.due, s.stage))
        grid = DirectGrid(client, federation.nodes, run_config)
        server(grid, grid.contexts[1])

    def run_module(name, config, store):
        monkeypatch.setenv("FEDASR_CACHE", str(store))
        passes.clear()
        with redirect_stdout(io.StringIO()) as output:
            benchmark.main(name, fedasr.AuditConfig.model_validate_json(config.model_dump_json()))
        assert len(passes) >= 4, name
        seconds[name] = float(output.getvalue())
        return output.getvalue(), 2e9

    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: passes.append(backward(loss)))
    monkeypatch.setattr(benchmark, "run_app", run_app)
    monkeypatch.setattr(benchmark, "_run", run_module)
    options = {"corpus": manifest, "model": shallow_models["wav2vec2"], "out": tmp_path / "out"}
    done = run("bench", clips=4, passes=1, threads=1, **options)
    assert done.code == 0, done.text
    assert seconds.keys() >= benchmark.METHODS.keys()
    rows = speech.read_rows(tmp_path / "out/bench.csv")
    for row, column, yardstick in [
        (benchmark.FLOWER, "x bare", benchmark.BARE),
        (benchmark.LOCAL, "x stock", benchmark.STOCK),
    ]:
        (ratio,) = (float(cells[column]) for cells in rows if row in cells.values())
        assert ratio == pytest.approx(seconds[row] / seconds[yardstick])
    for file, start in benchmark._FILES.items():
        assert (tmp_path / "out" / file).read_text().startswith(start)


def test_a_users_own_file_is_not_replaced(run, tmp_path):
    (mine := tmp_path / "bench.csv").write_text("path,text")
    done = run("bench", out=tmp_path)
    assert (done.code, mine.read_text()) == (2, "path,text")
    assert "will not replace it" in done.text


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
