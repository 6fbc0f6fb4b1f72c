"""The example that deploys a recipe, in this process, under `flwr run` and on real SuperNodes."""

import importlib.util
import io
import json
import math
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from flwr.cli.build import build_fab_from_disk

import fedasr
from experiments.launcher.supervisor import free_port
from experiments.studies.pricing import Pricing
from fedasr.corpora.reading import read_corpus
from fedasr.defenses import after_training
from fedasr.defenses.enrollment import enroll
from fedasr.defenses.ledger import create_or_describe
from fedasr.defenses.specs import parse_defenses
from fedasr.models.families import open_model
from fedasr.planning.plan import Sample, Selector
from fedasr.training.local_training import LocalTraining
from server.captures.verification import verify_capture
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for, single_update
from tests import tiny
from tests.conftest import EXAMPLES
from tests.processes import PATIENCE, services
from tests.secure_sum import fleet

APP = EXAMPLES / "private_app"
STORED = Path(__file__).parents[1] / "releases/0.3.0/recommendation.json"
TRAINS, NORM, DEVICES = "biases", 0.001, 3
SPEC = f"secure-agg:cohort={DEVICES},enrolled=true+distributed-dp:epsilon=3,norm={NORM},updates=20"


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """The devices' noise has no seed, and `verify` needs thousands of biases to be sure of it."""
    return tiny.save_whisper(tmp_path_factory.mktemp("whisper"), width=64, layers=1)


@pytest.fixture
def app(whisper, tmp_path):
    """A copy of the app, with a recipe for a tiny model. Its replies do not wait."""
    shutil.copytree(APP, folder := tmp_path / "app")
    rates = {"lr": 0.01, "server_rate": 2.0, "reply_after": None}
    change_recipe(folder, model=whisper, spec=SPEC, **rates)
    return folder


def change_recipe(folder, **changes):
    file = folder / "recipe.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def config(manifest, tmp_path):
    folders = {name: str(tmp_path / name) for name in ("out", "capture")}
    return folders | {"manifest": str(manifest), "per-round": DEVICES, "rounds": 3}


@pytest.fixture
def simulated(options, whisper):
    """W_g, and the mean of the clipped updates as fedasr's own clients make them."""
    audit = fedasr.AuditConfig(**options | {"model": whisper, "precision": "fp32"})
    speech = read_corpus(audit.corpus).utterances[:DEVICES]
    with runtime_for(audit, LocalEngine(audit)) as runtime:
        defenses = parse_defenses(f"{TRAINS}+clip:norm={NORM}")
        start = Pricing(audit, runtime).conditions(defenses, LocalTraining("sgd", 0.01))
        checked = [
            Selector(open_model(audit.model), 0).check_speaker(u.speaker, [u]) for u in speech
        ]
        updates = [single_update(runtime.engine, start, Sample(tuple(own))) for own in checked]
    weights = start.sent.weights
    mean = {name: sum(each[name] for each in updates).numpy() / DEVICES for name in updates[0]}
    return SimpleNamespace(start=[weights[name].numpy() for name in mean], mean=mean)


def load(folder, monkeypatch, *names):
    for name in names:
        spec = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
    return module


def run_here(app, config, monkeypatch):
    grid = fleet(load(app, monkeypatch, "recipe", "device").app, DEVICES, run_config=config)
    load(app, monkeypatch, "aggregator").main(grid, SimpleNamespace(run_config=config))


def known():
    return np.random.Generator(np.random.SFC64(0))


def flat(arrays):
    return np.concatenate([array.flatten() for array in arrays])


def failed_checks(tmp_path):
    result = verify_capture(tmp_path / "capture", SPEC, tmp_path / "verified")
    failed = [str(check) for check in result.checks if not check.passed]
    assert result.passed == (not failed)
    return failed


def test_without_a_recommendation_it_has_the_guarantee_of_the_readme(monkeypatch):
    recipe = load(APP, monkeypatch, "recipe").RECIPE
    guarantee = parse_defenses(recipe.spec).guarantee
    assert (recipe.model_spec, guarantee.updates, guarantee.enrolled) == ("biases", 20, True)
    assert recipe.reply_after > 0
    assert guarantee.bound(0.5) == pytest.approx(0.65, abs=1e-3)


@pytest.mark.parametrize("choice", ["recommended", "recommended_untrusted"])
def test_devices_get_the_recipe_of_a_stored_recommendation_and_no_more(app, choice, monkeypatch):
    shutil.copy(STORED, app / "result.json")
    load(app, monkeypatch, "recipe").adopt(str(app / "result.json"), choice)
    chosen = json.loads(STORED.read_text())[choice]
    recipe = load(app, monkeypatch, "recipe").RECIPE
    assert (recipe.spec, recipe.server_rate) == (chosen["mod_spec"], chosen["server"]["rate"])
    bundle = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(app))).namelist()
    assert [name for name in bundle if name.endswith(".json")] == ["recipe.json"]


def test_the_secure_sum_is_the_simulated_one(app, config, simulated, tmp_path, monkeypatch):
    # Every device draws the same known noise, so that it can be taken out again.
    monkeypatch.setattr("fedasr.flower.protection.secret_generator", known)
    run_here(app, config | {"rounds": 1, "capture": ""}, monkeypatch)
    before, after = (
        safetensors.numpy.load_file(tmp_path / f"out/round-{n}.safetensors") for n in (0, 1)
    )
    summed = flat((after[name] - before[name]) / 2.0 for name in simulated.mean)
    noise = known().normal(0, parse_defenses(SPEC).privacy.deviation, len(summed))
    mean = flat(simulated.mean.values())
    # Weights near 1 are rounded to float32 on the way.
    assert np.abs(summed - noise - mean).max() < 4e-7 < np.abs(mean).mean() / 10


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (None, None),
        ("no noise", "as far as the noise should"),
        ("half the noise", "as far as the noise should"),
        ("no sum", "The smallest has 1 device"),
    ],
)
def test_verify_passes_only_if_all_is_on(app, config, fault, finding, tmp_path, monkeypatch):
    add_noise = after_training.add_noise
    share = {"no noise": 0, "half the noise": 0.5}.get(fault, 1)
    monkeypatch.setattr(
        after_training, "add_noise", lambda u, size, rng: add_noise(u, share * size, rng)
    )
    if fault == "no sum":
        same_noise = f"local-dp:epsilon=3,norm={NORM / math.sqrt(DEVICES)},updates=20"
        monkeypatch.setattr(fedasr, "secure_mod", lambda *_, **__: fedasr.defense_mod(same_noise))
        monkeypatch.setattr(fedasr, "SecureAggregation", lambda strategy, spec: strategy)
    run_here(app, config | {"rounds": 2}, monkeypatch)
    failed = failed_checks(tmp_path)
    assert finding in failed[-1] if fault else not failed


def test_the_recipe_for_any_server_needs_no_sum_and_is_verified(app, config, tmp_path, monkeypatch):
    change_recipe(app, spec=(spec := f"local-dp:epsilon=3,norm={NORM},updates=20"))
    run_here(app, config | {"rounds": 2}, monkeypatch)
    verified = verify_capture(tmp_path / "capture", spec, tmp_path / "verified")
    assert (verified.passed, verified.summed) == (True, False)


LOSING_ONE = """
from flwr.app import Error, Message
from flwr.clientapp import ClientApp
import device

def app_with_a_loss(message, context, call_next):
    if context.node_config["partition-id"] == 3 and "arrays" in message.content:
        return Message(Error(0, "its battery is empty"), reply_to=message)
    return device.app(message, context)

app = ClientApp(mods=[app_with_a_loss])
app.train()(None)
"""


@pytest.mark.usefixtures("quick_processes")
def test_under_flwr_run_it_survives_a_lost_device_and_passes_verify(app, config, tmp_path):
    (app / "losing_one.py").write_text(LOSING_ONE)
    project = app / "pyproject.toml"
    project.write_text(
        project.read_text().replace("device:app", "losing_one:app").replace("/device.py", "/*.py")
    )
    federation = "num-supernodes=4 client-resources-num-cpus=1 init-args-num-cpus=1"
    config |= {"per-round": 4, "rounds": 2}
    with services() as running:
        running.superlink("--simulation")
        log = running.flwr_run(app, config, "--federation-config", federation)
    assert log.count("The aggregate holds 3 of 4 devices") == 2, log
    assert "its battery is empty" in log
    assert failed_checks(tmp_path) == []


@pytest.mark.slow
def test_on_real_supernodes_only_those_with_a_certificate_are_summed(app, config, tmp_path):
    folders = [tmp_path / f"device-{number}" for number in range(3)]
    enroll(tmp_path / "authority", folders[:2], days=1)
    change_recipe(app, spec=(spec := SPEC.replace(f"cohort={DEVICES}", "cohort=2")))
    with services() as running:
        link = f"127.0.0.1:{running.superlink()}"
        for number, folder in enumerate(folders):
            create_or_describe(folder)
            own = ("--host", "127.0.0.1", "--port", free_port())
            settings = ("--node-config", f"partition-id={number} fedasr-budget='{folder}'")
            running.start("flower-supernode", "--insecure", "--superlink", link, *own, *settings)
        log = running.flwr_run(app, config | {"rounds": 1})
    assert "The aggregate holds 2 of 3 devices" in log, log
    assert "the device has no usable certificate" in log
    assert ["on 1 update" in create_or_describe(each) for each in folders] == [True, True, False]
    verified = verify_capture(tmp_path / "capture", spec, tmp_path / "verified")
    assert (verified.passed, verified.app.startswith("example/private-asr 1.0.0")) == (True, True)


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


@pytest.mark.slow
def test_a_real_node_needs_a_ledger_and_finds_it_spent_after_a_restart(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (app := tmp_path / "app").mkdir()
    for name, text in SMALL_APP.items():
        (app / name).write_text(text)
    logs = []
    with services() as running:
        link = f"127.0.0.1:{running.superlink()}"
        for has_restarted in (False, True):
            own = ("--host", "127.0.0.1", "--port", free_port(), "--node-config", "partition-id=0")
            node = running.start("flower-supernode", "--insecure", "--superlink", link, *own)
            if not has_restarted:
                logs.append(running.flwr_run(app, {"unused": ""}))
                create_or_describe(tmp_path / "state/fedasr/budgets")
            logs.append(running.flwr_run(app, {"unused": ""}))
            # It signs off, so the next run meets only the node that takes its place.
            node.terminate()
            node.wait(PATIENCE)
    assert "Reply: fedasr withheld the update: the device has no ledger" in logs[0], logs[0]
    assert "Reply: an update" in logs[1], logs[1]
    assert "Reply: fedasr withheld the update: epsilon was spent on 1 update" in logs[2], logs[2]
