"""The arguments of `record`."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from airflow_plugin.core.documents.endpoint import Endpoint
from airflow_plugin.core.documents.recording import FedParts
from airflow_plugin.core.options.limits import ignorable_in
from airflow_plugin.core.options.models import IMAGE_LIBRARIES, FeedingSpec, RuntimeSpec, Weights
from airflow_plugin.core.options.spec import Input, OptionalInput, Role


class RecordSpec(RuntimeSpec, FeedingSpec):
    """Run a dataset through a model and store the outputs."""

    COMMAND = "record"
    KIND = "recording"
    REVISION = 8
    GROWING_INPUT = "dataset"
    MATCHING_FILE = FedParts.FILE_NAME
    LIBRARIES = ("numpy", "ai-edge-litert", "tensorflow", "torch", *IMAGE_LIBRARIES)
    OUTPUT_SUFFIXES = (".npz", ".tfrec")

    model: OptionalInput = Field(
        None, description="A .tflite, .onnx, SavedModel or .pt2, or a PyTorch module:function."
    )
    dataset: Input = Field(description="A prepared dataset or any source.")
    endpoint: Annotated[Endpoint | None, Role.AUTHOR] = Field(
        None, description="Instead of a model, a running server, as StartServerOperator returns it."
    )
    workers: Annotated[int | None, Role.TUNING] = Field(
        None, ge=1, le=1024, description="Interpreters that run at once. Default: chosen for the cores."
    )
    threads: Annotated[int | None, Role.TUNING] = Field(
        None, ge=1, le=1024, description="Threads of each interpreter. Default: the cores left over."
    )
    weights: Weights = None
    dequantize: Annotated[bool, Role.TUNING] = Field(
        False, description="Write --output as float. The stored recording is always raw."
    )
    layer_samples: int | None = Field(
        None, ge=0, le=256, description="Samples traced layer by layer, for diagnosis. Default: 4 to 32, by size."
    )
    ignore: Annotated[list[str] | None, ignorable_in("record")] = Field(
        None, description="clipped_inputs records even if most values lie beyond the range of a quantised input."
    )
    shard_count: PositiveInt = Field(1, description="Shards that the dataset is split into.")
    shard_index: int = Field(0, ge=0, description="The shard to record, from 0.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.model is None) == (self.endpoint is None):
            raise ValueError("give either model or endpoint")
        if self.endpoint and self.target:
            raise ValueError("give either endpoint or target")
        if self.shard_index >= self.shard_count:
            raise ValueError(f"shard_index is {self.shard_index}, but shard_count is only {self.shard_count}")
        if self.delegate_options and not self.delegate:
            raise ValueError("delegate_options needs delegate")
        return self

    def is_reusable(self) -> bool:
        return self.endpoint is None

    def shard_of(self, argument: str) -> tuple[int, int] | None:
        """With a batch size, a shard ends where a batch does, and so not with a part."""
        return (self.shard_index, self.shard_count) if argument == "dataset" and not self.batch_size else None
