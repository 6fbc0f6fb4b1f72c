"""The page and the notebook on research, with a tiny model. Both start a real Flower."""

import re
import subprocess

import nbformat
import pytest
from nbclient import NotebookClient

import fedasr
from fedasr.plugins import ROOT
from tests.processes import PATIENCE, services

pytestmark = pytest.mark.slow


@pytest.fixture
def environment(quick_processes):
    with services() as running:
        running.superlink("--simulation")
        yield running.environment


def check_the_loop(out):
    names = ("paper", "stalling", "drift", "defense")
    paper, stalled, drift, comparison = (fedasr.Result.load(out / name) for name in names)
    assert (list(paper.attacks), paper.n_speakers) == (["centroid"], 8)
    assert "Stalling" in stalled.rows()[0]["strategy"]
    assert ("object:Drift" in drift.attacks, drift.baselines) == (True, paper.baselines)
    assert "centroid" in comparison.defenses[0].audits["accent"].stale_attacks
    assert "accent" in comparison.defenses[0].papers_change


def test_the_page_does_the_whole_loop(shallow_models, environment, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "research.md").read_text()
    page = page.replace("openai/whisper-tiny", shallow_models["wav2vec2"])
    page = re.sub(r"(max-per-class.)8", r"\g<1>4", page).replace("flwr run .", f"flwr run {ROOT}")
    names = {}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            subprocess.run(["bash", "-ec", code], env=environment, check=True, timeout=PATIENCE)
    check_the_loop(tmp_path / "results")
    assert (tmp_path / "results" / "tsne.svg").is_file()
    assert names["table"].strategy.nunique() == 1


def test_the_notebook_does_the_whole_loop(shallow_models, environment, tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "examples" / "research.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (parameters,) = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())
    )
    model = shallow_models["wav2vec2"]
    parameters.source += f"\nREPOSITORY, MODEL, SPEAKERS = {str(ROOT)!r}, {model!r}, 4"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute(env=environment)
    check_the_loop(tmp_path / "results")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
