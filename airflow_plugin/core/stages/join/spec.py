"""The arguments of `join`."""

from typing import Annotated

from pydantic import Field

from airflow_plugin.core.options.spec import Role, Spec


class JoinSpec(Spec):
    """Join the shards of a recording, without copying them."""

    COMMAND = "join"
    KIND = "recording"
    OUTPUT_SUFFIXES = (".npz", ".tfrec")

    shards: Annotated[list[str], Role.INPUT] = Field(min_length=1, description="Every shard's URI, in any order.")
    dequantize: Annotated[bool, Role.TUNING] = Field(False, description="Write --output as float.")

    def members(self) -> list[str]:
        return list(self.inputs())
