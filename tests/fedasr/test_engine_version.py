import pytest


@pytest.mark.parametrize("installed", ["1.25.0", "1.9.0"])
def test_an_older_flower_is_told_to_use_the_local_engine(run, options, monkeypatch, installed):
    monkeypatch.setattr("fedasr.flower.engine_version.version", lambda name: installed)
    done = run("audit", **options | {"engine": "flower"})
    assert done.code == 2
    assert f"needs Flower 1.42, and {installed} is installed. Use --engine local" in done.text
