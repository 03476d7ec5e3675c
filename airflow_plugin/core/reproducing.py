"""Making an artifact again from its manifests, for `quantgate reproduce`."""

import copy
from dataclasses import replace

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.temporary import temporary_folder
from airflow_plugin.core.base.values import Json, Value
from airflow_plugin.core.documents.manifest import Manifest
from airflow_plugin.core.documents.verdict import Verdict
from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.history.changes import lineage_differences
from airflow_plugin.core.job import JobContext
from airflow_plugin.core.stages.table import stored_spec_class
from airflow_plugin.core.store.artifact import Artifact
from airflow_plugin.core.store.inputs import is_registry_uri


class Reproduction(Value):
    identical: bool
    differs: list[str]
    """The files that came out differently, or for a verdict the parts of its decision."""
    causes: list[str]


def reproduce(artifact: Artifact, invocation: Invocation, allow_code: bool) -> Reproduction:
    """Make the artifact and all that it came from again, in a temporary store, and compare the two."""
    if _is_measurement(artifact.manifest):
        raise InputError(f"{artifact.uri} is a measurement, which can be repeated but not reproduced")
    with temporary_folder() as folder:
        empty_store = invocation.store.elsewhere(replace(invocation.store.settings, store=str(folder)))
        rebuilder = _Rebuilder(replace(invocation, store=empty_store), allow_code)
        # An earlier night made the promoted model, from files that tonight's have usually replaced.
        if promoted := artifact.follow_inputs("baseline_evaluation", "reference", "model"):
            rebuilder.take_as_it_is(promoted)
        rebuilt = rebuilder.rebuild(artifact)
        before, after = _content(artifact.manifest), _content(rebuilt.manifest)
        differs = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
        causes = [line.replace(f"{folder}/", "") for line in lineage_differences(artifact, rebuilt)] if differs else []
    return Reproduction(identical=not differs, differs=differs, causes=causes)


class _Rebuilder:
    def __init__(self, invocation: Invocation, allow_code: bool) -> None:
        self._invocation, self._allow_code = invocation, allow_code
        self._rebuilt: dict[str, Artifact] = {}

    def take_as_it_is(self, original: Artifact) -> None:
        self._rebuilt[original.uri] = original

    def rebuild(self, original: Artifact) -> Artifact:
        """Return the new artifact. A measurement among the inputs is taken as it is."""
        if original.uri not in self._rebuilt:
            self._rebuilt[original.uri] = original if _is_measurement(original.manifest) else self._run_again(original)
        return self._rebuilt[original.uri]

    def _run_again(self, original: Artifact) -> Artifact:
        manifest = original.manifest
        spec_class = stored_spec_class(manifest.command)
        spec = spec_class.build(manifest.spec)
        if (spec.calls_user_code() or "target" in spec.author_arguments()) and not self._allow_code:
            what = "ran code" if spec.calls_user_code() else "logged in to a device"
            raise InputError(f"`{manifest.command}` {what} that its manifest names; if you trust it, add --allow-code")
        arguments = copy.deepcopy(manifest.spec)
        for name, origin in manifest.inputs.items():
            if is_registry_uri(origin.uri):  # The spec may name an alias, which has moved on since.
                arguments[name] = origin.uri
            elif source := original.input_artifact(name):
                argument, _, place_in_list = name.partition(".")
                if place_in_list:
                    arguments[argument][int(place_in_list)] = self.rebuild(source).uri
                else:
                    arguments[argument] = self.rebuild(source).uri
        self._invocation.reporter.note(f"running {manifest.command}")
        context = JobContext()
        if manifest.kind == "verdict":  # The temporary store has no promotions.
            verdict = original.read_document(Verdict)
            context.promoted, context.own_night = verdict.promoted, verdict.own_night
        result = run_stage(spec_class.build(arguments), self._invocation, context)
        assert result.artifact
        return result.artifact


def _is_measurement(manifest: Manifest) -> bool:
    """A verdict is never reused, but its decision does follow from its inputs."""
    return manifest.kind != "verdict" and not stored_spec_class(manifest.command).build(manifest.spec).is_reusable()


def _content(manifest: Manifest) -> Json:
    """Return the digests that a rerun must reproduce. Of a verdict, which holds paths too, only the decision counts."""
    if manifest.kind == "verdict":
        return {name: manifest.summary[name] for name in ("verdict", "checks", "figures")}
    members = {name: manifest.inputs[name].digest for name in manifest.members}
    return {name: file.digest for name, file in manifest.files.items()} | members
