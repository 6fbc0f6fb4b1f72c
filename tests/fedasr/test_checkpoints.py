"""Checkpoints as they are found on the Hub."""

import json
import shutil

import pytest
import transformers

from fedasr.models.families import open_model


def copy_of(model, folder, **config):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(folder)


@pytest.mark.parametrize("family", ["wav2vec2", "whisper"])
def test_the_hub_is_never_asked_for_compiled_kernels(family, models, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel,
        "set_use_kernels",
        lambda _, use, *__, **___: asked.append(use),
    )
    monkeypatch.setattr(
        transformers.modeling_utils, "lazy_import_flash_attention", lambda *_, **__: asked.append(1)
    )
    model = open_model(copy_of(models[family], tmp_path, attn_implementation="someone/kernel"))
    network = model.load(0).train()
    assert model.layout.shapes
    assert asked == [False]
    assert "/" not in network.config._attn_implementation
