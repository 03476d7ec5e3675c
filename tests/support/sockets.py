"""A gRPC server of plain bytes, from the gRPC library itself."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from airflow_plugin.core.serving.client import LARGE_MESSAGES


@contextlib.contextmanager
def serving_bytes(service, methods, address="127.0.0.1:0", compression=None, threads=16, **options):
    """Yield the target of a server whose methods are `function(request, context)`. Options omit "grpc."."""
    handlers = {name: grpc.unary_unary_rpc_method_handler(function) for name, function in methods.items()}
    settings = dict(LARGE_MESSAGES) | {f"grpc.{name}": value for name, value in options.items()}
    server = grpc.server(
        ThreadPoolExecutor(threads),
        [grpc.method_handlers_generic_handler(service, handlers)],
        options=list(settings.items()),
        compression=compression,
    )
    port = server.add_insecure_port(address)
    server.start()
    try:
        yield address if address.startswith("unix:") else f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()
