"""The vocabularies and languages of checkpoints as they are found on the Hub."""

import string
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

import fedasr
from fedasr.errors import InputError, UnusableUtterance
from fedasr.models.families import open_model
from fedasr.models.saving import save_model
from fedasr.models.spelling import spell
from fedasr.models.weights import hash_weights, shapes_of, weights_of
from server.audit.preparation import prepare
from tests import speech, tiny
from tests.speech import voice

RUSSIAN = "абвгдежзийклмнопрстуфхцчшь"
LANGUAGES = {"eng": tiny.vocabulary_of(string.ascii_lowercase), "rus": tiny.vocabulary_of(RUSSIAN)}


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
        save_model(tmp_path / "saved", model, model.load(0), {})
        again = open_model(str(tmp_path / "saved"))
        assert again.labels("да нет", 5) == model.labels("да нет", 5)
        assert hash_weights(weights_of(again.load(0))) == hash_weights(weights_of(model.load(0)))
        assert again.layout.shapes == model.layout.shapes
        with pytest.raises(InputError, match="--language rus"):
            open_model(str(tmp_path / "saved"), "en").check()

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
        folder = tiny.copy_of(models["whisper"], tmp_path, vocab_size=261)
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
        folder = tiny.copy_of(models["whisper"], tmp_path, vocab_size=51_870, eos_token_id=50_256)
        assert open_model(folder).labels("a", 1) == open_model(models["whisper"]).labels("a", 1)

    def test_a_language_model_is_not_needed(self, models, tmp_path):
        for path in Path(tiny.copy_of(models["wav2vec2"], tmp_path)).glob("*_config.json"):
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

    @pytest.mark.parametrize(
        ("language", "text", "spelled"),
        [
            ("de", "2.400 Euro", "ZWEITAUSENDVIERHUNDERT EURO"),
            ("de-ch", "2'400", "ZWEITAUSENDVIERHUNDERT"),
            ("de", "2,5 am 3.10.", "ZWEI KOMMA FUNF AM DREI ZEHN"),
            ("fr", "10\u202f000 euros", "DIX MILLE EUROS"),
            ("es-MX", "2,400", "DOS MIL CUATROCIENTOS"),
            ("en-us", "1,00,000.5", "ONE HUNDRED THOUSAND POINT FIVE"),
            ("en", "10 000 or 5 100", "TEN THOUSAND OR FIVE ONE HUNDRED"),
        ],
    )
    def test_a_number_is_read_as_its_language_writes_it(self, language, text, spelled):
        assert spell(text, string.ascii_uppercase, language) == spelled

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


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("generation_config.json", {"language": "<|hi|>"}),
        ("tokenizer_config.json", {"language": "Hindi"}),
        ("config.json", {"forced_decoder_ids": [[1, 275]]}),
    ],
)
def test_the_language_that_whisper_states_is_the_default(models, tmp_path, file, settings):
    folder = tiny.copy_of(models["whisper"], tmp_path)
    tiny.amend(tmp_path / file, **settings)
    model, conflict = open_model(folder, "hi-IN"), open_model(folder, "english")
    assert (open_model(folder).language, model.language, model.notes) == ("hi", "hi", [])
    clients = fedasr.AuditConfig(corpus="demo", out="out").clients
    assert "hi, which is used" in open_model(folder, clients.language).notes[0]
    assert conflict.notes == ["The checkpoint states the language hi, and --language is en."]


def test_a_generation_config_that_leaves_the_language_open_hides_none(models, tmp_path):
    folder = tiny.copy_of(models["whisper"], tmp_path, forced_decoder_ids=[[1, 275]])
    tiny.amend(tmp_path / "generation_config.json", forced_decoder_ids=[[1, None], [2, 358]])
    assert open_model(folder).language == "hi"


@pytest.mark.parametrize(
    ("listed", "language"), [("de", "de"), ("[sv-SE]", "sv"), ("[no]", "no"), ("[de, fr]", "en")]
)
def test_a_model_card_can_state_the_language(models, tmp_path, listed, language):
    folder = tiny.copy_of(models["wav2vec2"], tmp_path)
    (tmp_path / "README.md").write_text(f"---\nlanguage: {listed}\n---\n")
    assert open_model(folder).language == language


def test_a_trainers_checkpoint_takes_the_language_of_its_runs_card(models, tmp_path):
    (tmp_path / "README.md").write_text("---\nlanguage: Hindi\n---\n")
    assert open_model(tiny.copy_of(models["whisper"], tmp_path / "checkpoint-5")).language == "hi"


def test_an_audit_records_the_language_that_it_took_from_the_checkpoint(options, tmp_path):
    folder = tiny.copy_of(options["model"], tmp_path / "model", language="de")
    assert prepare(fedasr.AuditConfig(**options | {"model": folder})).config.language == "de"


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
