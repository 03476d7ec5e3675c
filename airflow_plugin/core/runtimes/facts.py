"""What is known of a model. It travels from the model to its recordings, their evaluation and the verdict."""

from zlib_ng import zlib_ng

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.data.source import Preprocessing
from airflow_plugin.core.data.survey import ValueRange
from airflow_plugin.core.documents.base import Document, Json, Value
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.runtimes.model_files import ModelFile
from airflow_plugin.core.runtimes.runtime import Runtime, Structure

MODEL_FACTS = "model.json"


class Calibration(Value):
    digest: str
    count: int
    ranges: dict[str, ValueRange]
    synthetic: bool = False
    classes: list[str] | None = None
    preprocessing: Preprocessing | None = None
    fingerprints: str = ""
    """Each sample's hash as its source held it, then as it was stored: 16 hex digits each."""


class ModelFacts(Document):
    FORMAT = "quantgate.model"

    model_format: str
    digest: str
    source_digest: str | None = None
    """Of the file that the model was first exported or quantised from."""
    size_bytes: int
    compressed_bytes: int
    inputs: list[Tensor]
    outputs: list[Tensor]
    structure: Structure
    settings: Json = {}  # noqa: RUF012
    """How it was quantised."""
    calibration: Calibration | None = None

    def summary(self) -> Json:
        return {
            "format": self.model_format,
            "digest": self.digest,
            "size_bytes": self.size_bytes,
            "inputs": {tensor.name: tensor.model_dump(include={"dtype", "shape"}) for tensor in self.inputs},
            "outputs": {tensor.name: tensor.model_dump(include={"dtype", "shape"}) for tensor in self.outputs},
        }


def deflated_size(model: ModelFile) -> int:
    size = 0
    for path in model.files().values():
        compressor = zlib_ng.compressobj(6, wbits=-15)
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                size += len(compressor.compress(chunk))
        size += len(compressor.flush())
    return size


def describe_model(model: ModelFile, runtime: Runtime) -> ModelFacts:
    return ModelFacts(
        model_format=model.format,
        digest=model.digest(),
        size_bytes=sum(path.stat().st_size for path in model.files().values()),
        compressed_bytes=deflated_size(model),
        inputs=runtime.inputs,
        outputs=runtime.outputs,
        structure=runtime.structure(),
    )


def stored_facts(item: LocalInput | None) -> ModelFacts | None:
    """The facts of a model that a stage made."""
    if item is None or item.manifest is None or MODEL_FACTS not in item.manifest.files:
        return None
    return ModelFacts.parse((item.path / MODEL_FACTS).read_bytes(), item.path / MODEL_FACTS)
