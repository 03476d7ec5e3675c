"""Azure's and Google's object storage, emulated on loopback. Each yields a bucket's URL and its file system."""

import base64
import contextlib
import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

from airflow_plugin.core.base.host import free_port
from airflow_plugin.core.base.processes import GuardedProcess
from tests.support.cluster import listens
from tests.support.running import wait_for


@contextlib.contextmanager
def _running(command, port, folder, **variables):
    with GuardedProcess(list(map(str, command)), env=os.environ | variables, cwd=folder, stdout=subprocess.DEVNULL):
        wait_for(lambda: listens(port), 120, 0.2)
        yield


@contextlib.contextmanager
def azure(folder):
    import adlfs

    port, key = free_port(), base64.b64encode(os.urandom(32)).decode()
    command = [
        Path(sys.prefix, "azurite/node_modules/.bin/azurite-blob"),
        "--blobHost",
        "127.0.0.1",
        "--blobPort",
        port,
    ]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    with _running(command, port, folder, AZURITE_ACCOUNTS=f"team:{key}"):
        address = f"DefaultEndpointsProtocol=http;BlobEndpoint=http://127.0.0.1:{port}/team"
        filesystem = adlfs.AzureBlobFileSystem(connection_string=f"{address};AccountName=team;AccountKey={key}")
        filesystem.mkdir("models")
        yield "abfss://models@team.dfs.core.windows.net", filesystem


@contextlib.contextmanager
def google(folder):
    import gcsfs

    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1", "--port", port]
    with _running([*command, "--in-memory", "--default-bucket", "models", "--quiet"], port, folder):
        yield "gs://models", gcsfs.GCSFileSystem("trial", token="anon", endpoint_url=f"http://127.0.0.1:{port}")


@contextlib.contextmanager
def refusing_s3(status, code):
    """A stand-in that gives every request one of S3's documented errors."""
    import s3fs

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def refuse(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = f"<Error><Code>{code}</Code><Message>Refused.</Message></Error>".encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = refuse

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address, once = f"http://127.0.0.1:{server.server_port}", {"retries": {"total_max_attempts": 1}}
        yield s3fs.S3FileSystem(key="trial", secret="trial", endpoint_url=address, config_kwargs=once)
        server.shutdown()
