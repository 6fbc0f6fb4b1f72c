"""What a release stored still opens.

Binary files are spelled out, here or in a release's folder, and not written by fedasr, which would
follow its own changes.
"""

import html
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from flwr.app import Context, RecordDict

import fedasr
from attacks.catalog import stored_attacks
from attacks.live.folder import CaptureFolder
from fedasr.defenses.ledger import create_or_describe
from fedasr.defenses.specs import parse_defenses
from fedasr.errors import BudgetSpent
from fedasr.flower.node import pay
from fedasr.models.provenance import read_provenance
from tests import speech

HERE = Path(__file__).parent
FIRST = HERE / "0.1.0"
BUDGETED = "local-dp:epsilon=1,updates=1"
KINDS = (
    "audit",
    "speaker",
    "text",
    "overview",
    "comparison",
    "recommendation",
    "reproduction",
    "repeats",
    "training",
    "audio",
    "stopped",
    "verification",
)
MATRIX, VECTOR = "encoder.layers.0.dense.weight", "encoder.layers.0.dense.bias"
SHAPES = {MATRIX: (12, 5), VECTOR: (12,)}


def in_each_release(*names):
    paths = sorted(path for name in names for path in HERE.glob(f"*/{name}.json"))
    return pytest.mark.parametrize("stored", paths, ids=lambda p: f"{p.parent.name}-{p.stem}")


def unpack(stored, folder):
    for name, content in json.loads(stored.read_text()).items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            tensors = {key: np.array(*spelled) for key, spelled in content["tensors"].items()}
            safetensors.numpy.save_file(tensors, path, content["metadata"])
    return folder


def holds(whole, part):
    """A later release may add keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_weights(path, value):
    weights = {name: np.full(shape, value, np.float32) for name, shape in SHAPES.items()}
    safetensors.numpy.save_file(weights, path, {"order": json.dumps(list(SHAPES))})
    return path


def featurize(attack):
    """Of a fixed update."""
    parts = []
    for name, shape in SHAPES.items():
        steps = torch.arange(1.0, np.prod(shape) + 1, dtype=torch.float64).reshape(shape)
        before, delta = steps.cos().float(), (steps**2).sin().float() / 8
        tensor = fedasr.TensorUpdate(name, before, before + delta, front_end=name == MATRIX)
        if (values := attack.featurize(tensor)) is not None:
            parts += values.flatten().tolist()
    return parts


def test_this_version_is_pinned_with_a_result_of_each_kind():
    assert {path.stem for path in (HERE / fedasr.__version__).iterdir()} >= {*KINDS, "surface"}


@in_each_release(*KINDS)
def test_a_result_opens_whole_and_draws_its_report(stored, run, tmp_path, blank_figures):
    shutil.copy(stored, tmp_path / "result.json")
    result = fedasr.Result.load(tmp_path)
    assert holds(result.model_dump(mode="json"), json.loads(stored.read_text()))
    assert run("report", tmp_path).code == 0
    if result.kind in ("stopped", "verification"):
        assert result.headline in html.unescape((tmp_path / "report.html").read_text())
        return
    body = 'class="card' if result.kind == "overview" else "<table>"
    assert body in (tmp_path / "report.html").read_text()
    assert "<table>" in result._repr_html_()
    assert any(isinstance(cell, float) for row in result.rows() for cell in row.values())


def test_an_audit_loads_from_python(tmp_path):
    shutil.copy(FIRST / "audit.json", tmp_path / "result.json")
    result = fedasr.Result.load(str(tmp_path))
    assert result.best.verdict == result.verdict == "leaks"


@in_each_release("fedasr-finetune")
def test_a_fine_tuned_model_still_names_its_speakers(stored):
    opened = read_provenance(str(stored.parent))
    assert holds(opened.model_dump(mode="json"), json.loads(stored.read_text()))


@in_each_release("features")
def test_an_id_still_stands_for_the_same_features(stored):
    """Otherwise a fitted attack would compare new features with old ones, and say nothing."""
    for id_, expected in json.loads(stored.read_text()).items():
        name = id_.partition(".")[0]
        featurizer = stored_attacks({name: (id_,)}, [name]).featurizers[id_]
        assert featurize(featurizer) == pytest.approx(expected, rel=2e-3, abs=1e-4), id_


@in_each_release("budget")
def test_an_upgrade_does_not_renew_a_devices_budget(stored, tmp_path):
    create_or_describe(folder := unpack(stored, tmp_path))
    context = Context(1, 1, {"fedasr-budget": str(folder), "fedasr-epsilon": 8}, RecordDict(), {})
    with pytest.raises(BudgetSpent):
        pay(parse_defenses(BUDGETED).privacy, context)


def write_labels(folder):
    rows = [{"speaker": f"s{number}", "gender": "fm"[number % 2]} for number in range(24)]
    return speech.write_table(folder / "labels.csv", rows)


@in_each_release("capture")
def test_a_capture_gets_its_verdict_from_python(stored, tmp_path, no_figures):
    capture, labels = unpack(stored, tmp_path / "capture"), write_labels(tmp_path)
    repeats = fedasr.evaluate(str(capture), labels=str(labels), attribute="gender", seeds=[0, 1])
    assert repeats.runs[1] == fedasr.Result.load(capture / "seed-1")
    for seed, result in repeats.runs.items():
        assert (result.verdict, result.n_speakers, result.config["seed"]) == ("leaks", 24, seed)
    assert set(CaptureFolder(capture).global_weights(1)) == set(SHAPES)


def test_a_capture_of_0_1_0_gets_its_verdict(run, tmp_path, no_figures):
    capture, rng = tmp_path / "capture", np.random.default_rng(0)
    record = {"schema_version": 1, "model": "a/b", "attacks": {"gram": ["gram.1"]}}
    write_json(capture / "run.json", record | {"front_end": [MATRIX]})
    for number in range(24):
        folder = capture / "round-1" / str(number)
        entry = {"id": f"s{number}", "round": 1, "moved": 1.0, "failure": None}
        write_json(folder / "entry.json", entry)
        safetensors.numpy.save_file(
            {"values": rng.normal(3 * (number % 2), size=(1, 15)).astype(np.float32)},
            folder / "gram.1.safetensors",
            {"version": "1", "widths": json.dumps({MATRIX: 15})},
        )
    write_weights(capture / "round-1" / "global.safetensors", 0)
    assert run("evaluate", capture, labels=write_labels(tmp_path)).code == 0
    result = fedasr.Result.load(capture / "gender")
    assert (result.verdict, result.n_speakers, result.best.accuracy) == ("leaks", 24, 1)


def test_a_fitted_attack_of_0_1_0_predicts(run, tmp_path):
    header = {
        "schema_version": 1,
        "model": "a/b",
        "attribute": "direction",
        "classes": ["down", "up"],
        "attacks": {"centroid-delta": ["centroid-delta.1"]},
        "labels": [0, 1],
        "groups": [0, 1],
        "widths": {"centroid-delta.1": dict.fromkeys(SHAPES, 4)},
        "layout": {"shapes": SHAPES, "front_end": [MATRIX], "state_shapes": SHAPES},
        "fingerprints": {MATRIX: "ee4bd40d6735104d", VECTOR: "617799b83877ec5e"},
    }
    shadows = {"centroid-delta.1": np.outer([-1.0, 1.0], [1, 0, 1, 1] * 2)}
    attack = tmp_path / "attack.safetensors"
    safetensors.numpy.save_file(shadows, attack, {"fedasr-attack": json.dumps(header)})
    assert predicted(run, attack) == ["up", "down"]


@in_each_release("attack")
def test_a_fitted_attack_predicts(stored, run, tmp_path):
    assert predicted(run, unpack(stored, tmp_path) / "attack.safetensors") == ["up", "down"]


def predicted(run, attack):
    """For an update of ones, and one of minus ones."""
    said = attack.parent / "said.csv"
    start, *updates = (write_weights(attack.parent / f"{v}.safetensors", v) for v in (0, 1, -1))
    done = run("infer", *updates, attack_file=attack, out=said, **{"global": start})
    assert (done.code, "has moved" in done.text) == (0, False)
    return [row["predicted"] for row in speech.read_rows(said)]
