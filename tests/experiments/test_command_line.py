import functools
import hashlib
import http.server
import io
import os
import shlex
import subprocess
import sys
import threading
import tomllib
import zipfile

import pytest

import fedasr
from attacks.catalog import FAMILIES
from attacks.servers.catalog import SERVERS
from clients.client import SimulatedClient
from experiments.cli import checks, datasets, main
from fedasr.defenses.specs import BUILT_IN
from fedasr.options.studies import CompareConfig, TrainConfig, from_run_config
from fedasr.plugins import ROOT
from fedasr.storage.files import cache_dir
from tests import speech

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def options(options, shallow_models):
    return options | {"model": shallow_models["wav2vec2"], "attack": "gram"}


def test_all_problems_are_named_at_once_with_their_choices(run, options, tmp_path):
    bad = {"attribute": "height", "optimizer": "adam", "attack": "gramm", "defense": "blur"}
    refused = run("audit", **options | bad | {"model": tmp_path / "absent", "steps": -1})
    assert (refused.code, refused.text.count("Error: ")) == (2, 6)
    for choices in (
        "coin, die, gender",
        "'adamw' or 'sgd'",
        "centroid, centroid-delta",
        "clip, local-dp",
    ):
        assert choices in refused.text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"classes": "male"}, "two classes or more"),
        ({"classes": "male,other"}, "The values are: female, male"),
        ({"max_per_class": 1}, "Too few speakers"),
        ({"where": "coin=edge"}, "heads, tails"),
        ({"corpus": "absent.csv"}, "does not exist"),
        ({"corpus": "timit:."}, "saa:DIR"),
        ({"cohort": 9}, "smaller cohort"),
        ({"defense": "freeze:train=decoder"}, "no tensor is in 'decoder'"),
        ({"attribute": "gender,coin", "classes": "male"}, "as in age:18-24"),
        ({"split": "loso", "folds": 3}, "folds needs split=kfold"),
        ({"holdout": 0.5}, "holdout needs split=holdout"),
        ({"corpus": "ravdess:.", "columns": "text=sentence"}, "no corpus here is a manifest"),
    ],
)
def test_bad_input_is_refused_before_training(run, options, tmp_path, change, cause):
    refused = run("audit", **options | change)
    assert (refused.code, cause in refused.text) == (2, True), refused.text
    # The recordings that it had to check are all that the store may hear of.
    kept = {path.parent.name for path in tmp_path.rglob("*") if path.is_file()}
    assert (kept - {"measurements"}, options["out"].exists()) == (set(), False)


def test_no_option_is_ignored_without_a_word(run, options, tmp_path):
    assert (
        "Join defenses with +" in run("audit", "--defense", "clip", defense="topk", **options).text
    )
    assert "does not use --workers" in run("audit", workers=2, max_per_class=2, **options).text
    assert "needs --download" in run("data", "ravdess", url="file:///absent").text
    assert "is a manifest" in run("data", "demo", columns="text=sentence").text
    fitting = {key: options[key] for key in ("corpus", "attribute", "model")}
    fitting["out"] = tmp_path / "attack.safetensors"
    assert "leave out --defense" in run("fit", trainer="a:b", defense="clip", **fitting).text
    assert "leave secure-agg out" in run("fit", defense="secure-agg:cohort=2", **fitting).text
    assert "what --trainer returns" in run("fit", sends="differences", **fitting).text
    ravdess = speech.write_ravdess(tmp_path / "ravdess", actors=2)
    study = run("reproduce", "accents", "--dry-run", ravdess=ravdess, epochs=2, out=tmp_path / "r")
    assert "do not use --epochs" in study.text


def test_too_many_classes_are_refused(run, options, tmp_path):
    rows = [{"path": "a.wav", "text": "a", "speaker": n, "town": f"t{n}"} for n in range(101)]
    corpus = speech.write_table(tmp_path / "towns.csv", rows)
    assert (
        "over the limit of 100"
        in run("audit", **options | {"corpus": corpus, "attribute": "town"}).text
    )


def test_fail_on_leak_is_a_gate(run, options):
    options["max_per_class"] = 6
    assert run("audit", **options).code == 0
    gated = run("audit", "--fail-on-leak", **options)
    assert (gated.code, "Verdict: leaks" in gated.text) == (3, True)


def test_a_run_in_which_every_client_fails_exits_with_one(run, options, monkeypatch):
    monkeypatch.setattr(SimulatedClient, "run", lambda *_: 1 / 0)
    failed = run("audit", **options, max_per_class=2)
    assert (failed.code, "Every client failed" in failed.text) == (1, True)


def test_several_attributes_share_their_updates(run, options):
    assert (
        run(
            "audit", **options | {"attribute": "Gender, coin", "classes": "coin:tails,coin:heads"}
        ).code
        == 0
    )
    gender, coin = (fedasr.Result.load(options["out"] / name) for name in ("gender", "coin"))
    assert (gender.run.trained, coin.run.trained, list(coin.classes)) == (24, 0, ["tails", "heads"])


def test_the_command_in_a_result_gives_that_result_without_starting_flower(run, options):
    first = fedasr.audit(
        **options | {"where": ["coin=heads|tails"], "lr": 1e-4, "max_per_class": 3}
    )
    words = shlex.split(first.command.replace("--engine local", ""))
    assert run(*words[1:]).code == 0
    assert fedasr.Result.load(options["out"]).attacks == first.attacks


def test_a_config_file_gives_the_same_options_and_flags_override_it(run, options, tmp_path):
    lines = [f"{key.upper()} = '{value}'" for key, value in options.items()]
    path = tmp_path / "audit.toml"
    path.write_text(
        "\ufeff" + "\r\n".join([*lines, "max-per-class = 9", "classes = ['male', 'f']"])
    )
    assert run("audit", config=path, max_per_class=3).code == 0
    assert fedasr.Result.load(options["out"]).n_targets == 6
    for text, cause in {"passes = 1": "unknown config key passes", "a: b": "not TOML"}.items():
        path.write_text(text)
        refused = run("audit", config=path)
        assert (refused.code, cause in refused.text) == (2, True)


def test_flwr_run_takes_every_key_of_the_config():
    app = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    assert {key.replace("-", "_") for key in app["config"]} == {
        "command",
        *TrainConfig.model_fields,
        *CompareConfig.model_fields.keys() - {"candidates"},
    }
    assert app["components"] == {"serverapp": "server.app:app", "clientapp": "clients.app:app"}
    config = from_run_config(app["config"] | {"classes": "a,b", "lr": 0.5})
    assert from_run_config(config.to_run_config()) == config
    with pytest.raises(fedasr.InputError, match="Unknown config key 'passes'"):
        from_run_config(app["config"] | {"passes": 1})


def test_every_option_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert not [
        key for key in fedasr.AuditConfig.model_fields if f"`{key.replace('_', '-')}`" not in page
    ]


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "fedasr", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = set(done.stderr.split())
    assert ("audit" in done.stdout, "typer" in loaded) == (True, True)
    assert not {"torch", "numpy", "flwr"} & loaded


SLIPS = {
    "audit --out o --corpus absent.csv": "absent.csv does not exist",
    "audit --out o --corpus saa:absent --attack gram": "absent does not exist",
    "audit --out o --corpus demo --optimizer adam": "'adamw' or 'sgd'",
    "audit --out o --corpus demo --attack gram,gramm": "Unknown attack 'gramm'",
    "audit --out o --corpus demo --defense clip:norm=1+blur": "Unknown defense 'blur'",
    "audit --out o --corpus demo --server sly": "Unknown server 'sly'",
    "train --out o --corpus demo --rounds many": "valid integer",
    "fit --out o --corpus demo --model ./absent": "is not a folder",
    "evaluate absent": "absent does not exist",
    "verify absent --defense clip": "absent does not exist",
}


def test_a_slip_is_refused_without_importing_torch(tmp_path):
    script = """
import shlex, sys
from experiments.cli import commands
for line in sys.argv[1:]:
    print(commands()(shlex.split(line), standalone_mode=False), "torch" in sys.modules)
"""
    command, env = [sys.executable, "-c", script, *SLIPS], os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert done.stdout.splitlines() == ["2 False"] * len(SLIPS)
    for cause, error in zip(SLIPS.values(), done.stderr.splitlines(), strict=True):
        assert cause in error


def test_the_early_check_knows_the_names_in_the_catalogs():
    attacks = {name for family in FAMILIES.values() for name in family} | {"text"}
    assert {key: set(names.split(", ")) for key, names in checks.NAMES.items()} == {
        "attack": attacks,
        "defense": set(BUILT_IN),
        "server": set(SERVERS),
    }


@pytest.mark.parametrize("command", ["evaluate", "infer", "bench"])
def test_help_shows_its_brackets_as_they_are(run, command):
    shown = run(command, "--help").text
    assert "[required]" in shown or "[default:" in shown
    assert "\\" not in shown


def test_help_explains_the_arguments_and_cuts_no_summary_short(run):
    assert "table1" in run("reproduce", "--help").text.partition("Options:")[0]
    assert "..." not in run("--help").text.partition("Commands:")[2]


def test_the_cache_is_shown_and_cleared(run, options):
    fedasr.audit(**options | {"max_per_class": 2})
    assert "4 updates" in run("cache").text
    (mine := cache_dir() / "store" / "mine.txt").write_text("kept")
    run("cache", "--clear")
    assert ("0 updates" in run("cache").text, mine.read_text()) == (True, "kept")


def test_infer_replaces_only_its_own_table_of_predictions(run, options, tmp_path):
    attack, model, own = tmp_path / "attack.safetensors", options["model"], tmp_path / "own.csv"
    fitting = {key: options[key] for key in ("corpus", "attribute", "model", "threads")}
    assert run("fit", **fitting, attack="signs", max_per_class=2, out=attack).code == 0
    infer = functools.partial(run, "infer", "--global", model, model, attack_file=attack)
    assert [infer(out=tmp_path / "predictions.csv").code for _ in range(2)] == [0, 0]
    own.write_text("path,speaker,text\n")
    (tmp_path / "folder.csv").mkdir()
    for out in (own, tmp_path / "folder.csv", own / "inside.csv"):
        assert infer(out=out).code == 2
    assert own.read_text() == "path,speaker,text\n"


def test_data_explains_and_summarizes(run, manifest):
    assert all(word in run("data").text for word in ("CC BY-NC-SA", "torgo:DIR", "saa:DIR"))
    rows = [line.split()[:4] for line in run("data", manifest).text.splitlines()]
    assert ["gender", "female", "12", "12"] in rows


def test_a_class_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    row = {"path": speech.write_voice(tmp_path / "a.wav"), "text": "a", "speaker": "s"}
    manifest = speech.write_table(tmp_path / "clips.csv", [row | {"city": "Malmö"}])
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "argv", ["fedasr", "data", str(manifest)])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert b"malm\\xf6" in terminal.buffer.getvalue()


def test_a_download_is_checked_and_unpacked(run, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    source = speech.write_ravdess(tmp_path / "source", actors=2)
    with zipfile.ZipFile(tmp_path / "speech.zip", "w") as archive:
        for path in source.rglob("*.wav"):
            archive.write(path, path.relative_to(source))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/speech.zip"
        wrong = run("data", "ravdess", download=tmp_path / "got", url=url)
        assert (wrong.code, "MD5" in wrong.text, list(tmp_path.glob("got/*"))) == (1, True, [])
        checksum = hashlib.md5((tmp_path / "speech.zip").read_bytes()).hexdigest()
        monkeypatch.setattr(datasets, "RAVDESS_URL", url)
        monkeypatch.setattr(datasets, "RAVDESS_CHECKSUM", f"md5:{checksum}")
        fetched = run("data", "ravdess", download=tmp_path / "got")
        (mine := next(tmp_path.glob("got/Actor_01/*.wav"))).write_text("edited")
        again = run("data", "ravdess", download=tmp_path / "got")
        server.shutdown()
    assert (again.code, mine.read_text()) == (2, "edited")
    assert (fetched.code, "10 files" in fetched.text) == (0, True)
    assert len(list(tmp_path.glob("got/Actor_0?/*.wav"))) == 10


@pytest.mark.parametrize("path", ["~nobody-at-all/x", "loop"])
def test_a_path_that_leads_nowhere_gets_a_message(run, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    ended = run("enroll", path)
    assert (bool(ended.code), ended.text.startswith("Error: ")) == (True, True)
