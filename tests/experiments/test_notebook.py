"""The example notebook, in a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

import fedasr
from fedasr.plugins import ROOT
from fedasr.storage.store import Store

NOTEBOOK = ROOT / "docs" / "examples" / "own_defense.ipynb"


@pytest.mark.slow
def test_it_compares_code_from_its_cells_over_three_seeds(models, manifest, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (parameters,) = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())
    )
    parameters.source += f"\nCORPUS, MODEL = {str(manifest)!r}, {models['wav2vec2']!r}"
    parameters.source += "\nSIZES |= {'folds': 2}"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    summary, frame = (out.data["text/html"] for out in outputs if out.output_type != "stream")
    assert all(
        part in summary for part in ("object:Drop(share=0.9)", "leaks (3)", "data:image/svg")
    )
    assert frame.count("local-dp:epsilon=1") == 3
    progress = "".join(output.get("text", "") for output in outputs)
    assert ("seed 2" in progress, "\x1b" in progress) == (True, False)
    out = tmp_path / "results" / "notebook"
    for comparison in fedasr.Result.load(out).runs.values():
        assert "object:Drift" in comparison.undefended.attacks
    assert (out / "figures" / "tradeoff-1.pdf").read_bytes().startswith(b"%PDF")
    assert not list(Store().root.glob("**/updates"))
