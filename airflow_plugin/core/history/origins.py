"""Following a result's inputs back through the store: to the user's own files, and past the libraries that ran."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.documents.history import StageUse
from airflow_plugin.core.documents.manifest import InputOrigin, Manifest
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.verdict import Origins
from airflow_plugin.core.store.artifact import Artifact
from airflow_plugin.core.store.listing import EXTRA_ASSETS
from airflow_plugin.core.store.store import Store

_TOWARDS_THE_MODEL = ("evaluation", "candidate", "shards.0", "model")
_TOWARDS_THE_REFERENCE = ("reference", "shards.0", "model")
_TOWARDS_THE_DATA = ("dataset", "source", "candidate", "shards.0")
"""The inputs to follow. Of those that a stage has, the first is taken."""
_NAMING_A_MODEL = {"model", "weights", "baseline_model", "endpoint", "shard_index", "shard_count", "shards"}
"""The arguments that say what is judged, or how the work is divided, and not how the model is measured."""


class _Made(NamedTuple):
    artifact: Artifact
    inputs: dict[str, InputOrigin]


class Ancestry:
    """A stage that this run used is followed by what this run gave it, and any other by its manifest."""

    def __init__(self, store: Store, uses: Iterable[StageUse] = ()) -> None:
        self._store = store
        self._uses = [use for use in uses if use.artifact]
        self._given = {use.artifact: use.inputs for use in self._uses if use.inputs}

    def origins(self, result_uri: str) -> Origins:
        """Name the model and the data behind an evaluation, a load test or a compilation, as far as they are known."""
        model_steps = list(self._steps(result_uri, _TOWARDS_THE_MODEL))
        model, data = (self._users_file(result_uri, way) for way in (_TOWARDS_THE_MODEL, _TOWARDS_THE_DATA))
        candidate = self.model(result_uri)
        return Origins(
            model=model,
            reference=self._users_file(result_uri, _TOWARDS_THE_REFERENCE),
            weights=next((step.inputs["weights"].uri for step in model_steps if "weights" in step.inputs), None),
            data=None if data == model else data,  # A plain file of outputs names no data.
            source_digest=candidate.read_document(ModelFacts).source_digest if candidate else None,
            stored_candidate=_file_of(candidate) if candidate else None,
        )

    def model(self, result_uri: str) -> Artifact | None:
        """Return the stored model that a result is about. There is none if plain files were used."""
        artifacts = (step.artifact for step in self._steps(result_uri, _TOWARDS_THE_MODEL))
        return next((artifact for artifact in artifacts if artifact.manifest.kind == "model"), None)

    def repair(self, result_uri: str) -> Manifest | None:
        """Return the manifest of the search that chose the model behind a result, if one did."""
        manifests = (step.artifact.manifest for step in self._steps(result_uri, _TOWARDS_THE_MODEL))
        return next((manifest for manifest in manifests if manifest.command == "repair"), None)

    def libraries(self, result_uris: list[str]) -> dict[str, str]:
        """Return each library's version in the stages behind these results. Stages that disagree give several."""
        versions: defaultdict[str, set[str]] = defaultdict(set)
        for artifact in self._all_behind(result_uris, past_models=True):
            for name, version in artifact.manifest.libraries.items():
                versions[name].add(version)
        return {name: " and ".join(sorted(found)) for name, found in versions.items()}

    def measuring_parameters(self, result_uris: list[str]) -> list[str]:
        """Return the run's parameters that chose the data behind these results, or how a model was measured on it."""
        paths = {artifact.path_in_store for artifact in self._all_behind(result_uris, past_models=False)}
        chosen = (item for use in self._uses if use.artifact in paths for item in use.from_the_run.items())
        return sorted({parameter for argument, parameter in chosen if argument not in _NAMING_A_MODEL})

    def _at(self, uri: str) -> _Made | None:
        try:
            artifact = Artifact.at(self._store.locate(uri))
        except InputError:  # It was pruned.
            return None
        return _Made(artifact, self._given.get(artifact.path_in_store, artifact.manifest.inputs)) if artifact else None

    def _behind(self, origin: InputOrigin | None) -> _Made | None:
        return self._at((self._store.root / origin.artifact).uri) if origin and origin.artifact else None

    def _steps(self, result_uri: str, way: tuple[str, ...]) -> Iterator[_Made]:
        step = self._at(result_uri)
        while step:
            yield step
            step = self._behind(_first_input(step, way))

    def _users_file(self, result_uri: str, way: tuple[str, ...]) -> str | None:
        steps = list(self._steps(result_uri, way))
        origin = _first_input(steps[-1], way) if steps else None
        if steps and origin is None:  # A model that is a function is an argument, and no input.
            return steps[-1].artifact.manifest.spec.get("model") if "model" in way else None
        return origin.uri if origin and not origin.artifact else None

    def _all_behind(self, result_uris: list[str], past_models: bool) -> Iterator[Artifact]:
        waiting, seen = list(filter(None, map(self._at, result_uris))), set[str | None]()
        while waiting:
            step = waiting.pop()
            if step.artifact.uri not in seen and (past_models or step.artifact.manifest.kind != "model"):
                seen.add(step.artifact.uri)
                yield step.artifact
                waiting += filter(None, map(self._behind, step.inputs.values()))


def _first_input(step: _Made, way: tuple[str, ...]) -> InputOrigin | None:
    return next((step.inputs[name] for name in way if name in step.inputs), None)


def _file_of(model: Artifact) -> str:
    """Return the URI of the model's one file, or of its folder if it has several."""
    files = [name for name in model.manifest.files if name.startswith("1/") and EXTRA_ASSETS not in name]
    return (model.location / (files[0] if len(files) == 1 else "1")).uri
