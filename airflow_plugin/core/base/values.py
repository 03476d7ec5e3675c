"""Typed values that travel as JSON, and their digests."""

import json
import math
from typing import Any

from blake3 import blake3
from pydantic import BaseModel, ConfigDict

Json = dict[str, Any]


class Value(BaseModel):
    """A typed value that travels between processes as JSON, or sits inside a document."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=())

    def to_json(self) -> Json:
        content: Json = strict_json(self.model_dump(mode="json"))
        return content


def strict_json(value: Any) -> Any:
    """Turn a value into plain JSON types. NaN and infinity become null, since XCom and JSON readers refuse them."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, BaseModel):
        return strict_json(value.model_dump(mode="json"))
    if isinstance(value, dict):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if hasattr(value, "tolist"):  # A NumPy array or scalar.
        return strict_json(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def digest_json(value: object) -> str:
    """Return the BLAKE3 digest of a JSON value. The order of an object's keys does not matter."""
    return blake3(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
