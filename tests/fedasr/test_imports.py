import sys
from types import ModuleType

from fedasr import imports


def test_another_thread_may_import_while_a_users_module_is_set_aside(monkeypatch):
    class Interrupting(str):
        """Stands in for the other thread, at the moment when this name is looked at."""

        def partition(self, separator):
            monkeypatch.setitem(sys.modules, f"late{len(sys.modules)}", ModuleType("late"))
            return super().partition(separator)

    theirs = ModuleType("contested")
    monkeypatch.setattr(imports, "PACKAGES", ("contested",))
    monkeypatch.setitem(sys.modules, "contested", theirs)
    monkeypatch.setitem(sys.modules, Interrupting("bystander"), ModuleType("bystander"))
    assert imports.import_own("fedasr.imports") is imports
    assert sys.modules["contested"] is theirs
