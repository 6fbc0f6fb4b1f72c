"""Checkpoints as they are found on the Hub."""

import json
import os
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import fedasr
from fedasr.defenses.specs import Defenses, parse_defenses
from fedasr.errors import InputError, UnusableUtterance
from fedasr.hardware.machine import Hardware
from fedasr.models import ctc, lean
from fedasr.models.families import open_model
from fedasr.models.weights import hash_weights, open_weights, weights_of
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from server.audit.preparation import prepare
from tests import speech, tiny
from tests.speech import voice


def weights_hash(name, seed=0):
    return hash_weights(weights_of(open_model(str(name)).load(seed)))


def trained(model, spec="", precision="fp32", **training):
    network = model.load(0)
    parse_defenses(spec, layout=model.layout).alter_model(network, 0)
    example, hardware = model.example(voice("a"), "a"), Hardware("cpu", precision)
    train(model, network, [example] * 2, LocalTraining(**training), hardware, 0)
    return weights_of(network)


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
    model = open_model(tiny.copy_of(models[family], tmp_path, attn_implementation="someone/kernel"))
    network = model.load(0).train()
    assert model.layout.shapes
    assert asked == [False]
    assert "/" not in network.config._attn_implementation


class TestPickledWeights:
    @pytest.fixture
    def folder(self, models, tmp_path):
        safe = Path(tiny.copy_of(models["hubert"], tmp_path), "model.safetensors")
        torch.save(safetensors.torch.load_file(safe), tmp_path / "pytorch_model.bin")
        safe.unlink()
        return tmp_path

    def test_they_load_as_safetensors_do(self, folder, models):
        assert weights_hash(folder) == weights_hash(models["hubert"])
        assert hash_weights(open_weights(folder)) == hash_weights(
            open_weights(Path(models["hubert"]))
        )

    def test_code_in_them_is_not_run(self, folder):
        class Planted:
            def __reduce__(self):
                return os.mkdir, (str(folder / "ran"),)

        torch.save({"lm_head.weight": Planted()}, folder / "pytorch_model.bin")
        for read in (weights_hash, open_weights):
            with pytest.raises(InputError, match="more than tensors"):
                read(folder)
        assert not (folder / "ran").exists()

    def test_a_repository_of_them_is_not_sent_for_conversion(self, folder, monkeypatch):
        def cached_file(name, file, **_):
            return str(folder / file) if (folder / file).exists() else None

        library, started = transformers.modeling_utils, []
        monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
        # No request can leave, while the loader believes that it is online.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr(library, "is_offline_mode", lambda: False)
        monkeypatch.setattr(library, "cached_file", cached_file)
        monkeypatch.setattr(library, "has_file", lambda *_, **__: False)
        for converter in ("auto_conversion", "Thread"):
            monkeypatch.setattr(library, converter, lambda *_, **__: started.append(1))
        model = open_model(str(folder))
        model.check()
        model.name = "someone/hubert"
        assert (hash_weights(weights_of(model.load(0))), started) == (weights_hash(folder), [])


class TestAdapters:
    @pytest.fixture
    def folder(self, models, tmp_path):
        config = peft.LoraConfig(
            r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False
        )
        network = open_model(models["wav2vec2"]).load(0, stock=True)
        self.wrapped = peft.get_peft_model(network, config).eval()
        self.wrapped.save_pretrained(tmp_path / "adapters", save_embedding_layers=False)
        return tmp_path / "adapters"

    def test_they_sit_on_their_model_and_are_all_that_is_trained(self, folder):
        model = open_model(str(folder))
        example, start = model.example(voice("a"), "a"), GlobalModel.build(model, Defenses(), 0)
        assert model.loss(model.load(0).eval(), example) == self.wrapped(**example).loss
        saved = {model.layout.own_name(name) for name in open_weights(folder)}
        after = trained(model, mode="eval")
        assert {n for n in after if not after[n].equal(start.weights[n])} == start.trained == saved
        assert sum(map(model.layout.is_output, start.trained)) == 1

    @pytest.mark.filterwarnings("ignore:.*missing adapter keys")
    def test_a_missing_model_or_adapter_is_named(self, folder):
        path = folder / "adapter_config.json"
        config = json.loads(path.read_text())
        for change, cause in [
            ({"base_model_name_or_path": str(folder / "gone")}, "on which the adapters"),
            ({"base_model_name_or_path": None}, "must name its model"),
            ({"target_modules": ["q_proj", "v_proj"]}, "do not fit"),
        ]:
            path.write_text(json.dumps(config | change))
            with pytest.raises(InputError, match=cause):
                weights_hash(folder)


@pytest.mark.parametrize("has_head", [False, True])
def test_adapters_bring_a_head_and_a_vocabulary_of_their_own(models, tmp_path, has_head):
    base = Path(tiny.copy_of(models["wav2vec2"], tmp_path / "base"))
    rename_weights(base, lambda name: name if has_head else name.replace("lm_head", "project_q"))
    network = transformers.AutoModelForCTC.from_pretrained(
        base, vocab_size=4, ignore_mismatched_sizes=True
    )
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    wrapped = peft.get_peft_model(network, config).eval()
    wrapped.save_pretrained(folder := tmp_path / "adapters", save_embedding_layers=False)
    (folder / "vocab.json").write_text('{"<unk>": 0, "|": 1, "a": 2, "<pad>": 3}')
    model = open_model(str(folder))
    loaded, heard = model.load(0).eval(), torch.ones(1, 8000)
    assert loaded(heard).logits.equal(wrapped(heard).logits)
    assert (model.labels("a a", 1), loaded.config.pad_token_id) == ([2, 1, 2], 3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("trained", [None, ["embed_tokens", "proj_out"]])
def test_adapters_bring_whispers_added_tokens(shallow_models, tmp_path, trained):
    network = open_model(shallow_models["whisper"]).load(0, stock=True)
    network.resize_token_embeddings(270, mean_resizing=False)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=trained)
    wrapped = peft.get_peft_model(network, config).eval()
    for parameter in filter(lambda p: p.requires_grad, wrapped.parameters()):
        parameter.data += torch.randn_like(parameter)
    wrapped.save_pretrained(tmp_path)
    heard = {"input_features": torch.ones(1, 16, 200), "decoder_input_ids": torch.tensor([[265]])}
    assert (
        open_model(str(tmp_path))
        .load(0, stock=True)
        .eval()(**heard)
        .logits.equal(wrapped(**heard).logits)
    )


def rename_weights(folder, renamed):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    weights = {renamed(name): tensor for name, tensor in weights.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod."])
def test_a_compiled_models_checkpoint_takes_its_runs_tokenizer(shallow_models, tmp_path, prefix):
    original = shallow_models["whisper"]
    folder = Path(tiny.copy_of(original, tmp_path / "checkpoint-500"))
    rename_weights(folder, lambda name: prefix + name)
    for file in list(folder.glob("tokenizer*")):
        file.rename(tmp_path / file.name)
    assert weights_hash(folder) == weights_hash(original)
    assert open_model(str(folder)).labels("a", 1) == open_model(original).labels("a", 1)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda f: (f / "tokenizer_config.json").write_text("{"), "its tokenizer_config.json"),
        (lambda f: rename_weights(f, "net.".__add__), "It has net.model.decoder"),
        (lambda f: tiny.amend(f / "config.json", vocab_size=300), r"\(259, 16\).*\(300, 16\)"),
        (lambda f: tiny.amend(f / "config.json", num_mel_bins=128), r"\(128, 200\).*\(16, 200\)"),
        (lambda f: tiny.amend(f / "config.json", d_model="16"), "'d_model' expected int, got str"),
        (lambda f: tiny.amend(f / "generation_config.json", num_beams="2"), "generation_config"),
        (
            lambda f: tiny.amend(f / "processor_config.json", feature_extractor={"hop_length": ""}),
            "with its preprocessor_config.json",
        ),
    ],
    ids=["tokenizer", "cut off", "prefix", "head", "mel bins", "type", "decoding", "extractor"],
)
def test_the_part_that_is_missing_or_does_not_fit_is_named(shallow_models, tmp_path, spoil, cause):
    spoil(Path(tiny.copy_of(shallow_models["whisper"], tmp_path)))

    def load():
        (model := open_model(str(tmp_path))).check()
        model.transcribe(model.load(0), [voice("a")])

    with pytest.raises(InputError, match=cause):
        load()


def test_a_config_with_fewer_layers_than_the_weights_is_refused(models, tmp_path):
    with pytest.raises(InputError, match=r"encoder\.layers\.1\..*its config lacks"):
        weights_hash(tiny.copy_of(models["wav2vec2"], tmp_path, num_hidden_layers=1))


def test_a_generation_config_that_asks_for_a_dict_decodes_the_same(shallow_models, tmp_path):
    folder = tiny.copy_of(shallow_models["whisper"], tmp_path)
    settings = {"return_dict_in_generate": True, "_from_model_config": False}
    tiny.amend(tmp_path / "generation_config.json", **settings)
    plain, asking = open_model(shallow_models["whisper"]), open_model(folder)
    heard = [voice("a")]
    assert asking.transcribe(asking.load(0), heard) == plain.transcribe(plain.load(0), heard)


def test_a_whisper_without_a_padding_token_is_refused(shallow_models, tmp_path):
    with pytest.raises(InputError, match="no pad_token_id"):
        open_model(tiny.copy_of(shallow_models["whisper"], tmp_path, pad_token_id=None)).check()


def test_a_ctc_model_without_a_vocabulary_size_is_refused(shallow_models, tmp_path):
    with pytest.raises(InputError, match="vocabulary size"):
        open_model(tiny.copy_of(shallow_models["wav2vec2"], tmp_path, vocab_size=None)).check()


def test_a_defense_that_matches_no_tensor_is_refused():
    with pytest.raises(InputError, match="no front end"):
        parse_defenses("freeze").alter_model(torch.nn.Linear(2, 2), 0)


@pytest.mark.parametrize(("precision", "within"), [("fp32", 1e-3), ("bf16", 0.1)])
@pytest.mark.parametrize("family", ["wav2vec2", "hubert"])
def test_a_long_recording_gives_the_same_update_from_less_memory(
    models, monkeypatch, family, precision, within
):
    model = open_model(models[family])
    start = weights_of(model.load(0))

    def run():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: (sizes.append(tensor.numel()), tensor)[1], lambda tensor: tensor
        ):
            after = trained(model, "", precision, optimizer="sgd", lr=1.0)
        return torch.cat([(after[name] - start[name]).flatten() for name in start]), sum(sizes)

    whole, kept_whole = run()
    monkeypatch.setattr(ctc, "_SECONDS_KEPT_WHOLE", 0)
    monkeypatch.setattr(lean, "_FRAMES_A_PIECE", 7)
    recomputed, kept = run()
    assert (recomputed - whole).norm() < within * whole.norm()
    assert kept < 0.3 * kept_whole


def test_a_recording_that_would_not_fit_is_skipped_before_training(options, tmp_path):
    corpus = speech.write_manifest(tmp_path, speakers=6)
    speech.write_voice(tmp_path / "audio" / "male-speaker1-0.wav", seconds=121, rate=8000)
    (skip,) = prepare(fedasr.AuditConfig(**options | {"corpus": corpus})).plan.skipped
    assert "longer than the 120 s" in skip.reason


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("lora", "bypasses an adapter on q_proj"),
        ("lora:targets=output_dense|fc1", "no module is named 'fc1'.*output_dense"),
    ],
)
def test_an_adapter_that_would_never_train_is_refused(tmp_path, spec, cause):
    with pytest.raises(InputError, match=cause):
        trained(open_model(tiny.save_ctc(tmp_path, "wavlm")), spec)


def test_plain_lora_finds_the_queries_and_values_of_w2v_bert(tmp_path):
    after = trained(open_model(tiny.save_w2v_bert(tmp_path)), "lora", mode="eval")
    moved = {name.split(".")[-4] for name, t in after.items() if "lora_B" in name and t.any()}
    assert moved == {"linear_q", "linear_v"}


def test_a_model_with_relative_positions_takes_shorter_recordings(tmp_path):
    model = open_model(tiny.save_w2v_bert(tmp_path))
    model.check_length(40)
    with pytest.raises(UnusableUtterance, match="longer than the 40 s"):
        model.check_length(41)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_centering_example_trains_only_matrices(models, example_plugins, precision):
    model = open_model(models["wav2vec2"])
    start, after = weights_of(model.load(0)), trained(model, "centering:Center", precision)
    assert {start[name].ndim for name in start if not start[name].equal(after[name])} == {2}
