"""The gate, the store and what is shown of real people's speech, all without any option."""

import json
import shutil
from pathlib import Path

import pytest

import fedasr
from fedasr.plugins import USER_DIRECTORY
from fedasr.report.findings import row_of
from fedasr.report.render import render
from fedasr.report.terminal import Console
from server.audit.preparation import prepare
from tests import speech

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.mark.parametrize(
    ("change", "verdict", "code"),
    [
        ({}, "leaks", 3),
        ({"steps": 0}, "inconclusive", 3),
        ({"defense": "local-dp:epsilon=1"}, "inconclusive", 0),
        ({"defense": "local-dp:epsilon=8"}, "inconclusive", 3),
    ],
)
def test_a_gate_passes_only_on_a_proof_or_on_not_detected(
    options, run, shared_store, change, verdict, code
):
    done = run("audit", "--fail-on-leak", **options | change, max_per_class=2 if change else 6)
    result = fedasr.Result.load(options["out"])
    assert (result.verdict, done.code) == (verdict, code)
    assert result.model_copy(update={"verdict": "not detected"}).passes


def test_a_file_that_a_users_defense_reads_is_never_answered_from_the_store(
    options, tmp_path, monkeypatch
):
    monkeypatch.setenv(USER_DIRECTORY, str(tmp_path))
    (tmp_path / "scaled_by_file.py").write_text(
        "import fedasr\n"
        "class Scale(fedasr.Defense):\n"
        "    def alter_update(self, update, rng):\n"
        f"        factor = float(open({str(tmp_path / 'factor')!r}).read())\n"
        "        return {name: factor * tensor for name, tensor in update.items()}\n"
    )
    ceilings = []
    for factor in "01":
        (tmp_path / "factor").write_text(factor)
        result = fedasr.audit(**options, defense="clip+scaled_by_file:Scale", max_per_class=2)
        ceilings.append(result.ceiling)
        assert result.run.stored == 0
    assert ceilings == [0.5, 1]


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_real_sentences_are_shown_only_on_request(
    options, pairs, wide_whisper, run, shared_store, is_asked_for
):
    options |= {"corpus": pairs, "model": wide_whisper, "attribute": "text", "attack": "text"}
    options["where"] = "speaker=" + "|".join(f"speaker{number}" for number in range(6))
    done = run("audit", *["--show-speech"] * is_asked_for, **options)
    out, sentences = options["out"], [row["text"] for row in speech.read_rows(pairs)[:12]]
    shown = [
        done.text,
        repr(result := fedasr.Result.load(out)),
        str(row_of(result)),
        (out / "report.html").read_text(),
        *(f.read_text() for f in out.glob("tables/*.md")),
    ]
    assert any(sentence in text for sentence in sentences for text in shown) == is_asked_for
    assert all(sentence in (out / "predictions.csv").read_text() for sentence in sentences)


def test_an_old_overview_is_drawn_without_its_quotation(tmp_path, run):
    stored = json.loads((Path(__file__).parents[1] / "releases/0.2.0/overview.json").read_text())
    stored["questions"]["text"]["sentence"] = 'The server can read what was said, such as "my pin"'
    (tmp_path / "result.json").write_text(json.dumps(stored))
    for flags in ([], ["--show-speech"]):
        assert run("report", tmp_path, *flags).code == 0
        assert ("my pin" in (tmp_path / "report.html").read_text()) == bool(flags)


def test_terminal_escapes_reach_no_terminal_page_or_table(options, run, capsys):
    done = run("audit", **options, defense="freeze:train=\x1b[2J")
    assert (done.code, "\x1b" in done.text) == (2, False)
    result = fedasr.audit(**options, max_per_class=2)
    result.classes = {f"\x1b[2J{name}": count for name, count in result.classes.items()}
    result.warnings.append("\x1b]0;title\x07")
    render(result).write(options["out"])
    Console().print_page(render(result), options["out"])
    written = [options["out"] / "report.html", *options["out"].glob("tables/*")]
    assert not any(
        "\x1b" in text for text in [capsys.readouterr().out, *map(Path.read_text, written)]
    )


@pytest.mark.parametrize("field", ["attacks", "classes"])
def test_a_result_with_an_emptied_field_is_refused_without_a_traceback(tmp_path, run, field):
    stored = json.loads((Path(__file__).parents[1] / "releases/0.2.0/audit.json").read_text())
    (tmp_path / "result.json").write_text(json.dumps(stored | {field: {}}))
    done = run("report", tmp_path)
    assert (done.code, "is damaged" in done.text) == (2, True)


def test_a_store_that_is_a_link_is_cleared_and_stays_one(options, tmp_path, run):
    fedasr.audit(**options | {"max_per_class": 2})
    store = tmp_path / "cache" / "store"
    store.symlink_to(shutil.move(store, tmp_path / "elsewhere"))
    assert run("cache", "--clear").code == 0
    assert (store.is_symlink(), list(store.iterdir())) == (True, [])


def test_a_speaker_who_is_in_two_classes_is_reported(options, tmp_path):
    rows = speech.read_rows(corpus := speech.write_manifest(tmp_path / "two", 4, utterances=2))
    rows[0]["gender"] = "male" if rows[0]["gender"] == "female" else "female"
    result = fedasr.audit(**options | {"corpus": speech.write_table(corpus, rows)})
    assert any(f"count in each: {rows[0]['speaker']}." in warning for warning in result.warnings)


def test_an_audit_of_several_rounds_keeps_no_weights_and_is_not_trained_again(options, tmp_path):
    first, again = (fedasr.audit(**options, rounds=3, max_per_class=2) for _ in range(2))
    assert (first.run.trained, again.run.trained, again.attacks) == (12, 0, first.attacks)
    assert not list(tmp_path.glob("cache/**/tensors/*"))


def test_synthetic_shadows_do_not_make_real_targets_synthetic(options):
    config = fedasr.AuditConfig(**options, shadow_corpus="demo", max_per_class=2)
    assert not prepare(config).plan.synthetic
    swapped = {"corpus": "demo", "shadow_corpus": options["corpus"], "max_per_class": 2}
    assert "synthetic" in fedasr.audit(**options | swapped).headline
