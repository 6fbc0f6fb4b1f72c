"""The environment that keeps Flower and Ray on this machine, and out of the user's home."""

import os
import site
import sys
import sysconfig
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from fedasr.files import cache_dir
from fedasr.imports import ROOT
from fedasr.plugins import USER_DIRECTORY


def private_environment(scratch: Path) -> dict[str, str]:
    # Ray asks the cloud metadata addresses at its start, even with usage statistics off, unless
    # it finds this file in the home directory.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = dict(os.environ)
    loopback = {} if "RAY_ADDRESS" in inherited else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    modules = [ROOT, *(Path(entry).absolute() for entry in sys.path)]
    return (
        inherited
        | loopback
        | {
            "HOME": str(scratch),
            "FLWR_HOME": str(scratch / "flwr"),
            "RAY_TMPDIR": inherited.get("RAY_TMPDIR", str(scratch)),
            # These four would otherwise move with the home directory.
            "FEDASR_CACHE": str(cache_dir()),
            "HF_HOME": HF_HOME,
            "PYTHONUSERBASE": site.getuserbase(),
            "XDG_CACHE_HOME": inherited.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "PATH": os.pathsep.join(
                [sysconfig.get_path("scripts"), inherited.get("PATH", os.defpath)]
            ),
            "PYTHONPATH": os.pathsep.join(dict.fromkeys(map(str, modules))),
            "PYTHONUNBUFFERED": "1",
            USER_DIRECTORY: str(Path.cwd()),
            "no_proxy": ",".join(
                filter(None, [inherited.get("no_proxy") or inherited.get("NO_PROXY"), "127.0.0.1"])
            ),
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_TELEMETRY_ENABLED": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
    )
