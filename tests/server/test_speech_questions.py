"""Who spoke, and what was said."""

import pickle

import numpy as np
import pytest

import clients.app
import clients.client
import fedasr
import server.federation.uploads
import server.questions.speaker
from attacks.linking import link_plain
from fedasr.options.base import Speech
from fedasr.planning.speakers import read_speakers
from fedasr.progress import silent
from fedasr.statistics.matching import Pairs, pick_among_sentences
from fedasr.statistics.verdict import Evidence
from server.audit.preparation import prepare
from server.engines.flower import FlowerEngine
from tests import speech
from tests.grid import DirectGrid
from tests.running import audited

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def asking(options, shallow_models, pairs):
    del options["attack"], options["attribute"]
    return options | {"corpus": pairs, "model": shallow_models["whisper"]}


def test_two_updates_of_one_voice_are_linked(asking, tmp_path):
    # A pitch varies by 3% between recordings, so each speaker's is well above the one before.
    asking["corpus"] = speech.write_pairs(tmp_path, pitch_of=lambda number: 200 * 1.13**number)
    result = fedasr.audit(**asking, attribute="Speaker")
    assert (result.kind, result.verdict, result.n_speakers) == ("speaker", "leaks", 24)
    assert result.eer < 0.25 < 0.5 < result.top1
    assert result.best.eer_ci95[0] <= result.eer < result.best.eer_ci95[1]
    # Each half has 12 speakers, and only the 6 of one gender are compared.
    assert result.candidates == 6
    assert result.baselines["audio"].eer < 0.1 < result.baselines["duration"].eer
    assert "the microphone or the room" in result.headline
    assert fedasr.Result.load(asking["out"]) == result


@pytest.mark.parametrize(
    ("change", "most"),
    [({}, 0.6), ({"optimizer": "sgd", "lr": 0.1}, 0.1), ({"steps": 3}, 0.6)],
    ids=str,
)
def test_the_text_is_read_off_an_update(asking, wide_whisper, change, most):
    asking["model"] = wide_whisper
    result = fedasr.audit(**asking | change, attribute="text", max_per_class=3)
    assert (result.kind, result.verdict, result.n_targets) == ("text", "leaks", 12)
    assert result.wer <= most < result.guess_wer
    assert result.word_f1 > 0.45 > result.guess_word_f1
    assert result.examples[0][0].split()[0] == result.examples[0][1].lower().split()[0]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_freezing_the_embeddings_does_not_hide_the_text(asking, wide_whisper, precision):
    asking |= {"model": wide_whisper, "precision": precision, "max_per_class": 3}
    frozen = {"defense": "freeze:train=decoder.layers", "optimizer": "sgd", "lr": 0.1}
    result = fedasr.audit(**asking | frozen, attribute="text")
    assert (result.verdict, result.best_attack, result.wer < 0.1) == ("leaks", "reading", True)
    assert result.attacks["label-set"].reasons[0].code == "constant"


def test_a_ctc_models_sentence_is_picked_from_a_list(asking, shallow_models):
    result = fedasr.audit(
        **asking | {"model": shallow_models["wav2vec2"]}, attribute="text", max_per_class=5
    )
    assert (result.verdict, result.best_attack, result.wer) == ("leaks", "label-set", 1)
    assert result.top1 > 0.4
    assert result.headline.startswith("The server can pick what was said")


def test_where_no_attack_applies_the_text_is_inconclusive(asking):
    result = fedasr.audit(
        **asking, attribute="text", defense="freeze:train=encoder", max_per_class=1
    )
    assert (result.verdict, "what it reads is empty" in result.headline) == ("inconclusive", True)


def test_one_text_for_all_is_inconclusive_and_emotions_are_paired(asking, tmp_path):
    asking["corpus"] = f"ravdess:{speech.write_ravdess(tmp_path / 'r', actors=8, emotions=[2, 5])}"
    overview = fedasr.audit(**asking, attack="gram,text")
    text, speaker = (fedasr.Result.load(asking["out"] / name) for name in ("text", "speaker"))
    assert (text.verdict, "everyone says the same" in text.headline) == ("inconclusive", True)
    assert speaker.warnings[0] == "The text is shared, so each pair is of two emotions."
    assert list(overview.questions) == ["speaker", "text", "gender", "emotion"]


def test_one_pass_answers_every_question_on_one_page(asking, run, monkeypatch):
    calls, train = [], clients.client.train
    monkeypatch.setattr(clients.client, "train", lambda *args: calls.append(1) or train(*args))
    done = run("audit", "--fail-on-leak", **asking, max_per_class=4)
    assert (done.code, len(calls)) == (3, 16)
    overview = fedasr.Result.load(asking["out"])
    assert list(overview.questions) == ["speaker", "text", "gender"]
    assert set(overview.not_tested) == {"age", "accent", "emotion", "dysarthria", "audio"}
    assert "no trap for this model" in overview.not_tested["audio"]
    kinds = [fedasr.Result.load(asking["out"] / name).kind for name in overview.questions]
    assert kinds == ["speaker", "text", "audit"]
    assert "Age, accent, emotion, dysarthria. The corpus has no such labels." in done.text
    assert "To stop that, turn on differential privacy" in overview.headline
    assert run("report", asking["out"] / "gender").code == 0
    for name in overview.questions:
        assert '<a href="../report.html">' in (asking["out"] / name / "report.html").read_text()


def test_updates_that_share_one_of_their_sentences_are_not_compared():
    orders = [("ab", "cd"), ("ac", "bd")] * 12
    ids, said = [str(n // 2) for n in range(48)], [list(half) for each in orders for half in each]
    question = Pairs.of(ids, [""] * 48, said, 0)
    firsts, seconds = question.samples.T
    compared = [{*said[firsts[i]]} & {*said[seconds[j]]} for i, j in np.argwhere(question._wrong)]
    assert (len(compared) > 100, any(compared)) == (True, False)


def test_a_captures_transcripts_lose_their_tags_as_a_corpuss_do(tmp_path):
    (labels := tmp_path / "said.csv").write_text("speaker,text\nann,[noise] Open it <unk>\n")
    assert read_speakers(Speech(str(labels), "text")).texts == {"ann": ["Open it"]}


def test_a_corpus_without_pairs_or_labels_is_audited_for_its_text(asking, manifest, run, tmp_path):
    rows = [
        {"path": manifest.parent / row["path"], "text": row["text"], "speaker": row["speaker"]}
        for row in speech.read_rows(manifest)[:4]
    ]
    asking["corpus"] = speech.write_table(tmp_path / "bare.csv", rows)
    overview = fedasr.audit(**asking)
    assert list(overview.questions) == ["text"]
    assert "2 different utterances each" in overview.not_tested["speaker"]
    assert run("audit", attribute="speaker", **asking).code == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"attribute": "speaker", "folds": 3}, "no use for --folds"),
        ({"attribute": "text", "shadow_lr": 1}, "no use for --shadow-lr"),
        ({"attribute": "text", "attack": "gram"}, "cannot be attacked by gram"),
        ({"attribute": "gender", "attack": "reading"}, "cannot be attacked by reading"),
        ({"attack": "gramm"}, "Unknown attack"),
        ({"classes": "a,b"}, "needs --attribute"),
    ],
)
def test_an_option_that_the_question_cannot_use_is_refused(asking, run, change, cause):
    refused = run("audit", **asking | change)
    assert (refused.code, cause in refused.text) == (2, True), refused.text


@pytest.mark.parametrize(
    ("question", "defenses"),
    [
        ("speaker", {"cohort": 2, "rounds": 2, "attack": "cross"}),
        ("text", {"defense": "local-dp:epsilon=1"}),
    ],
    ids=["speaker", "text"],
)
def test_both_engines_agree_under_a_defense(
    asking, shallow_models, tmp_path, monkeypatch, question, defenses
):
    asking["model"] = shallow_models["wav2vec2" if question == "speaker" else "whisper"]
    asking |= defenses | {"attribute": question, "max_per_class": 4 if question == "speaker" else 2}
    monkeypatch.setattr("server.audit.ceiling._MOST_DRAWS", 16)
    local = fedasr.audit(**asking)
    monkeypatch.setenv("FEDASR_CACHE", str(tmp_path / "flower"))
    config = fedasr.AuditConfig(**asking)
    grid = DirectGrid(clients.app.app, 2, config.to_run_config())
    assert audited(prepare(config), FlowerEngine(config.clients, grid), silent) == local
    if "defense" in defenses:
        assert (local.verdict, round(local.bound, 3)) == ("inconclusive", 0.553)
        assert "No attack can exceed 55%" in local.headline


def test_defenses_are_compared_on_the_speaker_and_the_text(asking, run):
    quick = {"training_rounds": 1, "server_rates": 1, "test_utterances": 3, "max_per_class": 6}
    quick["attack"] = "cross,label-set"
    specs = ["--defense", "local-dp:epsilon=1", "--defense", "freeze:train=encoder"]
    done = run("compare", *specs, attribute="text,speaker", **asking | quick)
    assert done.code == 0, done.text
    comparison = fedasr.Result.load(asking["out"])
    assert [audit.verdict for audit in comparison.undefended.audits.values()] == ["leaks"] * 2
    assert [defense.meets_limit for defense in comparison.defenses] == [True, False]


def test_no_transcript_or_targets_id_reaches_the_attacks(asking, pairs, monkeypatch):
    handed, link = [], server.questions.speaker.link_updates
    extract = server.federation.uploads.extract_features

    def linking(suite, rounds, load, layout, folds):
        # Each fold is told its shadows' speakers, who are the other fold's targets.
        for fold, speakers in folds:
            assert not set(speakers) & set(truth.split.speakers[fold.targets])
        handed.append((rounds, [fold for fold, _ in folds]))
        return link(suite, rounds, load, layout, folds)

    def extracting(featurizers, layout, before, after, trained):
        handed.append((featurizers, layout, list(before), list(after), trained))
        return extract(featurizers, layout, before, after, trained)

    asking |= {"max_per_class": 4, "attack": "cross,text"}
    truth = prepare(fedasr.AuditConfig(**asking | {"attack": ""}, attribute="speaker")).plan
    monkeypatch.setattr(server.questions.speaker, "link_updates", linking)
    monkeypatch.setattr(server.federation.uploads, "extract_features", extracting)
    fedasr.audit(**asking)
    seen, rows = pickle.dumps(handed), speech.read_rows(pairs)
    assert len(handed) == 16 + 1
    assert not [row for row in rows if any(row[k].encode() in seen for k in ("text", "speaker"))]


def linked(pairs, linkers, permutations=99):
    return pairs.test(linkers, (permutations, 0), Evidence(0, 0, (), ()))


def test_shuffled_speakers_rarely_leak():
    """The updates do come in pairs, and tell the gender, but not the pairs that the ids say."""
    alarms, genders = [], np.repeat(np.arange(24) % 2, 2)
    ids = [str(sample // 2) for sample in range(48)]
    pairs = Pairs.of(ids, genders.astype(str), [["a"], ["b"]] * 24, 0)
    for seed in range(100):
        rng = np.random.default_rng(seed)
        values = np.repeat(rng.standard_normal((24, 30)), 2, 0) + 3 * genders[:, None]
        values += 0.5 * rng.standard_normal(values.shape)
        for gender in (0, 1):
            values[genders == gender] = rng.permutation(values[genders == gender])
        forms = dict(enumerate(zip(*link_plain(values, pairs.folds), strict=True)))
        alarms.append(any(each.verdict == "leaks" for each in linked(pairs, forms).values()))
    assert 0 < np.mean(alarms) <= 0.08


def test_shuffled_transcripts_rarely_leak():
    """The reading is perfect, but of another speaker's two texts."""
    speakers, said = [str(n // 2) for n in range(48)], list(map(str, range(48)))

    def leaks(order, seed):
        matches, evidence = {"": np.eye(48)[order.flatten()]}, Evidence(0, 0, (), ())
        scores = pick_among_sentences(matches, speakers, said, (199, seed), evidence, None)
        return scores[""].verdict == "leaks"

    own = np.arange(48).reshape(-1, 2)
    assert leaks(own, 0)
    alarms = [leaks(np.random.default_rng(seed).permutation(own), seed + 1) for seed in range(200)]
    assert 0 < np.mean(alarms) <= 0.08


def test_the_rates_match_a_case_worked_by_hand():
    """In each half, three speakers' pairs beat all others, and the fourth's loses to all."""
    question = Pairs.of([str(n // 2) for n in range(16)], [""] * 16, [["a"], ["b"]] * 8, 0)
    links = []
    for fold in question.split.folds:
        speakers = question.split.speakers[fold.targets]
        links.append((speakers[:, None] == speakers) * np.where(speakers == speakers[0], -1.0, 1))
    result = linked(question, {"": links})[""]
    assert (result.eer, result.linked, result.top1) == (0.25, 0.75, 0.75)
