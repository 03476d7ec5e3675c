"""Answering "what changed?": how one verdict's provenance differs from another's."""

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents.history import Change, ChangeKind, Provenance
from airflow_plugin.core.documents.manifest import InputOrigin, Manifest
from airflow_plugin.core.documents.model import Recipe
from airflow_plugin.core.options.spec import argument_of
from airflow_plugin.core.store.artifact import Artifact

_NEVER_A_CAUSE = {"endpoint", "shard_index", "date"}
"""Settings that differ between any two runs."""
_OF_A_FORMAT = {"format", "kernels", "provider", "interface", "protocol"}


def what_changed(before: Provenance, after: Provenance) -> list[Change]:
    details: dict[ChangeKind, list[str]] = {
        "model": _model_change(before, after),
        "data": _digest_change(before.data, after.data, before.data_note, after.data_note),
        "calibration": _digest_change(
            before.calibration, after.calibration, before.calibration_note, after.calibration_note
        ),
        "settings": _setting_changes(before, after),
        "libraries": _library_changes(before.libraries, after.libraries),
        "host": describe_differences(before.host.hardware(), after.host.hardware()),
        # Another target altogether is among the settings.
        "target": describe_differences(before.target.identity, after.target.identity)
        if before.target and after.target and before.target.name == after.target.name
        else [],
    }
    if before.libraries.get("quantgate") != after.libraries.get("quantgate"):
        for kind in ("data", "calibration"):
            if details[kind] and getattr(before, f"{kind}_note") == getattr(after, f"{kind}_note"):
                details[kind].append("the other release of Quantgate may only have stored the same samples otherwise")
    if details["data"] and before.calibration_is_of_the_data and after.calibration_is_of_the_data:
        details["calibration"] = []
    if not any(details.values()):  # The quantised file follows from all the rest, so it is a cause only on its own.
        files = (side.candidate or side.model for side in (before, after))
        details["model"] = [f"the quantised file, {text}" for text in _digest_change(*files)]
    return [Change(what=kind, detail="; ".join(lines)) for kind, lines in details.items() if lines]


def describe_differences(before: Json, after: Json) -> list[str]:
    """Return a line such as "mode from int8 to int16" for each name whose value differs."""
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    return [f"{name} from {before.get(name, 'unset')} to {after.get(name, 'unset')}" for name in names]


def _setting_changes(before: Provenance, after: Provenance) -> list[str]:
    if _has_another_format(before, after):
        before, after = (
            side.model_copy(update={"settings": _without_what_follows_from_the_format(side)})
            for side in (before, after)
        )
    if before.recipe == after.recipe:
        return describe_differences(before.settings, after.settings)
    if after.recipe is None:
        recipe = f"the recipe is dropped ({before.recipe})"
    else:
        recipe = f"a new recipe ({after.recipe})" + (f", in place of ({before.recipe})" if before.recipe else "")
    others = [
        {name: value for name, value in side.settings.items() if name not in Recipe.model_fields}
        for side in (before, after)
    ]
    return [recipe, *describe_differences(*others)]


def _has_another_format(before: Provenance, after: Provenance) -> bool:
    return bool(before.model_format and after.model_format and before.model_format != after.model_format)


def _without_what_follows_from_the_format(side: Provenance) -> Json:
    return {name: value for name, value in side.settings.items() if name not in _OF_A_FORMAT} | {
        "format": side.model_format
    }


def _model_change(before: Provenance, after: Provenance) -> list[str]:
    if not (before.candidate or after.candidate) and before.reference and after.reference:
        return _digest_change(before.reference, after.reference)  # Only speed was judged, and `model` is quantised.
    moved = [
        f"{old.name} from revision {old.revision[:12]} to {new.revision[:12]}"
        if old.name == new.name
        else f"from {old} to {new}"
        for old, new in ((before.source, after.source), (before.candidate_source, after.candidate_source))
        if old and new and old != new
    ]
    if moved:
        are_the_same = (before.model, before.reference) == (after.model, after.reference)
        return [line + ", with the same files" * are_the_same for line in moved]
    if before.model != after.model or not (before.candidate or after.candidate):
        return _digest_change(before.model, after.model)
    return [f"the reference, {text}" for text in _digest_change(before.reference, after.reference)]


def _library_changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    shared = before.keys() & after.keys()  # One that was absent cannot have been used.
    return describe_differences({name: before[name] for name in shared}, {name: after[name] for name in shared})


def _digest_change(
    before: str | None, after: str | None, note_before: str | None = None, note_after: str | None = None
) -> list[str]:
    """Return one line if the digests differ, and otherwise none."""
    return [] if before == after else [f"from {_short(before, note_before)} to {_short(after, note_after)}"]


def _short(digest: str | None, note: str | None) -> str:
    if digest is None:
        return "none"
    return f"{digest[:12]} ({note})" if note else digest[:12]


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
