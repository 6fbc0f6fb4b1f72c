"""What a release stored still opens.

Binary files are spelled out here and not written by fedasr, which would follow its own changes.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import fedasr
from attacks.catalog import stored_attacks
from fedasr.models.provenance import read_provenance
from fedasr.report.output import load_result
from tests import speech

FIRST = Path(__file__).parent / "0.1.0"
FEATURES = json.loads((FIRST / "features.json").read_text())
MATRIX, VECTOR = "encoder.layers.0.dense.weight", "encoder.layers.0.dense.bias"
SHAPES = {MATRIX: (12, 5), VECTOR: (12,)}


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


@pytest.mark.parametrize("kind", ["audit", "comparison", "reproduction"])
def test_a_result_opens_whole_and_draws_its_report(kind, run, tmp_path):
    shutil.copy(FIRST / f"{kind}.json", path := tmp_path / "result.json")
    assert holds(load_result(tmp_path).model_dump(mode="json"), json.loads(path.read_text()))
    assert run("report", tmp_path).code == 0
    assert "<table>" in (tmp_path / "report.html").read_text()


def test_an_audit_loads_from_python(tmp_path):
    shutil.copy(FIRST / "audit.json", tmp_path / "result.json")
    result = fedasr.Result.load(str(tmp_path))
    assert result.best.verdict == result.verdict == "leaks"


def test_a_fine_tuned_model_still_names_its_speakers():
    stored = json.loads((FIRST / "fedasr-finetune.json").read_text())
    assert holds(read_provenance(str(FIRST)).model_dump(mode="json"), stored)


@pytest.mark.parametrize("id_", FEATURES)
def test_an_id_still_stands_for_the_same_features(id_):
    """Otherwise a fitted attack would compare new features with old ones, and say nothing."""
    attacks = stored_attacks({id_.partition(".")[0]: (id_,)}, [])
    assert featurize(attacks.featurizers[id_]) == pytest.approx(FEATURES[id_], rel=2e-3, abs=1e-4)


def test_a_capture_gets_its_verdict(run, tmp_path, no_figures):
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
    rows = [{"speaker": f"s{number}", "gender": "fm"[number % 2]} for number in range(24)]
    assert run("evaluate", capture, labels=speech.write_table(tmp_path / "l.csv", rows)).code == 0
    result = fedasr.Result.load(capture)
    assert (result.verdict, result.n_speakers, result.best.accuracy) == ("leaks", 24, 1)
    repeats = fedasr.evaluate(str(capture), labels=str(tmp_path / "l.csv"), seeds=[0, 1])
    assert repeats.runs[0].attacks == result.attacks
    assert fedasr.Result.load(capture / "seed-1").config["seed"] == 1


def test_a_fitted_attack_predicts(run, tmp_path):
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
    attack, said = tmp_path / "attack.safetensors", tmp_path / "said.csv"
    safetensors.numpy.save_file(shadows, attack, {"fedasr-attack": json.dumps(header)})
    start, *updates = (write_weights(tmp_path / f"{v}.safetensors", v) for v in (0, 1, -1))
    done = run("infer", *updates, attack_file=attack, out=said, **{"global": start})
    assert (done.code, "has moved" in done.text) == (0, False)
    assert [row["predicted"] for row in speech.read_rows(said)] == ["up", "down"]
