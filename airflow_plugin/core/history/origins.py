"""Following a result's inputs back through the store, to the user's own files."""

from airflow_plugin.core.artifacts.artifact import Artifact
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.manifest import Manifest
from airflow_plugin.core.documents.verdict import Origins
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
    return Origins(model=model, data=None if data == model else data)  # A plain file of outputs names no data.


def _follow(store: Store, manifest: Manifest, way: tuple[str, ...]) -> str | None:
    origin = next((manifest.inputs[name] for name in way if name in manifest.inputs), None)
    if origin is None:  # A model that is a function is an argument, and no input.
        return manifest.spec.get("model") if "model" in way else None
    if origin.artifact is None:
        return origin.uri
    try:
        earlier = store.open_path(origin.artifact)
    except InputError:  # It was pruned.
        return None
    return _follow(store, earlier.manifest, way)
