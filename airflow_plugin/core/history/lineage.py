"""Comparing how two artifacts were made, for `quantgate diff`, by following their manifests back to users' files."""

from airflow_plugin.core.artifacts.artifact import Artifact
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.documents.manifest import InputOrigin, Manifest
from airflow_plugin.core.history.changes import describe_differences
from airflow_plugin.core.specs.base import argument_of
from airflow_plugin.core.wording.errors import InputError

_NEVER_A_CAUSE = {"endpoint", "shard_index", "date"}
"""Settings that differ between any two runs."""


def lineage_differences(first: Artifact, second: Artifact) -> list[str]:
    """Return one line for each setting, library, host and original file in which the two artifacts' making differs."""
    first, second = _or_first_shard(first), _or_first_shard(second)
    command = first.manifest.command
    if command != second.manifest.command:
        return [f"one is made by {command}, and the other by {second.manifest.command}"]
    lines = [f"{command}: {line}" for line in _own_differences(first.manifest, second.manifest)]
    input_names = {*first.manifest.inputs, *second.manifest.inputs}
    # The comparison with the promoted model follows from the other changes, so it comes last.
    for name in sorted(input_names, key=lambda name: (name == "baseline_evaluation", name)):
        lines += _input_differences(first, second, name)
    return list(dict.fromkeys(lines))


def _or_first_shard(artifact: Artifact) -> Artifact:
    """Shards share their model, data and settings, so one of them speaks for a joined recording."""
    return next(iter(artifact.members()), artifact)


def _own_differences(first: Manifest, second: Manifest) -> list[str]:
    left_out = {*map(argument_of, [*first.inputs, *second.inputs]), *_NEVER_A_CAUSE}

    def settings(manifest: Manifest) -> Json:
        return {name: value for name, value in manifest.spec.items() if name not in left_out and value is not None}

    return [
        *(f"setting {line}" for line in describe_differences(settings(first), settings(second))),
        *(f"library {line}" for line in describe_differences(first.libraries, second.libraries)),
        *(f"host {line}" for line in describe_differences(first.host.hardware(), second.host.hardware())),
    ]


def _input_differences(first: Artifact, second: Artifact, name: str) -> list[str]:
    before, after = first.manifest.inputs.get(name), second.manifest.inputs.get(name)
    if before and after:
        if before.digest == after.digest:
            return []
        try:
            first_source, second_source = first.input_artifact(name), second.input_artifact(name)
        except InputError:  # One of them was pruned.
            first_source = second_source = None
        source_differences = lineage_differences(first_source, second_source) if first_source and second_source else []
        if source_differences:
            return source_differences
    return [f"{first.manifest.command}: {name} from {_describe(before)} to {_describe(after)}"]


def _describe(origin: InputOrigin | None) -> str:
    return f"{origin.uri} ({origin.digest[:12]})" if origin else "none"
