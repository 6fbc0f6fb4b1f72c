"""Real SuperLinks, SuperNodes and Ray, all on loopback."""

import io
import json
import os
import shutil
import signal
import socket
import sys
import threading
import zipfile
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
from flwr.cli.build import build_fab_from_disk

import fedasr
from experiments.launcher import supervisor
from fedasr.plugins import ROOT
from tests import speech
from tests.conftest import EXAMPLES
from tests.processes import PATIENCE, alive, services, start_fedasr, wait_for

ONE_THREAD = "client-resources-num-cpus=1 init-args-num-cpus=1"
# The head has no CPU, so whatever trains does so on the worker.
CLUSTER = """
import pathlib, signal
from ray.cluster_utils import Cluster

cluster = Cluster()
for cpus in (0, 1):
    cluster.add_node(num_cpus=cpus, object_store_memory=10**8, include_dashboard=False)
pathlib.Path("address").write_text(cluster.address)
signal.pause()
"""


def predictions(folder):
    return speech.read_rows(Path(folder, "predictions.csv"))


@pytest.fixture
def by_local_engine(options, tmp_path, monkeypatch):
    def audit(**changes):
        with monkeypatch.context() as patch:
            patch.setenv("FEDASR_CACHE", str(tmp_path / "local-store"))
            fedasr.audit(**options | changes | {"engine": "local", "out": tmp_path / "local"})
        return predictions(tmp_path / "local")

    return audit


def started_training(options, tmp_path, **popen):
    """The command and all of its processes, once some updates are stored."""

    def stored():
        return len(list(tmp_path.glob("cache/store/*/updates/*/receipt.json")))

    before, command = stored(), start_fedasr("audit", options, **popen)
    wait_for(lambda: stored() >= before + 3 or command.poll() is not None)
    assert command.poll() is None, command.stdout.read()
    return command, psutil.Process(command.pid).children(recursive=True)


@pytest.mark.slow
def test_the_command_survives_every_way_of_being_stopped(options, by_local_engine, tmp_path):
    """From a folder with a `server.py` of the user's own."""
    folder = shutil.copytree(EXAMPLES, tmp_path / "mine")
    for name in ("server.py", "clients.py", "experiments.py"):
        (folder / name).write_text("raise RuntimeError('the wrong module')")
    corpus = speech.write_manifest(tmp_path / "corpus", speakers=40)
    options |= {"engine": "flower", "corpus": corpus, "split": "holdout", "workers": 1}

    for stop, code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        command, family = started_training(options, tmp_path, cwd=folder)
        command.send_signal(stop)
        assert "Traceback" not in command.communicate(timeout=PATIENCE)[0]
        assert command.returncode == code
        wait_for(lambda family=family: not alive(family))

    command, family = started_training(options, tmp_path, cwd=folder)
    sockets = [s for process in alive(family) for s in process.net_connections("inet") if s.raddr]
    assert sockets
    assert all(s.raddr.ip.endswith(("127.0.0.1", "::1")) for s in sockets)
    output = command.communicate(timeout=PATIENCE)[0]
    assert (command.returncode, "Verdict: leaks" in output) == (0, True), output
    assert not alive(family)
    assert fedasr.Result.load(options["out"]).run.stored >= 6
    assert predictions(options["out"]) == by_local_engine()


@pytest.mark.usefixtures("no_figures", "quick_processes")
def test_a_users_attack_and_defense_run_under_flower(
    options, by_local_engine, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "mine"))
    # The example's own classifier would take longer over the permutations than Flower does.
    Path("quick.py").write_text(
        "import my_attack\nclass RowNorms(my_attack.RowNorms):\n    def classifier(self): pass\n"
    )
    options |= {"attack": "gram,quick:RowNorms", "defense": "my_defense:Drop"}
    options |= {"split": "holdout", "max_per_class": 4}
    fedasr.audit(**options | {"engine": "flower", "workers": 1})
    assert predictions(options["out"]) == by_local_engine()


@pytest.mark.slow
def test_a_worker_that_is_killed_fails_the_run_and_loses_nothing(options, tmp_path):
    options |= {"engine": "flower", "workers": 1}
    # The updates from before the kill might be enough for a result, but not for a second round.
    command, family = started_training(options | {"rounds": 2}, tmp_path)
    (worker,) = (process for process in family if "ClientApp" in " ".join(process.cmdline()))
    assert worker.nice() == os.nice(0)
    worker.kill()
    output = command.communicate(timeout=PATIENCE)[0]
    assert "Traceback" not in output
    assert (command.returncode, "ActorDiedError" in output) == (1, True), output
    assert not (options["out"] / "result.json").exists()
    assert fedasr.audit(**options | {"engine": "local"}).run.stored >= 3


def test_flowers_bundle_holds_all_of_ours_that_its_apps_may_import():
    with zipfile.ZipFile(io.BytesIO(build_fab_from_disk(ROOT))) as bundle:
        bundled = set(bundle.namelist())
    # No import goes up from these to `experiments`.
    packages = ("fedasr", "attacks", "clients", "server")
    needed = {f.relative_to(ROOT).as_posix() for p in packages for f in (ROOT / p).rglob("*.py")}
    assert needed <= bundled


@pytest.mark.slow
def test_plain_flwr_run_trains_and_audits_as_the_local_engine_does(
    options, by_local_engine, pairs, tmp_path
):
    config = {key: options[key] for key in ("model", "threads")}
    config |= {"corpus": pairs, "attribute": "none", "rounds": 2, "per_round": 2}
    with services() as running:
        running.superlink("--simulation")
        log = running.flwr_run(ROOT, config | {"command": "train", "out": tmp_path / "flower"})
        audit_log = running.flwr_run(ROOT, {k: v for k, v in options.items() if k != "engine"})
    assert "Verdict: leaks" in audit_log, audit_log
    assert predictions(options["out"]) == by_local_engine()
    assert f"Result: {tmp_path}/flower/result.json" in log, log
    local = fedasr.train(**config, engine="local", out=tmp_path / "trained")
    assert fedasr.Result.load(tmp_path / "flower").model_hash == local.model_hash


@pytest.mark.slow
def test_a_ray_cluster_trains_on_its_worker(options, by_local_engine, monkeypatch):
    with services() as running:
        cluster, told = running.start(sys.executable, "-c", CLUSTER), running.scratch / "address"
        wait_for(lambda: (told.exists() and told.read_text()) or cluster.poll() is not None)
        assert cluster.poll() is None, (running.scratch / "0.log").read_text()
        assert told.read_text().startswith("127.0.0.1:")
        monkeypatch.setenv("RAY_ADDRESS", told.read_text())
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        changes = {"max_per_class": 3, "shadow_optimizer": "sgd"}
        result = fedasr.audit(**options | changes | {"engine": "flower", "workers": 1})
    assert result.run.trained == 12
    assert predictions(options["out"]) == by_local_engine(**changes)


@pytest.mark.slow
def test_deployed_nodes_train_on_audio_that_only_they_hold(options, tmp_path):
    config = {key: value for key, value in options.items() if key != "engine"}
    with services() as running:
        port = running.superlink()
        for name in ("north", "south"):
            corpus = speech.write_manifest(tmp_path / name, speakers=2, prefix=name)
            address = (
                "--superlink",
                f"127.0.0.1:{port}",
                "--host",
                "127.0.0.1",
                "--port",
                supervisor.free_port(),
            )
            running.start(
                "flower-supernode", "--insecure", *address, "--node-config", f"corpus='{corpus}'"
            )
        log = running.flwr_run(ROOT, config | {"corpus": "nodes", "workers": 2})
    assert "Verdict:" in log, log
    assert fedasr.Result.load(options["out"]).run.trained == 4
    speakers = {row["speaker"] for row in predictions(options["out"])}
    assert speakers == {"north0", "north1", "south0", "south1"}


@pytest.mark.slow
def test_the_example_app_trains_the_same_and_gets_a_verdict(
    models, manifest, run, tmp_path, monkeypatch
):
    monkeypatch.setenv("ASR_MODEL", models["whisper"])
    app, attack = EXAMPLES / "flower_app", tmp_path / "attack.safetensors"
    shadows = speech.write_manifest(tmp_path / "shadows", speakers=12, prefix="shadow")
    monkeypatch.chdir(app)
    own = {"model": models["whisper"], "trainer": "task:train", "attribute": "gender"}
    assert run("fit", corpus=shadows, out=attack, **own).code == 0

    config = {"manifest": manifest, "speakers": 16, "save-updates": True, "attack-file": attack}
    federation = ("--federation-config", f"num-supernodes=16 {ONE_THREAD}")
    with services() as running:
        running.superlink("--simulation")
        for audit in (True, False):
            out = tmp_path / str(audit)
            log = running.flwr_run(app, config | {"audit": audit, "out": out}, *federation)
            assert (out / "final.safetensors").exists(), log
    wrapped, plain = (
        safetensors.torch.load_file(tmp_path / f"{a}/final.safetensors") for a in (True, False)
    )
    torch.testing.assert_close(wrapped, plain, atol=1e-6, rtol=1e-6)

    out = tmp_path / "True"
    for more in ({"attribute": "gender"}, {"shadow_corpus": shadows, **own}):
        assert (
            run(
                "evaluate",
                out / "capture",
                "--fail-on-leak",
                labels=manifest,
                out=out / "verdict",
                **more,
            ).code
            == 3
        )
        assert json.loads((out / "verdict/result.json").read_text())["n_targets"] == 16

    saved = {
        "attack_file": attack,
        "global": out / "initial.safetensors",
        "out": out / "predictions.csv",
    }
    assert run("infer", *out.glob("speaker*"), **saved).code == 0
    offline = {Path(row["update"]).stem: float(row["score:male"]) for row in predictions(out)}
    live = {row["id"]: float(row["score:male"]) for row in predictions(out / "capture")}
    assert len(live) == 16
    assert offline == pytest.approx(live, rel=0.01)


def test_a_port_that_is_taken_is_passed_over(monkeypatch, quick_processes):
    with socket.create_server(("127.0.0.1", 0)) as squatter, services() as running:
        ports, free_port = [squatter.getsockname()[1]], supervisor.free_port
        monkeypatch.setattr(supervisor, "free_port", lambda: ports.pop() if ports else free_port())

        def start(*command):
            """Only the SuperLink that meets the taken port has to be a real one."""
            port = command[command.index("--port") + 1]
            stand_in = sys.executable, "-m", "http.server", "--bind", "127.0.0.1", port
            return running.start(*(stand_in if running.started else command))

        monkeypatch.setattr(supervisor, "_start", start)
        monkeypatch.setattr(supervisor, "end_descendants", lambda ancestor: None)
        port = supervisor.start_superlink(threading.Event())
        assert port not in (None, squatter.getsockname()[1])
        assert len(running.started) == 2
        assert os.getpid() == psutil.Process(running.started[1].pid).ppid()
