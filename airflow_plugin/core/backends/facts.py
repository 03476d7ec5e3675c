"""Gathering what is known of a model, from its artifact or from the model itself."""

from zlib_ng import zlib_ng

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.store.inputs import LocalInput


def stored_facts(item: LocalInput | None) -> ModelFacts | None:
    """Return the facts of a model that a stage made. Only those say how it was quantised."""
    if item and item.manifest and ModelFacts.FILE_NAME in item.manifest.files:
        return ModelFacts.read_from(item.path)
    return None


def model_facts(model: ModelFile, item: LocalInput | None, signature: str | None = None) -> ModelFacts:
    """Return the facts of the model in an input. It is opened only if none are stored, or to describe a signature."""
    if signature:
        return describe_model(model, model.open(RuntimeOptions(signature)))
    return stored_facts(item) or describe_model(model, model.open())


def describe_model(model: ModelFile, runtime: Runtime, compressed_bytes: int | None = None) -> ModelFacts:
    return ModelFacts(
        model_format=model.format.name,
        digest=model.digest(),
        size_bytes=sum(path.stat().st_size for path in model.files().values()),
        compressed_bytes=compressed_bytes or deflated_size(model),
        inputs=runtime.inputs,
        outputs=runtime.outputs,
        structure=runtime.structure(),
        card=runtime.card,
        tuning_fingerprints=model.tuned_on(),
    )


def deflated_size(model: ModelFile) -> int:
    """Return the model's size once compressed, as it would be in an app's package."""
    size = 0
    for path in model.files().values():
        compressor = zlib_ng.compressobj(6, wbits=-15)  # A negative `wbits` leaves the header out.
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                size += len(compressor.compress(chunk))
        size += len(compressor.flush())
    return size
