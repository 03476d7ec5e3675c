"""What every stage's arguments have in common. A spec is the validated arguments of one command or operator."""

import ast
import contextlib
import enum
import inspect
import json
import os
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.user_code import names_function
from airflow_plugin.core.base.values import Json


def value_type(annotation: Any) -> Any:
    """Return an argument's type without its `| None` and its constraints."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = next(option for option in typing.get_args(annotation) if option is not type(None))
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    return annotation


def parse_argument(name: str, value: Any, annotation: Any) -> Any:
    """Bring a value close enough to the argument's type for pydantic to validate it. None means "not given"."""
    target_type = value_type(annotation)
    is_airflow_object_storage_path = hasattr(value, "protocol")
    if isinstance(value, os.PathLike) or is_airflow_object_storage_path:
        return str(value)
    if isinstance(value, str):
        return _parse_text(value, target_type)
    if isinstance(value, bool) and target_type in (int, float):
        raise InputError(f"{name} is {value}, but a number is needed")
    if typing.get_origin(target_type) is list:
        if isinstance(value, int | float):
            return [value]
        if hasattr(value, "__iter__") and not isinstance(value, Mapping):
            return list(value)
    return value


def _parse_text(value: str, target_type: Any) -> Any:
    """Read JSON, a Python literal as Jinja renders it, `a,b` for a list, or `a=b,c=d` for a map."""
    text = value.strip()
    container_type = typing.get_origin(target_type)
    if text in ("", "None"):
        return None
    is_structured = container_type in (list, dict) or (
        isinstance(target_type, type) and issubclass(target_type, BaseModel)
    )
    if is_structured and text[0] in "[({":
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                return parse(text)
    items = [item.strip() for item in text.split(",")]
    if container_type is dict and all("=" in item for item in items):
        pairs = [item.split("=", 1) for item in items]
        return {key.strip(): entry.strip() for key, entry in pairs}
    if container_type is list:
        return items
    return value  # Plain text keeps its spaces, which can be part of a path or a name.


class Role(enum.Enum):
    """A mark on an argument's type that changes how the runner treats it."""

    INPUT = "a path or URL, which enters the key by its bytes"
    TUNING = "changes the speed but not the result, and so stays out of the key"
    AUTHOR = "names code, a program or a host, and so never comes from a run's parameters"


Input = Annotated[str, Role.INPUT]
OptionalInput = Annotated[str | None, Role.INPUT]

NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,249}$"
"""Names of pipelines and served models, which also name folders."""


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
    """It names the stage's folder too, with underscores for its dashes."""
    KIND: ClassVar[str | None] = None
    """The kind of artifact that the stage makes, if any. The stage's document is named KIND.json."""
    REVISION: ClassVar[int] = 1
    """Raise it when a change to the code changes the result, so that older results are not reused."""
    LIBRARIES: ClassVar[tuple[str, ...]] = ("numpy",)
    TOOLS: ClassVar[tuple[str, ...]] = ()
    """The distributions and the separately installed tools whose versions can change the result."""
    RUNS_THE_MODEL: ClassVar[bool] = True
    """Whether a `model` among its inputs is run, or only looked at."""
    GROWING_INPUT: ClassVar[str | None] = None
    MATCHING_FILE: ClassVar[str] = ""
    """Where samples are taken over from an earlier result: the data's argument, and the file that matches them."""
    OUTPUT_SUFFIXES: ClassVar[tuple[str, ...]] = (".json",)
    """What `--output` can end in. For a model, `output_formats` decides."""

    @classmethod
    def stage(cls) -> str:
        return cls.COMMAND.replace("-", "_")

    @classmethod
    def build(cls, values: Mapping[str, Any]) -> Self:
        """Validate values as Jinja, a form or a command line gives them. An empty one takes the default."""
        given = {}
        for name, value in values.items():
            if name not in cls.model_fields:
                given[name] = value  # Validation refuses it by name.
            elif (parsed := parse_argument(name, value, cls.model_fields[name].annotation)) is not None:
                given[name] = parsed
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError("; ".join(_describe_fault(fault) for fault in error.errors())) from None

    @classmethod
    def arguments_with(cls, role: Role) -> list[str]:
        return [name for name, field in cls.model_fields.items() if role in field.metadata]

    @classmethod
    def fields_in_order(cls) -> dict[str, FieldInfo]:
        """Return the stage's own arguments first, then those that it shares with other stages."""
        names = [name for owner in cls.__mro__ for name in inspect.get_annotations(owner)]
        return {name: cls.model_fields[name] for name in names if name in cls.model_fields}

    def to_json(self) -> Json:
        return self.model_dump(mode="json")

    def path_arguments(self) -> dict[str, str | list[str]]:
        """Return the arguments that are set to paths. A `model` that names a function is no path."""
        values = {name: getattr(self, name) for name in self.arguments_with(Role.INPUT)}
        if self._model_is_a_function():
            del values["model"]
        return {name: value for name, value in values.items() if value is not None}

    def inputs(self) -> dict[str, str]:
        """Return each path to fetch by its input's name: the argument's, or in a list `argument.0` and so on."""
        paths: dict[str, str] = {}
        for name, value in self.path_arguments().items():
            if isinstance(value, list):
                paths |= {f"{name}.{index}": path for index, path in enumerate(value)}
            else:
                paths[name] = value
        return paths

    def deciding_settings(self) -> Json:
        """Return the arguments that enter the key as they are written. Paths enter it by their bytes."""
        left_out = {*self.path_arguments(), *self.arguments_with(Role.TUNING)}
        return self.model_dump(mode="json", exclude=left_out, exclude_none=True)

    def author_arguments(self) -> set[str]:
        """Return the arguments in use that only the DAG's author may set."""
        names = {name for name in self.arguments_with(Role.AUTHOR) if getattr(self, name) is not None}
        return names | {"model"} if self._model_is_a_function() else names

    def _model_is_a_function(self) -> bool:
        return names_function(getattr(self, "model", None) or "")

    def calls_user_code(self) -> bool:
        """Tell whether the stage runs the user's code, which is not in the key, and so is reused only on request."""
        return bool(self.author_arguments() - self.naming_nothing_beyond_the_key())

    def naming_nothing_beyond_the_key(self) -> set[str]:
        return {"pipeline", "provider", "to_label"}

    def is_reusable(self) -> bool:
        """Tell whether the result follows from the inputs alone. A measurement does not, and is never reused."""
        return True

    def shard_of(self, argument: str) -> tuple[int, int] | None:
        """Return the index and the count of shards, if the stage reads only one shard of this input."""
        return None

    def models_that_it_runs(self) -> tuple[str, ...]:
        return ("model", "baseline_model") if self.RUNS_THE_MODEL else ()

    def members(self) -> list[str]:
        """Return the inputs that become part of the artifact without being copied."""
        return []

    def output_formats(self) -> tuple[str, ...]:
        """Return the names of the model formats that the stage may write."""
        return ()

    def check_result(self, summary: Json) -> None:
        """Refuse a result that is not what was asked for, in a way that its key does not show."""

    def is_unfit_to_ship(self, summary: Json) -> bool:
        """Tell whether the result is a model that must not replace the file that `--output` names."""
        return False

    def failure_message(self, summary: Json) -> str | None:
        """Return why a result, although it is stored, should fail the task or the command."""
        return None


def argument_of(input_name: str) -> str:
    """Return the argument that an input belongs to, such as "shards" for "shards.2"."""
    return input_name.partition(".")[0]


def _describe_fault(fault: Mapping[str, Any]) -> str:
    """Reword one of pydantic's errors so that it names the argument and its value."""
    name = ".".join(map(str, fault["loc"]))
    message = str(fault["msg"]).removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{name} is required"
    if not name:
        return message
    return f"{name} is {fault['input']!r:.80}, but {message.replace('Input should', 'it should', 1)}"
