"""The arguments of `stop`."""

from typing import Annotated

from pydantic import Field

from airflow_plugin.core.documents.endpoint import Endpoint
from airflow_plugin.core.options.spec import Role, Spec


class StopSpec(Spec):
    """Stop a server, or take a staged version off a standing one."""

    COMMAND = "stop"

    endpoint: Annotated[Endpoint | None, Role.AUTHOR] = Field(None, description="What StartServerOperator returned.")
