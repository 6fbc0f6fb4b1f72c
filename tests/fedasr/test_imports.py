import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import server
from fedasr.plugins import ROOT, packages_of


def test_each_thread_gets_the_module_of_its_own_directory(tmp_path):
    (tmp_path / "server.py").write_text("")

    def imported(directory):
        with packages_of(directory):
            return importlib.import_module("server").__file__

    with ThreadPoolExecutor(4) as pool:
        files = list(pool.map(imported, [tmp_path, ROOT] * 100))
    assert files == [str(tmp_path / "server.py"), server.__file__] * 100
    assert sys.modules["server"] is server


def test_another_thread_may_import_while_a_users_module_is_set_aside(monkeypatch, tmp_path):
    class Interrupting(str):
        """Stands in for the other thread, at the moment when this name is looked at."""

        def partition(self, separator):
            monkeypatch.setitem(sys.modules, f"late{len(sys.modules)}", sys)
            return super().partition(separator)

    (tmp_path / "server.py").write_text("whose = 'theirs'")
    monkeypatch.setitem(sys.modules, Interrupting("bystander"), sys)
    with packages_of(tmp_path):
        assert importlib.import_module("server").whose == "theirs"
    assert sys.modules["server"] is server
