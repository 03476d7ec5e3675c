"""Comparing how two artifacts were made, and making one again."""

import dataclasses
import tempfile

from airflow_plugin.core.artifacts.artifact import Artifact
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.execution.reporter import Reporter
from airflow_plugin.core.execution.runner import Runner
from airflow_plugin.core.history.changes import differing
from airflow_plugin.core.specs.table import SPECS
from airflow_plugin.core.wording.errors import InputError

_NO_CAUSE = {"endpoint", "shard_index", "date"}
"""Settings that differ between any two runs."""


def _input(artifact: Artifact, name: str) -> Artifact | None:
    location = artifact.input_location(name)
    return Artifact.at(location) if location else None


def differences(first: Artifact, second: Artifact) -> list[str]:
    """What differs in the making of two artifacts, followed back to the files that they started from."""
    # Shards share their model, data and settings, so one of them speaks for a joined recording.
    first, second = (next(iter(side.members()), side) for side in (first, second))
    ours, theirs = first.manifest, second.manifest
    if ours.command != theirs.command:
        return [f"one is made by {ours.command}, and the other by {theirs.command}"]
    paths = {name.partition(".")[0] for name in (*ours.inputs, *theirs.inputs)} | _NO_CAUSE
    settings = [
        {name: value for name, value in side.spec.items() if name not in paths and value is not None}
        for side in (ours, theirs)
    ]
    lines = [f"setting {line}" for line in differing(*settings)]
    lines += [f"library {line}" for line in differing(ours.libraries, theirs.libraries)]
    lines += [
        f"host {line}" for line in differing(*(side.host.model_dump(exclude={"name"}) for side in (ours, theirs)))
    ]
    lines = [f"{ours.command}: {line}" for line in lines]
    # The comparison with the promoted model follows from the other changes, so it comes last.
    for name in sorted({*ours.inputs, *theirs.inputs}, key=lambda name: (name == "baseline_evaluation", name)):
        old, new = ours.inputs.get(name), theirs.inputs.get(name)
        if old and new and old.digest == new.digest:
            continue
        try:
            sources = [_input(side, name) if old and new else None for side in (first, second)]
        except InputError:  # Pruned.
            sources = [None, None]
        deeper = differences(sources[0], sources[1]) if sources[0] and sources[1] else []
        ends = [f"{side.uri} ({side.digest[:12]})" if side else "none" for side in (old, new)]
        lines += deeper or [f"{ours.command}: {name} from {ends[0]} to {ends[1]}"]
    return list(dict.fromkeys(lines))


def reproduce(store: Store, artifact: Artifact, reporter: Reporter, allow_code: bool) -> Json:
    """Make the artifact and all that it came from again, in a temporary store."""
    rebuilt: dict[str, Artifact] = {}

    def rebuild(original: Artifact) -> Artifact:
        manifest = original.manifest
        values = dict(manifest.spec)
        spec = SPECS[manifest.command].build(values)
        if not spec.is_derived() and manifest.kind != "verdict":
            if original is artifact:
                raise InputError(f"{artifact.uri} is a measurement, which can be repeated but not reproduced")
            return original
        if spec.calls_user_code() and not allow_code:
            raise InputError(
                f"`{manifest.command}` ran code that its manifest names; if you trust it, add --allow-code"
            )
        for name in manifest.inputs:
            if source := _input(original, name):
                if source.uri not in rebuilt:
                    rebuilt[source.uri] = rebuild(source)
                argument, _, place = name.partition(".")
                uri = rebuilt[source.uri].uri
                values[argument] = (
                    [uri if n == int(place) else v for n, v in enumerate(values[argument])] if place else uri
                )
        reporter.note(f"running {manifest.command}")
        result = Runner(empty, reporter).run(SPECS[manifest.command].build(values)).artifact
        assert result
        return result

    with tempfile.TemporaryDirectory() as folder:
        empty = store.elsewhere(dataclasses.replace(store.settings, store=folder))
        again = rebuild(artifact)
        ours, theirs = _content(artifact), _content(again)
        changed = sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))
        causes = [line.replace(f"{folder}/", "") for line in differences(artifact, again)] if changed else []
    return {"identical": not changed, "differs": changed, "causes": causes}


def _content(artifact: Artifact) -> Json:
    """A verdict's files also hold paths and the history, so it is judged by its decision."""
    manifest = artifact.manifest
    if manifest.kind == "verdict":
        return {name: manifest.summary[name] for name in ("verdict", "checks", "figures")}
    members = {name: manifest.inputs[name].digest for name in manifest.members}
    return {name: file.digest for name, file in manifest.files.items()} | members
