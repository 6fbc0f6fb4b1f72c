"""Features are filed under the code that made them."""

import importlib
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

import clients.app
import fedasr
from attacks.catalog import stored_attacks
from fedasr.defenses.specs import parse_defenses
from fedasr.options.studies import CompareConfig, TrainConfig
from fedasr.plugins import load_plugin
from fedasr.progress import silent
from fedasr.storage.digests import digest
from fedasr.storage.store import Store
from server.audit.preparation import prepare
from server.engines.flower import FlowerEngine
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for
from tests.grid import DirectGrid
from tests.running import audited

pytestmark = pytest.mark.usefixtures("no_figures")

DEFENSE = """
from fedasr import Defense
{setting}

class Scale(Defense):
    def alter_update(self, update, rng):
        return {{name: FACTOR * delta for name, delta in update.items()}}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Each edit keeps the file's time, and these tests its size: Python's cache sees no change."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def write(name, text):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        os.utime(path, (1e9, 1e9))
        return path

    yield write
    for name in [
        n for n in sys.modules if n.partition(".")[0] in ("mine", "settings", "my-defense")
    ]:
        del sys.modules[name]


@pytest.mark.parametrize("edited", ["mine.py", "settings.py"])
def test_an_edit_to_a_defense_or_what_it_imports_takes_effect_in_the_same_process(write, edited):
    write("mine.py", DEFENSE.format(setting="from settings import FACTOR"))
    sent, identities = [], []
    for factor in (0, 1, 0):
        setting = f"FACTOR = {factor}"
        write(edited, DEFENSE.format(setting=setting) if edited == "mine.py" else setting)
        defenses = parse_defenses("mine:Scale")
        sent.append(defenses.alter_update({"w": torch.ones(1)}, None)["w"].item())
        identities.append(defenses.identity)
    assert sent == [0, 1, 0]
    assert identities[0] == identities[2] != identities[1]


def test_a_defense_with_a_hyphen_in_its_name_is_never_answered_from_the_store(options, write):
    write("my-defense.py", DEFENSE.format(setting="FACTOR = 1"))
    options |= {"max_per_class": 2, "attack": "gram", "defense": "my-defense:Scale"}
    first, second = (fedasr.audit(**options).run for _ in range(2))
    assert (second.trained, second.stored) == (first.trained, 0)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (fedasr.AuditConfig, {"defense": "my-code:Own"}),
        (fedasr.AuditConfig, {"defense": "clip:norm=1e+3 + my-code : Own : share=0.5"}),
        (fedasr.AuditConfig, {"attack": "gram,my-code:Own"}),
        (fedasr.AuditConfig, {"model": "my-code:Own"}),
        (fedasr.AuditConfig, {"stale_model": "my-code:Own"}),
        (fedasr.AuditConfig, {"server": "my-code:Own"}),
        (partial(TrainConfig, rounds=1, per_round=1), {"defense": "my-code:Own"}),
        (CompareConfig, {"candidates": ["clip", "my-code:Own:share=1|2"]}),
        (CompareConfig, {"candidates": ["finetuned:model=my-code:Own+clip"]}),
    ],
)
def test_own_code_keeps_a_run_from_the_store_however_it_is_named(kind, option):
    config = kind(corpus="demo", out="out", **option)
    assert config.plugins == ["my-code:Own"]
    with runtime_for(config, LocalEngine(config.clients)) as runtime:
        assert runtime.store.root != Store().root


def test_built_in_defenses_with_paths_are_not_own_code():
    spec = "guard:corpus=kaldi:data+subspace:file=/a:b+clip"
    assert fedasr.AuditConfig(corpus="demo", out="out", defense=spec).plugins == []


def test_nothing_is_loaded_that_would_not_count_as_own_code(write):
    module = write("mine.py", "def value(): pass").with_suffix("")
    with pytest.raises(fedasr.InputError, match="a module and not a path"):
        load_plugin(f"{module}:value")


def test_a_module_that_the_user_imported_before_the_edit_is_run_anew(write, tmp_path):
    sys.path.append(str(tmp_path))
    write("mine/__init__.py", "from .parts import value")
    write("mine/parts.py", "def value(): return 1")
    assert importlib.import_module("mine").value() == 1
    write("mine/parts.py", "def value(): return 2")
    assert load_plugin("mine:value").value() == 2


def test_unchanged_code_keeps_its_state(write):
    write("mine.py", "def value(): pass")
    assert load_plugin("mine:value") == load_plugin("mine:value")


def test_a_module_of_the_same_name_in_another_directory_is_that_directorys(write, monkeypatch):
    for number in (1, 2):
        monkeypatch.chdir(write(f"{number}/mine.py", f"def value(): return {number}").parent)
        assert load_plugin("mine:value").value() == number


def test_a_script_can_name_its_own_code_until_it_is_edited(write):
    script = write(
        "script.py",
        "from fedasr.plugins import load_plugin\ndef value(): return 7\n"
        "print(load_plugin('__main__:value').value())\n"
        "open(__file__, 'a').write('#')\nload_plugin('__main__:value')\n",
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.stdout, "edited after it started" in done.stderr) == ("7\n", True)


def test_an_edit_in_the_first_moments_of_a_process_is_noticed(write):
    write("mine.py", "def value(): return 1")
    program = (
        "import time, mine; time.sleep(0.05); open('mine.py', 'w').write('def value(): return 2')\n"
        "from fedasr.plugins import load_plugin; print(load_plugin('mine:value').value())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2\n"


def test_a_module_may_hold_a_ready_made_object(write):
    write("mine.py", DEFENSE.format(setting="") + "scale = Scale()")
    assert isinstance(load_plugin("mine:scale").value, fedasr.Defense)


def test_a_client_whose_code_was_edited_after_the_server_read_it_refuses(options, write):
    write("mine.py", DEFENSE.format(setting="FACTOR = 1"))
    audit = prepare(fedasr.AuditConfig(**options, defense="mine:Scale", max_per_class=2))
    write("mine.py", DEFENSE.format(setting="FACTOR = 0"))
    grid = DirectGrid(clients.app.app, 2, audit.config.to_run_config())
    with pytest.raises(fedasr.AuditError, match="Was it edited"):
        audited(audit, FlowerEngine(audit.config.clients, grid), silent)


def test_a_capture_of_0_1_0_still_knows_its_custom_attack(write):
    path = write("mine.py", "class A:\n def featurize(s, t): pass\n def classifier(s): pass\n")
    id_ = f"custom.{digest('mine:A', digest(path.read_bytes().hex()))[:16]}"
    assert list(stored_attacks({"mine:A": (id_,)}, ["mine:A"]).featurizers) == [id_]


def test_a_users_server_module_stays_out_unless_the_plugin_imports_it(write):
    """Meanwhile, Flower's other threads import ours."""
    write("server.py", "whose = 'theirs'")
    write("mine.py", "import sys\nseen = sys.modules.get('server')\ndef value(): return seen")
    assert load_plugin("mine:value").value() is sys.modules["server"]
    write("mine.py", "import server\ndef value(): return server.whose")
    assert load_plugin("mine:value").value() == "theirs"
