import pkgutil
import re
import shlex
import shutil

import pytest
import typer.main

import fedasr
from experiments.cli import commands
from fedasr.plugins import ROOT


@pytest.fixture(scope="module")
def known():
    return typer.main.get_command(commands()).commands


def test_the_tutorials_commands_lead_to_what_it_says(
    run, shallow_models, pairs, tmp_path, monkeypatch, no_figures, quick_loading
):
    """With a tiny model, few speakers and attacks, and in one process: other tests start Flower."""
    monkeypatch.chdir(shutil.copytree(pairs.parent, tmp_path / "mine"))
    shutil.move(pairs.name, "clips.csv")
    page = (ROOT / "docs" / "tutorial.md").read_text()
    for line in re.findall(r"^fedasr (.+)", page, re.MULTILINE):
        words = shlex.split(line.replace("openai/whisper-tiny", shallow_models["whisper"]))
        attack = "linear" if "--defense" in words else "gram"
        if "--attribute" not in words:
            attack += ",reading"
        quick = {"engine": "local", "attack": attack}
        # The later of two flags counts. Only these two verdicts are checked.
        quick["max_per_class"] = 8 if words[-1] in ("plain", "private") else 3
        done = run(*words, **quick if words[0] == "audit" else {})
        assert done.code == 0, done.text
    plain, private = fedasr.Result.load("plain"), fedasr.Result.load("private")
    assert (plain.verdict, private.verdict) == ("leaks", "inconclusive")
    assert list(fedasr.Result.load("all").questions) == ["speaker", "text", "gender"]
    assert "No attack can exceed 55%" in private.headline
    assert "which is sampling error" not in private.headline


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_each_printed_command_has_only_options_that_exist(page, known):
    text = page.read_text().replace("\\\n", " ")
    for name, rest in re.findall(r"(?:^|`)fedasr ([a-z]+)((?: [^\s`]+)*? --[^`\n]*)", text, re.M):
        flags = {flag for parameter in known[name].params for flag in parameter.opts}
        assert set(re.findall(r" (--[\w-]+)", rest)) <= flags


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda p: p.name
)
def test_each_link_leads_to_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_architecture_names_only_what_exists():
    page = (ROOT / "docs" / "architecture.md").read_text()
    packages = "(?:experiments|server|attacks|clients|fedasr)"
    for name in re.findall(rf"`({packages}(?:\.\w+)+)`", page):
        assert pkgutil.resolve_name(name)
    types = re.findall(rf"^\| `(\w+)` \|.*`({packages}/.*\.py)` \|$", page, re.M)
    assert len(types) == 10
    for name, file in types:
        assert re.search(rf"^(class {name}\b|{name} = )", (ROOT / file).read_text(), re.M)


def test_the_reference_covers_every_public_name():
    page = (ROOT / "docs" / "python.md").read_text()
    assert [n for n in fedasr.__all__ if not re.search(rf"`(fedasr\.)?{n}\b", page)] == []
