"""Runs that share an output folder, and the overview of all questions."""

import errno
import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

import fedasr
from experiments.studies.paper import reproduce
from fedasr.options.studies import CompareConfig, TrainConfig, from_run_config
from fedasr.report.output import check_inputs_stay, set_aside, write_report
from fedasr.storage.files import check_output, occupied
from server.audit import audit
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for
from tests.releases.stored import stored

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def everything(options, pairs, shallow_models):
    quick = {"model": shallow_models["wav2vec2"], "attack": "gram", "max_per_class": 4}
    return options | quick | {"corpus": pairs, "attribute": ""}


def test_writers_at_the_same_moment_each_keep_a_whole_set_of_files(tmp_path):
    result, start = stored("audit", "0.1.0"), threading.Barrier(4)

    def write(number):
        own = result.model_copy(update=dict.fromkeys(("headline", "command"), f"writer-{number}"))
        start.wait()
        write_report(tmp_path, own, {"predictions.csv": own.headline})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    writers = {
        fedasr.Result.load(path.parent).headline: path.parent for path in tmp_path.rglob("*.json")
    }
    assert len(writers) == 4
    for writer, folder in writers.items():
        assert all(writer in (folder / n).read_text() for n in ("predictions.csv", "report.html"))


def test_a_full_disk_or_a_kill_at_any_file_leaves_no_result_without_its_page(tmp_path, monkeypatch):
    first, second = (stored("stopped", command=name) for name in ("first-run", "second-run"))
    room = [math.inf]

    def counting(move):
        def moved(path, target):
            room[0] -= 1
            if room[0] < 0:
                raise OSError(errno.ENOSPC, "The disk is full")
            return move(path, target)

        return moved

    for name in ("replace", "rename"):
        monkeypatch.setattr(Path, name, counting(getattr(Path, name)))
    for moves in count():
        folder, room[0] = tmp_path / str(moves), math.inf
        write_report(folder, first, {"predictions.csv": "first-run"})
        room[0] = moves
        with suppress(OSError):
            write_report(folder, second)
            break
        for path in folder.rglob("result.json"):
            page = path.with_name("report.html").read_text()
            assert fedasr.Result.load(path.parent).command in page
        room[0] = math.inf
        check_output(folder)
        write_report(folder, second)
        assert not (folder / "predictions.csv").exists()
        assert any("first-run" in path.read_text() for path in folder.glob("earlier/*/result*"))
    assert moves > 5


def test_only_a_new_model_takes_a_trained_models_place(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model.speakers.json").touch()
    write_report(tmp_path, stored("training"))
    write_report(tmp_path, stored("stopped"))
    assert fedasr.Result.load(tmp_path / "earlier" / "1").kind == "training"
    assert {"model", "model.speakers.json"} <= {path.name for path in tmp_path.iterdir()}
    set_aside(tmp_path)
    assert [path.parent.name for path in tmp_path.rglob("model")] == ["2"]


@pytest.mark.parametrize(
    ("kind", "reads"),
    [
        (TrainConfig, {"model": "./out/model", "rounds": 1, "per_round": 1}),
        (fedasr.AuditConfig, {"corpus": "out/tables/clips.csv"}),
        (fedasr.AuditConfig, {"shadow_corpus": "torgo:out/sound"}),
        (fedasr.AuditConfig, {"defense": "clip+subspace:file=out/figures/a.safetensors"}),
        (CompareConfig, {"candidates": ["clip", "finetuned:model=out/tables/tuned"]}),
    ],
)
def test_a_run_whose_result_would_move_its_input_is_refused(kind, reads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"corpus": "out/clips.csv", "model": "./out/model"} | reads
    check_inputs_stay(kind(**options, out="other"))
    check_inputs_stay(fedasr.AuditConfig(corpus="out/clips.csv", model="./out/model", out="out"))
    with pytest.raises(fedasr.InputError, match="Give another --out"):
        check_inputs_stay(kind(**options, out="out"))


def test_an_audit_of_a_corpus_among_a_results_tables_is_refused(options, manifest):
    write_report(options["out"], stored("stopped"))
    inside = shutil.copytree(manifest.parent, options["out"] / "tables") / manifest.name
    with pytest.raises(fedasr.InputError, match="--corpus reads"):
        fedasr.audit(**options | {"corpus": inside})


def test_a_run_waits_for_the_one_that_has_its_folder_and_says_so(options, monkeypatch):
    waits, out = threading.Event(), options["out"]
    monkeypatch.setattr(
        "fedasr.report.terminal.ProgressBar.say",
        lambda bar, text: "Another run" in text and waits.set(),
    )
    with ThreadPoolExecutor(1) as pool, occupied(out):
        second = pool.submit(fedasr.audit, **options, max_per_class=2)
        assert waits.wait(120)
        assert not (out / "result.json").exists()
    assert second.result() == fedasr.Result.load(out)


@pytest.mark.parametrize("name", ["predictions.csv", "figures/mine.png", "sound/a.wav"])
def test_a_folder_with_the_users_own_files_is_refused(everything, run, name):
    (mine := everything["out"] / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    refused = run("audit", **everything)
    assert (refused.code, "Give another --out" in refused.text) == (2, True)
    assert [path for path in everything["out"].rglob("*") if path.is_file()] == [mine]


def test_drawing_a_page_deletes_only_its_own_speech(tmp_path):
    write_report(tmp_path, result := stored("audit", "0.1.0"))
    names = ["figures/spectrograms-clean.png", "tables/examples.xlsx", "tables/examples.md"]
    for name in names:
        (tmp_path / name).touch()
    write_report(tmp_path, result)
    assert [(tmp_path / name).exists() for name in names] == [True, True, False]


def test_an_earlier_overview_keeps_the_results_that_it_links_to(everything):
    out, defenses = everything["out"], ["", "secure-agg:cohort=2"]
    for defense in defenses:
        fedasr.audit(**everything, defense=defense)
    for folder, defense in zip([out / "earlier" / "1", out], defenses, strict=True):
        linked = [
            fedasr.Result.load(folder / name) for name in fedasr.Result.load(folder).questions
        ]
        assert {result.config["defense"] for result in linked} == {defense}
    assert "looks at each update" in (out / "earlier" / "1" / "report.html").read_text()
    page = (out / "report.html").read_text()
    assert "looks at the mean of every 2 updates" in page
    assert "fedasr recommend" in page


def test_under_flower_only_the_server_writes_the_overview(everything, monkeypatch):
    def server_app(components, run_config, federation, progress):
        config = from_run_config(run_config)
        with runtime_for(config, LocalEngine(config.clients), progress) as runtime:
            audit.audit_job(config, runtime).run()

    written = []
    monkeypatch.setattr("experiments.launcher.launch.run_app", server_app)

    def noting(folder, result, *files):
        written.append(result.kind)
        return write_report(folder, result, *files)

    monkeypatch.setattr(audit, "write_report", noting)
    overview = fedasr.audit(**everything | {"engine": "flower"})
    assert (overview.kind, written.count("overview")) == ("overview", 1)
    by_question = {row["attribute"]: row for row in overview.rows()}
    assert by_question["speaker"]["eer"] == fedasr.Result.load(everything["out"] / "speaker").eer


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"split": "loso", "folds": 3}, "folds needs split=kfold"),
        ({"stale_model": "./absent"}, "absent"),
        ({"shadow_corpus": "absent.csv"}, "does not exist"),
        ({"split": "holdout", "shadow_only": "male"}, "--shadow-only needs --attribute"),
        ({"split": "holdout", "shadows_per_class": 50}, "Not tested: gender"),
    ],
)
def test_a_bad_option_is_refused_and_not_listed_as_untested(everything, change, cause):
    with pytest.raises(fedasr.InputError, match=cause):
        fedasr.audit(**everything | change)


def test_a_reproduction_keeps_a_cell_that_it_runs_again_with_another_outcome(tmp_path, monkeypatch):
    first = stored("reproduction", "0.1.0")
    cell = next(cell for cell in first.cells if cell.audit)
    other = cell.model_copy(update={"audit": cell.audit.model_copy(update={"n_targets": 999})})
    step = SimpleNamespace(experiment="", protocol=cell, model="")
    study = SimpleNamespace(config=SimpleNamespace(out=tmp_path), steps=lambda: [step])
    for outcome, archives in [(cell, 0), (cell, 0), (other, 1)]:
        monkeypatch.setattr(reproduce, "_cell", lambda *_, outcome=outcome: outcome)
        reproduce.run_study(study, f"command {archives}", None, print)
        assert len(list(tmp_path.glob("earlier/*"))) == archives
    assert fedasr.Result.load(tmp_path / "earlier" / "1").cells == [cell]
    assert fedasr.Result.load(tmp_path).cells == [other]


def test_a_second_models_figures_do_not_replace_the_firsts(tmp_path):
    paper = stored("reproduction", "0.1.0")
    ran = next(cell for cell in paper.cells if cell.audit)
    paper.cells = [ran.model_copy(update={"experiment": "accents", "model": m}) for m in "ab"]
    write_report(tmp_path, paper)
    files = {path.name for path in tmp_path.glob("*/*")}
    assert files >= {"figure-3a-centroid.svg", "figure-3a-centroid-2.svg", "accents-2.csv"}
    assert "<h2>Accents on b</h2>" in (tmp_path / "report.html").read_text()
