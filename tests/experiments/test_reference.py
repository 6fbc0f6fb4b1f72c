"""`experiments/paper.py`, the plain reference for the attack `centroid`."""

import sys

import pytest

import fedasr
from experiments import paper
from tests import speech


def test_the_audit_predicts_as_the_reference_does(
    options, shallow_models, tmp_path, monkeypatch, capsys, no_figures
):
    """The coin shows only faintly, so that a wrong step or distance would change predictions."""
    public = speech.write_manifest(tmp_path / "public", speakers=8, prefix="other")
    options |= {"attribute": "coin", "attack": "centroid", "model": shallow_models["wav2vec2"]}
    fedasr.audit(**options, shadow_corpus=public, mode="eval", precision="fp32")
    rows = speech.read_rows(options["out"] / "predictions.csv")
    words = [str(public), options["corpus"], "--attribute", "coin", "--model", options["model"]]
    monkeypatch.setattr(sys, "argv", ["paper", *words])
    paper.main()
    plain = dict(line.split("\t") for line in capsys.readouterr().out.splitlines())
    assert plain == {row["path"]: row["predicted"] for row in rows}
    assert set(plain.values()) == {"heads", "tails"}
    assert 0 < sum(row["predicted"] == row["label"] for row in rows) < len(rows) == 24


def test_a_missing_label_ends_the_reference_with_a_message(options, monkeypatch):
    words = [options["corpus"]] * 2 + ["--attribute", "age", "--model", options["model"]]
    monkeypatch.setattr(sys, "argv", ["paper", *words])
    with pytest.raises(SystemExit, match="has no age"):
        paper.main()
