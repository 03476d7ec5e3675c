"""Gathering what is known of a model, from its artifact or from the model itself."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from zlib_ng import zlib_ng

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.store.inputs import LocalInput

_CHUNK_BYTES, _ESTIMATED_FROM_BYTES, _PARTS_SKIPPED = 1 << 20, 100_000_000, 8
"""Of a larger file, only about a dozen chunks are compressed, since a language model would take minutes."""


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


def describe_model(model: ModelFile, runtime: Runtime, compressed_bytes: Future[int] | None = None) -> ModelFacts:
    compressed_bytes = compressed_bytes or deflating(model)
    return ModelFacts(
        model_format=model.format.name,
        digest=model.digest(),
        size_bytes=sum(path.stat().st_size for path in model.files().values()),
        inputs=runtime.inputs,
        outputs=runtime.outputs,
        structure=runtime.structure(),
        card=runtime.card,
        tuning_fingerprints=model.tuned_on(),
        compressed_bytes=compressed_bytes.result(),
    )


def deflating(model: ModelFile) -> Future[int]:
    """Start to find the model's size once compressed, as in an app's package. Opening the model leaves a core idle."""
    background = ThreadPoolExecutor(1)
    size = background.submit(lambda: sum(map(_deflated_size, model.files().values())))
    background.shutdown(wait=False)
    return size


def _deflated_size(path: Path) -> int:
    size, compressor = 0, zlib_ng.compressobj(6, wbits=-15)  # A negative `wbits` leaves the header out.
    whole, read = path.stat().st_size, 0
    stride = max(1, whole // _ESTIMATED_FROM_BYTES * _PARTS_SKIPPED) * _CHUNK_BYTES
    with path.open("rb") as file:
        for start in range(0, whole, stride):
            file.seek(start)
            size += len(compressor.compress(chunk := file.read(_CHUNK_BYTES)))
            read += len(chunk)
    return (size + len(compressor.flush())) * whole // max(1, read)
