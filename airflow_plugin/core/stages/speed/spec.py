"""The arguments of `speed`."""

from pydantic import Field

from airflow_plugin.core.base.tools import LLAMA_CPP
from airflow_plugin.core.options.models import FeedingSpec, RuntimeSpec
from airflow_plugin.core.options.spec import Input
from airflow_plugin.core.stages.record.spec import RecordSpec


class SpeedSpec(RuntimeSpec, FeedingSpec):
    """Time a model and its float model in turns, on the same samples and with no server."""

    COMMAND = "speed"
    KIND = "speed"
    LIBRARIES = RecordSpec.LIBRARIES
    TOOLS = (LLAMA_CPP,)

    model: Input = Field(description="The quantised model.")
    baseline_model: Input = Field(description="The float model.")
    dataset: Input = Field(description="Its first samples are timed.")
    threads: int = Field(1, ge=1, le=1024, description="Threads of each model.")

    def is_reusable(self) -> bool:
        return False
