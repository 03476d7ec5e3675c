"""What every stage's arguments have in common."""

import ast
import contextlib
import enum
import inspect
import json
import os
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.environment.user_code import names_function
from airflow_plugin.core.wording.errors import InputError


class Role(enum.Enum):
    INPUT = "a path or URL, which enters the key by its bytes"
    TUNING = "changes the speed but not the result, and so stays out of the key"
    AUTHOR = "names code, a program or a host, and so never comes from a run's parameters"


Input = Annotated[str, Role.INPUT]
OptionalInput = Annotated[str | None, Role.INPUT]
NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,249}$"


def value_type(annotation: Any) -> Any:
    """The type without its `| None` and its constraints."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = next(option for option in typing.get_args(annotation) if option is not type(None))
    return typing.get_args(annotation)[0] if typing.get_origin(annotation) is Annotated else annotation


class Spec(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    COMMAND: ClassVar[str]
    STAGE: ClassVar[str]
    """The module in `core.stages`."""
    KIND: ClassVar[str | None]
    """The kind of artifact that the stage makes, if any."""
    REVISION: ClassVar[int] = 1
    """Raise it when a change to the code changes the result, so that older results are not reused."""
    LIBRARIES: ClassVar[tuple[str, ...]] = ("numpy",)
    TOOLS: ClassVar[tuple[str, ...]] = ()
    OUTPUT_SUFFIXES: ClassVar[tuple[str, ...]] = (".json",)
    """What `--output` can end in. The empty string stands for a folder."""

    @classmethod
    def build(cls, values: Mapping[str, Any]) -> Self:
        """Validate values as Jinja, a form or a command line gives them."""
        given = {}
        for name, value in values.items():
            field = cls.model_fields.get(name)
            if field is None or (value := _from_text(name, value, field.annotation)) is not None:
                given[name] = value
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError("; ".join(_describe(fault) for fault in error.errors())) from None

    @classmethod
    def arguments_with(cls, role: Role) -> list[str]:
        return [name for name, field in cls.model_fields.items() if role in field.metadata]

    @classmethod
    def fields_in_order(cls) -> dict[str, FieldInfo]:
        """The stage's own arguments first, then those that it shares with other stages."""
        names = [name for owner in cls.__mro__ for name in inspect.get_annotations(owner)]
        return {name: cls.model_fields[name] for name in names if name in cls.model_fields}

    def to_json(self) -> Json:
        return self.model_dump(mode="json")

    def inputs(self) -> dict[str, str]:
        """The paths to fetch. Those in a list are named `argument.0`, `argument.1` and so on."""
        found: dict[str, str] = {}
        for name in self.arguments_with(Role.INPUT):
            value = getattr(self, name)
            if isinstance(value, list):
                found |= {f"{name}.{index}": item for index, item in enumerate(value)}
            elif value is not None and not (name == "model" and names_function(value)):
                found[name] = value
        return found

    def identity(self) -> Json:
        """The settings that decide the result."""
        inputs = {name.partition(".")[0] for name in self.inputs()}
        return self.model_dump(mode="json", exclude={*inputs, *self.arguments_with(Role.TUNING)}, exclude_none=True)

    def code_arguments(self) -> set[str]:
        names = {name for name in self.arguments_with(Role.AUTHOR) if getattr(self, name) is not None}
        return names | ({"model"} if names_function(getattr(self, "model", None) or "") else set())

    def calls_user_code(self) -> bool:
        """Code is not in the key, so such a stage is reused only on request."""
        return bool(self.code_arguments())

    def is_derived(self) -> bool:
        """False for an observation, which is never reused."""
        return True

    def shard_of(self, argument: str) -> tuple[int, int] | None:
        """The index and count of the only share of this input that the stage reads."""
        return None

    def members(self) -> list[str]:
        """Inputs that become part of the artifact without being copied."""
        return []

    def rejection(self, summary: Json) -> str | None:
        """Why a stored result should still fail the task or the command."""
        return None

    def output_suffixes(self) -> tuple[str, ...]:
        return self.OUTPUT_SUFFIXES

    def check_output(self, path: Path) -> None:
        """Refuse before any work an `--output` that could not be written after it."""
        allowed = self.output_suffixes()
        suffix = path.suffix.lower()
        folder = path.is_dir() or suffix not in (".npz", ".tfrec", ".tflite", ".pt2", ".json", ".html", ".tosa")
        if ("" if folder else suffix) not in allowed:
            choices = " or ".join(f"end in {option}" if option else "be a folder" for option in allowed)
            raise InputError(f'output is "{path}"; it must {choices}')
        for name, text in self.inputs().items():
            if not folder and path.exists() and os.path.exists(text) and path.samefile(text):
                raise InputError(f"output is the same file as {name}; choose another, so that nothing is lost")


def _from_text(name: str, value: Any, annotation: Any) -> Any:
    wanted = value_type(annotation)
    origin = typing.get_origin(wanted)
    if isinstance(value, os.PathLike) or hasattr(value, "protocol"):
        return str(value)
    if isinstance(value, bool) and wanted in (int, float):
        raise InputError(f"{name} is {value}, but a number is needed")
    if origin is list and isinstance(value, int | float):
        return [value]
    if origin is list and not isinstance(value, str | Mapping) and hasattr(value, "__iter__"):
        return list(value)
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text in ("", "None"):
        return None
    structured = origin in (list, dict) or (isinstance(wanted, type) and issubclass(wanted, BaseModel))
    if structured and text[0] in "[({":
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                return parse(text)
    if origin is dict and all("=" in item for item in text.split(",")):
        return {key.strip(): rest.strip() for key, _, rest in (item.partition("=") for item in text.split(","))}
    return [item.strip() for item in text.split(",")] if origin is list else value


def _describe(fault: Mapping[str, Any]) -> str:
    name = ".".join(map(str, fault["loc"]))
    message = str(fault["msg"]).removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{name} is required"
    if not name:
        return message
    return f"{name} is {fault['input']!r:.80}, but {message.replace('Input should', 'it should', 1)}"
