"""The example that deploys a recommendation, under Flower's own SecAgg+ and real SuperNodes."""

import importlib.util
import json
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import fedasr
from experiments.launcher.supervisor import free_port
from experiments.studies.compare.federation import Federation
from fedasr.corpora.reading import read_corpus
from fedasr.defenses.specs import parse_channel
from fedasr.planning.plan import Sample
from fedasr.training.recipe import Recipe
from tests.conftest import EXAMPLES
from tests.processes import PATIENCE, services
from tests.secure_sum import secure_round

APP = EXAMPLES / "private_app"
TRAINS, NORM, DEVICES = "freeze:train=bias|final_layer_norm", 0.001, 3
MOD = f"distributed-dp:epsilon=20000,norm={NORM},updates=20,cohort=500"


@pytest.fixture
def config(models, manifest, tmp_path):
    """The fields that the app reads. The noise is light, so that the update shows through it."""
    recommended = {
        "model_spec": TRAINS,
        "mod_spec": MOD,
        "client": {"lr": 0.01, "steps": 1},
        "server": {"rate": 2.0},
        "secagg": fedasr.secagg_settings(MOD),
    }
    result = {
        "config": {"model": models["whisper"], "language": "en"},
        "deployment": {"per_round": 500, "rounds": 200, "dropouts": 0},
        "recommended": recommended,
    }
    (path := tmp_path / "result.json").write_text(json.dumps(result))
    files = {"recommendation": str(path), "manifest": str(manifest), "out": str(tmp_path / "out")}
    return files | {"per-round": DEVICES, "rounds": 1}


@pytest.fixture
def simulated(options, models):
    """W_g, and the mean of the clipped updates as fedasr's own clients make them."""
    audit = fedasr.AuditConfig(**options | {"model": models["whisper"], "precision": "fp32"})
    speech = read_corpus(audit.corpus).utterances[:DEVICES]
    federation, channel = Federation(audit, [speech]), parse_channel(f"{TRAINS}+clip:norm={NORM}")
    weights = federation.start(channel).weights
    updates = [
        federation.update(channel, Recipe("sgd", 0.01), Sample((u,)), weights) for u in speech
    ]
    mean = {name: sum(each[name] for each in updates).numpy() / DEVICES for name in updates[0]}
    return SimpleNamespace(start=[weights[name].numpy() for name in mean], mean=mean)


def known():
    return np.random.Generator(np.random.SFC64(0))


def flat(arrays):
    return np.concatenate([array.flatten() for array in arrays])


def test_the_secure_sum_is_the_simulated_one_within_rounding(config, simulated, monkeypatch):
    monkeypatch.syspath_prepend(APP)
    for name in ("recipe", "device"):
        spec = importlib.util.spec_from_file_location(name, APP / f"{name}.py")
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
    # Every device draws the same known noise, so that it can be taken out again.
    monkeypatch.setattr("fedasr.flower.mod.secret_generator", known)
    spec = MOD.replace("cohort=500", f"cohort={DEVICES}")
    settings = fedasr.secagg_settings(spec)
    summed = flat(secure_round(module.app, simulated.start, DEVICES, settings, config))
    noise = known().normal(0, parse_channel(spec).privacy.deviation, len(summed))
    step = 2 * settings["clipping_range"] / settings["quantization_range"]
    # The simulation sends weights, so it rounds each difference to the float32 of a norm's gain.
    rounding = 2 * step + np.spacing(np.abs(flat(simulated.start)) + np.float32(NORM))
    assert (np.abs(summed - noise - flat(simulated.mean.values())) <= rounding).all()
    assert rounding.max() < np.abs(flat(simulated.mean.values())).mean() / 50


def test_under_flwr_run_the_sum_has_the_update_and_the_stated_noise(config, simulated, tmp_path):
    federation = f"num-supernodes={DEVICES} client-resources-num-cpus=1 init-args-num-cpus=1"
    with services() as running:
        running.superlink("--simulation")
        log = running.flwr_run(APP, config, "--federation-config", federation)
    assert "Secure aggregation completed" in log, log
    before, after = (
        safetensors.numpy.load_file(tmp_path / f"out/round-{n}.safetensors") for n in (0, 1)
    )
    summed = flat((after[name] - before[name]) / 2.0 for name in simulated.mean)
    mean = flat(simulated.mean.values())
    in_the_sum = parse_channel(MOD).privacy.deviation * math.sqrt(500)
    # Both allow five deviations of their estimate.
    deviation = in_the_sum / DEVICES
    assert (summed - mean).std() == pytest.approx(deviation, rel=5 / math.sqrt(2 * len(mean)))
    assert (share := 5 * deviation / float(np.linalg.norm(mean))) < 0.5
    assert summed @ mean / (mean @ mean) == pytest.approx(1, abs=share)


def test_the_example_apps_share_no_module_name():
    """Ray's workers look first in the folder where the SuperLink was started, by any app."""
    names = [module.name for module in EXAMPLES.glob("*_app/*.py")]
    assert len(set(names)) == len(names) == 6


SMALL_APP = {
    "pyproject.toml": """
[project]
name = "small"
version = "1.0.0"
[tool.flwr.app]
publisher = "test"
components = {serverapp = "asking:app", clientapp = "answering:app"}
config = {unused = ""}
""",
    "asking.py": """
import time
import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.1)
    content = RecordDict({"arrays": ArrayRecord([np.ones(4, "f4")])})
    (reply,) = grid.send_and_receive([Message(content, nodes[0], "train")])
    print("Reply:", reply.error.reason if reply.has_error() else "an update")
""",
    "answering.py": """
from flwr.app import Message
from flwr.clientapp import ClientApp
import fedasr

app = ClientApp(mods=[fedasr.defense_mod("local-dp:epsilon=1,updates=1")])

@app.train()
def train(message, context):
    return Message(message.content, reply_to=message)
""",
}


def test_a_node_that_is_restarted_finds_its_budget_spent(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (app := tmp_path / "app").mkdir()
    for name, text in SMALL_APP.items():
        (app / name).write_text(text)
    logs = []
    with services() as running:
        link = f"127.0.0.1:{running.superlink()}"
        for _ in range(2):
            own = ("--host", "127.0.0.1", "--port", free_port())
            node = running.start("flower-supernode", "--insecure", "--superlink", link, *own)
            logs.append(running.flwr_run(app, {"unused": ""}))
            # It signs off, so the next run meets only the node that takes its place.
            node.terminate()
            node.wait(PATIENCE)
    assert "Reply: an update" in logs[0], logs[0]
    assert "Reply: fedasr withheld the update: epsilon was spent on 1 update" in logs[1], logs[1]
