"""The embedded server's process: it loads the repository, listens, and watches for new versions.

One event loop reads and answers all requests, which costs less CPU than a thread for each. Models run beside it.

Usage: python -m airflow_plugin.core.serving.embedded.server CONFIG.json
"""

import asyncio
import sys
from pathlib import Path

import grpc
import uvloop

from airflow_plugin.core.backends.runtime import RuntimeOptions
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import Value
from airflow_plugin.core.options.models import Kernels
from airflow_plugin.core.serving.client import LARGE_MESSAGES
from airflow_plugin.core.serving.embedded.services import OpenInferenceServices, TensorFlowServingServices
from airflow_plugin.core.serving.embedded.versions import LoadedVersions
from airflow_plugin.core.serving.embedded.workers import Capacity
from airflow_plugin.core.serving.supervisor import write_number

PORT_FILE = "port"
"""Written beside the configuration once the server listens."""


class EmbeddedConfig(Value):
    address: str
    repository: Path
    watch: bool
    """Whether to look for new versions. Without it, a model that fails to load ends the server."""
    loaded_versions: int
    signature: str | None = None
    kernels: Kernels
    provider: str | None = None
    threads: int
    capacity: Capacity


def main(config_file: Path) -> None:
    config = EmbeddedConfig.model_validate_json(config_file.read_bytes())
    uvloop.run(_serve(config, config_file.with_name(PORT_FILE)))


async def _serve(config: EmbeddedConfig, port_file: Path) -> None:
    runtime_options = RuntimeOptions(
        config.signature, threads=config.threads, kernels=config.kernels, provider=config.provider
    )
    versions = LoadedVersions(config.repository, runtime_options, config.capacity, config.loaded_versions)
    # gRPC shares ports by default, and an older server would then answer some of the requests.
    options = [*LARGE_MESSAGES, ("grpc.so_reuseport", 0)]
    handlers = [*TensorFlowServingServices(versions).handlers(), *OpenInferenceServices(versions).handlers()]
    server = grpc.aio.server(handlers=handlers, options=options)
    try:
        port = server.add_insecure_port(config.address)
    except RuntimeError:
        print(f"cannot listen on {config.address}: the address is in use, or is not this machine's", file=sys.stderr)
        sys.exit(InputError.exit_status)
    await asyncio.to_thread(versions.refresh)
    if versions.has_failures() and not config.watch:
        sys.exit(InputError.exit_status)
    sys.setswitchinterval(0.0005)  # By default a model's thread would wait 5 ms for the GIL.
    await server.start()
    write_number(port_file, port)
    while config.watch:
        await asyncio.sleep(1)
        try:
            await asyncio.to_thread(versions.refresh)
        except OSError as error:  # What is loaded stays in service.
            print(f"cannot read {config.repository}: {error}", file=sys.stderr)
    await server.wait_for_termination()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
