"""Limits that a team keeps in a TOML file, which the gate and a repair take as if they were arguments."""

import tomllib
from typing import TypeVar

from airflow_plugin.core.base.errors import InputError, did_you_mean, quoted
from airflow_plugin.core.base.text_files import decode_text
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents import check as codes
from airflow_plugin.core.documents.evaluation import CLASSIFICATION
from airflow_plugin.core.options.limits import OTHER_OUTPUTS
from airflow_plugin.core.options.scoring import MAIN_METRICS
from airflow_plugin.core.options.spec import parse_argument
from airflow_plugin.core.stages.gate.spec import GateSpec, ModelLimits
from airflow_plugin.core.store.store import Store

_SpecWithLimits = TypeVar("_SpecWithLimits", bound=ModelLimits)
_OF_THE_MAIN_METRIC = {"max_accuracy_drop", "min_relative_accuracy"}
_BY_METRIC = ("max_drop", "max_relative_drop")


def read_limits(path: str | None, store: Store) -> Json:
    """Return the file's limits by name, after checking them all, so that no misspelt one is passed over."""
    if path is None:
        return {}
    location = store.locate(path)
    if (content := location.read()) is None:
        raise InputError(f"limits: {location} does not exist, or is no file")
    try:
        limits = tomllib.loads(decode_text(content, location))
    except tomllib.TOMLDecodeError as error:
        example = 'max_accuracy_drop = "1%"'
        raise InputError(f"limits: {location} is not TOML: {error}; a line should read like {example}") from None
    try:
        _check(limits)
    except InputError as error:
        raise InputError(f"limits: in {location}, {error}") from None
    return limits


def with_limits(spec: _SpecWithLimits, limits: Json, task: str | None) -> _SpecWithLimits:
    """Return the spec with those of the file's limits that it takes, and with no file left to read."""
    taken = {name: value for name, value in limits.items() if name in type(spec).model_fields}
    return spec.build(merge_limits(taken, spec.model_dump(exclude_unset=True, exclude={"limits"}), task))


def merge_limits(in_the_file: Json, given: Json, task: str | None) -> Json:
    """An argument replaces the file's limits on the same figure, under whichever name. All others add up."""
    main = MAIN_METRICS.get(task or CLASSIFICATION)
    given = {name: value for name, value in given.items() if value is not None}
    kept = GateSpec.build({"evaluation": "any", **in_the_file}).model_dump(include=set(in_the_file))
    given_metrics = {metric for name in _BY_METRIC for metric in given.get(name, ())}
    if given.keys() & _OF_THE_MAIN_METRIC or "max_accuracy_drop" in given.get("ignore", ()):
        given_metrics.add(main)
    named = {*given, *given.get("ignore", ()), *given.get("fail_on", ())}
    merged = dict(given)
    for name, value in kept.items():
        if isinstance(value, list):
            merged[name] = [*(code for code in value if code not in named), *given.get(name, ())]
        elif name in _BY_METRIC:
            others = {metric: budget for metric, budget in value.items() if metric not in given_metrics}
            merged[name] = others | given.get(name, {}) or None
        elif isinstance(given.get(name), dict):
            merged[name] = (value if isinstance(value, dict) else {OTHER_OUTPUTS: value}) | given[name]
        elif name not in named and not (name in _OF_THE_MAIN_METRIC and main in given_metrics):
            merged[name] = value
    return merged


def _check(limits: Json) -> None:
    if not limits:
        raise InputError("there are no limits")
    known = GateSpec.limit_names()
    for name in limits:
        if name not in known:
            hint = did_you_mean(name.replace("-", "_"), known) or f"; the limits are {quoted(known, len(known))}"
            raise InputError(f'"{name}" is no limit of the gate{hint}')
    if empty := [name for name, value in limits.items() if isinstance(value, str) and not value.strip()]:
        raise InputError(f"{empty[0]} is empty; give it a value, or remove its line")
    GateSpec.build({"evaluation": "any", **limits})
    ignored = parse_argument("ignore", limits.get("ignore"), list[str]) or []
    if of_other_stages := sorted(set(ignored) - codes.IGNORABLE["gate"]):
        raise InputError(f'ignore has "{of_other_stages[0]}", which is for an earlier stage; give it as an argument')
