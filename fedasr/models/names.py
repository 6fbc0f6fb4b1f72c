"""How a model is named."""

from pathlib import Path


def absolute_model(name: str) -> str:
    """A folder is made absolute; a Hub id stays as it is."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.exists() or name.startswith((".", "~")) else name
