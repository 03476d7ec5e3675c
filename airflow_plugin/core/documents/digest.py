"""The digest by which keys and documents name JSON content."""

import json

from blake3 import blake3


def digest_json(value: object) -> str:
    """Return the BLAKE3 digest of a JSON value. The order of an object's keys does not matter."""
    return blake3(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
