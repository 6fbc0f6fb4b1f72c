"""A saved model is the trained one."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from fedasr.defenses.specs import parse_defenses
from fedasr.models import saving
from fedasr.models.families import open_model
from fedasr.models.saving import save_model
from tests import tiny

HEARD = {"input_features": torch.ones(1, 16, 200), "decoder_input_ids": torch.tensor([[257, 70]])}


def moved(network):
    torch.manual_seed(0)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return network.eval()


def assert_saved_whole(folder, model, network):
    save_model(folder, model, network, {})
    loaded = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    torch.testing.assert_close(loaded(**HEARD).logits, network(**HEARD).logits, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.PeftWarning")
@pytest.mark.parametrize(
    ("options", "is_merged"),
    [
        ({"target_modules": ["q_proj"], "modules_to_save": ["proj_out"], "use_dora": True}, True),
        ({"target_modules": ["embed_tokens"]}, True),
        ({"target_modules": ["k_proj"], "lora_bias": True}, False),
    ],
    ids=["its own head", "tied embeddings", "a bias where the layer has none"],
)
def test_adapters_are_merged_only_where_that_is_exact(shallow_models, tmp_path, options, is_merged):
    base = open_model(shallow_models["whisper"]).load(0, stock=True)
    peft.get_peft_model(base, peft.LoraConfig(r=2, **options)).save_pretrained(tmp_path / "peft")
    model = open_model(str(tmp_path / "peft"))
    assert_saved_whole(tmp_path / "saved", model, moved(model.load(0)))
    assert (tmp_path / "saved" / "model.safetensors").exists() == is_merged


def test_lora_on_a_tied_head_leaves_the_embeddings_and_every_setting(shallow_models, tmp_path):
    folder = Path(tiny.copy_of(shallow_models["whisper"], tmp_path / "base"))
    (folder / "normalizer.json").write_text('{"colour": "color"}')
    tiny.amend(folder / "generation_config.json", temperature=0.0, _from_model_config=False)
    model = open_model(str(folder))
    parse_defenses("lora:targets=q_proj|proj_out").alter_model(network := model.load(0), 0)
    assert_saved_whole(saved := tmp_path / "saved", model, moved(network))
    assert open_model(str(saved)).spellings == {"colour": "color"}
    assert json.loads((saved / "generation_config.json").read_text())["temperature"] == 0


@pytest.mark.parametrize(
    "command", ["train --rounds 1 --per-round 1 --attribute none", "finetune --attribute gender"]
)
def test_a_model_that_would_load_otherwise_is_refused_before_training(
    run, options, monkeypatch, command
):
    monkeypatch.setattr(saving, "deepcopy", lambda _: open_model(options["model"]).load(0))
    monkeypatch.setattr(torch.Tensor, "backward", None)
    engine = ["--engine", "local"] if command.startswith("train") else []
    done = run(*command.split(), *engine, **{k: options[k] for k in ("corpus", "model", "out")})
    assert (done.code, "its logits differ" in done.text) == (2, True)
    assert not options["out"].exists()


def test_a_saved_whisper_gives_the_same_labels(shallow_models, tmp_path):
    model = open_model(shallow_models["whisper"])
    save_model(tmp_path / "saved", model, model.load(0), {})
    assert open_model(str(tmp_path / "saved")).labels("a", 1) == model.labels("a", 1)


def test_a_saved_model_states_the_language_that_it_was_trained_in(shallow_models, tmp_path):
    model = open_model(shallow_models["wav2vec2"], "de")
    save_model(tmp_path / "saved", model, model.load(0), {})
    assert open_model(str(tmp_path / "saved")).language == "de"
