"""Names and seeds that follow from content alone."""

import hashlib
import json


def digest(*parts: object) -> str:
    """SHA-256 of JSON-serializable parts."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def derive_seed(*parts: object) -> int:
    """A 32-bit seed, the widest that NumPy's global generator takes."""
    return int(digest(*parts)[:8], 16)
