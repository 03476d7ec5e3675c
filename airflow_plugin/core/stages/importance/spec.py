"""The arguments of a step that `quantize` and `repair` take by themselves. It is no command."""

from pydantic import Field

from airflow_plugin.core.base.tools import LLAMA_CPP
from airflow_plugin.core.options.spec import Input, Spec


class ImportanceSpec(Spec):
    """Measure how much each weight of a .gguf matters on some text."""

    COMMAND = "importance"
    KIND = "importance"
    LIBRARIES = ("pyarrow", "jinja2")
    TOOLS = (LLAMA_CPP,)

    model: Input = Field(description="The float .gguf.")
    calibration: Input = Field(description="Texts or chats.")
