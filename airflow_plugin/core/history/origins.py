"""Following a result's inputs back through the store: to the user's own files, and past the libraries that ran."""

from collections import defaultdict

from airflow_plugin.core.artifacts.artifact import Artifact
from airflow_plugin.core.artifacts.listing import EXTRA_ASSETS
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.manifest import InputOrigin, Manifest
from airflow_plugin.core.documents.verdict import Origins
from airflow_plugin.core.specs.repairing import RepairSpec
from airflow_plugin.core.wording.errors import InputError

_TOWARDS_THE_MODEL = ("candidate", "shards.0", "model")
_TOWARDS_THE_DATA = ("dataset", "source", "candidate", "shards.0")
"""The inputs to follow. Of those that a stage has, the first is taken."""


def find_origins(store: Store, result_uri: str) -> Origins:
    """Name the model and the data behind an evaluation, a load test or a compilation, as far as the store knows."""
    artifact = Artifact.at(store.locate(result_uri))
    if artifact is None:
        return Origins()
    model, data = (_follow(store, artifact.manifest, way) for way in (_TOWARDS_THE_MODEL, _TOWARDS_THE_DATA))
    candidate = _model_behind(store, _first_input(artifact.manifest, _TOWARDS_THE_MODEL))
    return Origins(
        model=model,
        data=None if data == model else data,  # A plain file of outputs names no data.
        stored_candidate=_file_of(candidate) if candidate else None,
    )


def _file_of(model: Artifact) -> str:
    """Return the URI of the model's one file, or of its folder if it has several."""
    files = [name for name in model.manifest.files if name.startswith("1/") and EXTRA_ASSETS not in name]
    return (model.location / (files[0] if len(files) == 1 else "1")).uri


def find_repair(store: Store, result_uri: str) -> Manifest | None:
    """Return the manifest of the search that chose the model behind a result, if one did."""
    artifact = Artifact.at(store.locate(result_uri))
    manifest = artifact.manifest if artifact else None
    while manifest and manifest.command != RepairSpec.COMMAND:
        origin = _first_input(manifest, _TOWARDS_THE_MODEL)
        manifest = _manifest_at(store, origin.artifact) if origin and origin.artifact else None
    return manifest


def find_candidate(store: Store, verdict: Manifest) -> Artifact | None:
    """Return the stored model that a verdict is about. There is none if plain files were evaluated."""
    return _model_behind(store, verdict.inputs.get("evaluation"))


def _model_behind(store: Store, origin: InputOrigin | None) -> Artifact | None:
    while origin and origin.artifact and (manifest := _manifest_at(store, origin.artifact)):
        if manifest.kind == "model":
            return store.open_path(origin.artifact)
        origin = _first_input(manifest, _TOWARDS_THE_MODEL)
    return None


def find_libraries(store: Store, result_uris: list[str]) -> dict[str, str]:
    """Return the version of each library in the stages behind these results. Stages that disagree give several."""
    artifacts = [Artifact.at(store.locate(uri)) for uri in result_uris]
    waiting, seen = [artifact.manifest for artifact in artifacts if artifact], set[str]()
    versions: defaultdict[str, set[str]] = defaultdict(set)
    while waiting:
        manifest = waiting.pop()
        for name, version in manifest.libraries.items():
            versions[name].add(version)
        paths = {origin.artifact for origin in manifest.inputs.values() if origin.artifact} - seen
        seen |= paths
        waiting += filter(None, (_manifest_at(store, path) for path in paths))
    return {name: " and ".join(sorted(found)) for name, found in versions.items()}


def _manifest_at(store: Store, path: str) -> Manifest | None:
    try:
        return store.open_path(path).manifest
    except InputError:  # It was pruned.
        return None


def _first_input(manifest: Manifest, way: tuple[str, ...]) -> InputOrigin | None:
    return next((manifest.inputs[name] for name in way if name in manifest.inputs), None)


def _follow(store: Store, manifest: Manifest, way: tuple[str, ...]) -> str | None:
    origin = _first_input(manifest, way)
    if origin is None:  # A model that is a function is an argument, and no input.
        return manifest.spec.get("model") if "model" in way else None
    if origin.artifact is None:
        return origin.uri
    earlier = _manifest_at(store, origin.artifact)
    return _follow(store, earlier, way) if earlier else None
