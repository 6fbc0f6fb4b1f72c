"""Running one audit on an engine of the test's choice."""

from fedasr.progress import silent
from server.audit.audit import run_audit
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for


def audited(audit, engine=None, progress=silent):
    engine = engine or LocalEngine(audit.config.clients)
    with runtime_for(audit.config, engine, progress) as runtime:
        return run_audit(audit, runtime)
