"""Versioned JSON documents: the base of every stored format."""

import json
import math
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from airflow_plugin.core.wording.errors import InputError

Json = dict[str, Any]


class Value(BaseModel):
    """A typed value that crosses a process boundary or sits inside a document."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=())

    def __bool__(self) -> Literal[True]:
        """Tells the type checker what `record and record.field` can be."""
        return True


class NewerFormatError(InputError):
    """A document was written by a later release."""


class Document(Value):
    """A file that names its format and that format's version."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def to_json(self) -> Json:
        content: Json = plain(self.model_dump(mode="json"))
        return {"format": self.FORMAT, "format_version": self.VERSION, **content}

    def to_bytes(self) -> bytes:
        return json.dumps(self.to_json(), indent=1, allow_nan=False).encode()

    @classmethod
    def parse(cls, content: bytes, where: object) -> Self:
        try:
            found = json.loads(content)
            name, version = found["format"], int(found["format_version"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{where} is damaged, or is not a {cls.FORMAT} file") from None
        if name != cls.FORMAT:
            raise InputError(f"{where} is a {name} file, but a {cls.FORMAT} file is needed")
        if version > cls.VERSION:
            raise NewerFormatError(
                f"{where} has format version {version}, and this release reads up to {cls.VERSION}; upgrade Quantgate"
            )
        try:
            return cls.model_validate(found)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"{where} is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None


def plain(value: Any) -> Any:
    """Turn a value into strict JSON. NaN and infinity become null: XCom and JSON readers refuse them."""
    if isinstance(value, BaseModel):
        return plain(value.model_dump(mode="json"))
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
