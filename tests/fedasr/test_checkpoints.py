"""Checkpoints as they are found on the Hub."""

import json
import os
import shutil
import string
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import torch
import transformers

import fedasr
from fedasr.defenses.channel import Channel
from fedasr.defenses.specs import parse_channel
from fedasr.errors import InputError, UnusableUtterance
from fedasr.hardware.machine import Hardware
from fedasr.models import ctc, recomputing
from fedasr.models.families import open_model
from fedasr.models.weight_files import open_weights
from fedasr.models.weights import hash_weights, shapes_of, weights_of
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from server.audit.preparation import prepare
from tests import speech, tiny
from tests.speech import voice

RUSSIAN = "абвгдежзийклмнопрстуфхцчшь"
LANGUAGES = {"eng": tiny.vocabulary_of(string.ascii_lowercase), "rus": tiny.vocabulary_of(RUSSIAN)}


def weights_hash(name, seed=0):
    return hash_weights(weights_of(open_model(str(name)).load(seed)))


def trained(model, spec="", precision="fp32", **training):
    network = model.load(0)
    parse_channel(spec, layout=model.layout).alter_model(network, 0)
    example, hardware = model.example(voice("a"), "a"), Hardware("cpu", precision)
    train(model, network, [example] * 2, LocalTraining(**training), hardware, 0)
    return weights_of(network)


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


class TestPickledWeights:
    @pytest.fixture
    def folder(self, models, tmp_path):
        safe = Path(copy_of(models["hubert"], tmp_path), "model.safetensors")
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
        example, start = model.example(voice("a"), "a"), GlobalModel.build(model, Channel(), 0)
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


class TestVocabularies:
    def test_one_in_lower_case_gets_its_letters(self, tmp_path):
        vocabulary = LANGUAGES["eng"]
        model = open_model(tiny.save_ctc(tmp_path, "wav2vec2", vocabulary, do_lower_case=True))
        assert model.labels("Open UP", 5) == [vocabulary[letter] for letter in "open|up"]

    @pytest.mark.parametrize(("space", "labels"), [({" ": 4}, [2, 4, 3]), ({}, [2, 3])])
    def test_one_may_have_a_plain_space_or_none(self, tmp_path, space, labels):
        vocabulary = {"<pad>": 0, "<unk>": 1, "a": 2, "b": 3} | space
        folder = tiny.save_ctc(tmp_path, "wav2vec2", vocabulary, {"vocab_size": len(vocabulary)})
        assert open_model(folder).labels("a b", 5) == labels

    def test_the_language_chooses_among_several(self, tmp_path):
        folder = tiny.save_ctc(tmp_path, "wav2vec2", LANGUAGES, target_lang="eng")
        assert open_model(folder, "rus").labels("Всё", 5) == [LANGUAGES["rus"][c] for c in "все"]
        with pytest.raises(UnusableUtterance, match="--language"):
            open_model(folder).labels("дверь", 5)
        with pytest.raises(InputError, match=r"no language 'ru'. It has: rus, eng"):
            open_model(folder, "ru").check()

    def test_mms_loads_the_adapters_and_the_head_of_its_language(self, tmp_path):
        config = {"adapter_attn_dim": 4, "do_stable_layer_norm": True}
        folder = tiny.save_ctc(tmp_path, "wav2vec2", LANGUAGES, config, target_lang="eng")
        with pytest.raises(InputError, match=r"no adapter\.rus\.safetensors"):
            open_model(folder, "rus").check()
        english = open_model(folder).load(0)._get_adapters()
        russian = {name: t.detach()[:31] + 1 for name, t in english.items()}
        safetensors.torch.save_file(russian, tmp_path / "adapter.rus.safetensors")
        model = open_model(folder, "rus")
        weights = weights_of(model.load(0))
        assert all(weights[name].equal(tensor) for name, tensor in russian.items())
        assert model.layout.shapes == shapes_of(weights)
        assert model.loss(model.load(0), model.example(voice("a"), "да")).isfinite()

    def test_mms_is_saved_in_its_language(self, tmp_path):
        config = {"adapter_attn_dim": 4, "do_stable_layer_norm": True}
        folder = tiny.save_ctc(tmp_path, "wav2vec2", LANGUAGES, config, target_lang="eng")
        english = open_model(folder).load(0)._get_adapters()
        russian = {name: t.detach()[:31] + 1 for name, t in english.items()}
        safetensors.torch.save_file(russian, tmp_path / "adapter.rus.safetensors")
        model = open_model(folder, "rus")
        model.save(model.load(0), tmp_path / "saved")
        again = open_model(str(tmp_path / "saved"), "rus")
        assert again.labels("да нет", 5) == model.labels("да нет", 5)
        assert hash_weights(weights_of(again.load(0))) == hash_weights(weights_of(model.load(0)))
        assert again.layout.shapes == model.layout.shapes
        with pytest.raises(InputError, match="--language rus"):
            open_model(str(tmp_path / "saved")).check()

    @pytest.mark.parametrize(
        ("tokens", "stated", "blank"),
        [
            ("a b | <unk> <pad>", 0, 4),
            ("| a b <unk> <pad>", 0, 4),
            ("a b | <unk> <pad>", None, 4),
            ("<s> <pad> | a b", 0, 0),
            ("_ <unk> | a b", 0, 0),
        ],
    )
    def test_the_blank_is_never_a_letter(self, tmp_path, tokens, stated, blank):
        vocabulary = {token: id_ for id_, token in enumerate(tokens.split())}
        config = {"vocab_size": 5, "pad_token_id": stated}
        model = open_model(tiny.save_ctc(tmp_path, "wav2vec2", vocabulary, config))
        network, example = model.load(0).eval(), model.example(voice("a"), "a b")
        scores = network(example["input_values"]).logits.log_softmax(-1).transpose(0, 1)
        loss = torch.nn.functional.ctc_loss(scores, example["labels"], [len(scores)], [3], blank)
        assert model.loss(network, example).item() == pytest.approx(loss.item())
        network.lm_head.bias.data[blank] = 99
        assert model.transcribe(network, [voice("a")]) == [""]

    def test_one_without_a_blank_is_refused(self, tmp_path):
        folder = tiny.save_ctc(tmp_path, "wav2vec2", {"a": 0, "<pad>": 1}, {"vocab_size": 1})
        with pytest.raises(InputError, match=r"0, is that of 'a'.* 1\."):
            open_model(folder).check()

    def test_one_of_phonemes_takes_each_as_a_label(self, tmp_path):
        vocabulary = tiny.vocabulary_of(["hh", "ah", "l", "ow", "w", "er", "d"])
        model = open_model(tiny.save_ctc(tmp_path, "wav2vec2", vocabulary))
        assert model.labels("hh ah l ow w er l d", 5) == [5, 6, 7, 8, 9, 10, 7, 11]
        assert model.decode([5, 6, 7]) == "hh ah l"
        with pytest.raises(UnusableUtterance, match="phonemes, such as ah er hh"):
            model.labels("lwd", 5)

    def test_whisper_spells_with_letters_that_were_added(self, models, tmp_path):
        folder = copy_of(models["whisper"], tmp_path, vocab_size=261)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(list("ሰላም"))
        tokenizer.save_pretrained(folder)
        model = open_model(folder)
        labels = model.labels("ላሰ", 1)
        assert (labels[-3:], model.decode(labels)) == ([260, 259, 256], " ላሰ")
        assert model.text_of([[257], *([id_] for id_ in labels)]) == "ላሰ"
        with pytest.raises(UnusableUtterance, match="no output for"):
            model.labels("ም", 1)

    def test_added_letters_do_not_make_whisper_multilingual(self, models, tmp_path):
        folder = copy_of(models["whisper"], tmp_path, vocab_size=51_870, eos_token_id=50_256)
        assert open_model(folder).labels("a", 1) == open_model(models["whisper"]).labels("a", 1)

    def test_a_language_model_is_not_needed(self, models, tmp_path):
        for path in Path(copy_of(models["wav2vec2"], tmp_path)).glob("*_config.json"):
            path.write_text(path.read_text().replace("2Processor", "2ProcessorWithLM"))
        assert open_model(str(tmp_path)).labels("a", 1) == [6]

    @pytest.mark.parametrize(
        ("text", "spelled"),
        [
            ("It\u2019s $5 & 10% off", "IT'S FIVE DOLLARS AND TEN PERCENT OFF"),
            ("Straße\u00a0\u2014 søn, \ufb01ne cafe\u0301\u2026", "STRASSE SON FINE CAFE"),
        ],
    )
    def test_what_is_spoken_is_spelled_out(self, models, text, spelled):
        model = open_model(models["wav2vec2"])
        assert model.decode(model.labels(text, 9)) == spelled

    @pytest.mark.parametrize("text", ["open дверь", "你好", "दिन", "five ¥"])
    def test_what_has_no_spelling_is_refused(self, models, text):
        with pytest.raises(UnusableUtterance, match="cannot spell"):
            open_model(models["wav2vec2"]).labels(text, 9)

    def test_a_tokenizer_that_loses_a_letter_is_caught(self, tmp_path):
        with pytest.raises(UnusableUtterance, match="its labels lack é"):
            open_model(tiny.save_moonshine(tmp_path)).labels("café", 9)


def test_dropped_accents_are_noted(options, tmp_path):
    corpus = speech.write_manifest(tmp_path, speakers=6)
    corpus.write_text(corpus.read_text().replace("green", "grün"), encoding="utf-8")
    notes = prepare(fedasr.AuditConfig(**options | {"corpus": corpus})).plan.notes
    assert "The model has no ü, so it trained on the nearest spelling of 2 transcripts." in notes


def test_a_defense_that_matches_no_tensor_is_refused():
    with pytest.raises(InputError, match="no front end"):
        parse_channel("freeze").alter_model(torch.nn.Linear(2, 2), 0)


class TestWhispersLanguages:
    def test_one_that_only_later_whispers_have_is_refused(self):
        with pytest.raises(InputError, match="no language 'yue'"):
            open_model("openai/whisper-tiny", "yue").check()

    @pytest.mark.parametrize(
        ("language", "text", "is_whole"),
        [("hi", "मुझे कल सुबह बाज़ार जाकर अपने परिवार के लिए ताज़ी सब्ज़ियाँ खरीदनी हैं", True)]
        + [(language, " ".join(["la"] * 99), False) for language in ("en", "hi")],
        ids=["speech", "english runaway", "other runaway"],
    )
    def test_only_a_runaway_decoding_is_cut(self, language, text, is_whole):
        model = open_model("openai/whisper-tiny", language)
        tokens = [model.config.decoder_start_token_id, *model.labels(text, 4)]

        def generate(max_new_tokens, **_):
            return torch.tensor([tokens[: 4 + max_new_tokens]])

        network = SimpleNamespace(generate=generate, device="cpu", get_encoder=torch.nn.Identity)
        (heard,) = model.transcribe(network, [voice("a", seconds=4)])
        assert (heard.strip() == text) == is_whole
        assert language != "en" or len(heard.split()) == 30

    def test_a_generation_config_without_them_is_completed(self):
        model = open_model("openai/whisper-tiny", "de")
        network = model.load(0, stock=True)
        whole = network.generation_config
        network.generation_config = transformers.GenerationConfig.from_model_config(network.config)
        model.prepare(network)
        for key in ("lang_to_id", "task_to_id", "is_multilingual", "no_timestamps_token_id"):
            assert getattr(network.generation_config, key) == getattr(whole, key)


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
    monkeypatch.setattr(recomputing, "_FRAMES_A_PIECE", 7)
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
