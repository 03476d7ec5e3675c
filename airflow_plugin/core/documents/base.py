"""The base classes of a stored JSON file and of a stage's summary."""

import json
from pathlib import Path
from typing import ClassVar, Self, TypeVar

from pydantic import ValidationError

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import Json, Value


class Summary(Value):
    """What a stage tells of its result. It is printed, stored and pushed to XCom, so its keys are public."""


class NewerFormatError(InputError):
    """A document was written by a later release."""


class Document(Value):
    """A JSON file in the store, which names its format and that format's version."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1
    """The one that this release writes. It reads the older ones too."""
    FILE_NAME: ClassVar[str]
    """The document's name in an artifact's folder. Those that lie outside artifacts have none."""

    def to_json(self) -> Json:
        return {"format": self.FORMAT, "format_version": self.VERSION, **super().to_json()}

    def to_bytes(self) -> bytes:
        return json.dumps(self.to_json(), indent=1, allow_nan=False).encode()

    def write_into(self, folder: Path) -> None:
        (folder / self.FILE_NAME).write_bytes(self.to_bytes())

    @classmethod
    def read_from(cls, folder: Path) -> Self:
        return cls.parse((folder / cls.FILE_NAME).read_bytes(), folder / cls.FILE_NAME)

    @classmethod
    def parse(cls, content: bytes, where: object) -> Self:
        """Read a file's bytes, refusing another format or a newer version. `where` names the file in errors."""
        try:
            fields = json.loads(content)
            format_name, version = fields["format"], int(fields["format_version"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{where} is damaged, or is not a {cls.FORMAT} file") from None
        if format_name != cls.FORMAT:
            raise InputError(f"{where} is a {format_name} file, but a {cls.FORMAT} file is needed")
        if version > cls.VERSION:
            raise NewerFormatError(
                f"{where} has format version {version}, and this release reads up to {cls.VERSION}; upgrade Quantgate"
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"{where} is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None


DocumentType = TypeVar("DocumentType", bound=Document)
