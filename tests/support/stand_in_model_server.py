"""A stand-in for tensorflow_model_server, which cannot be installed from a package registry.

It enforces the documented flags and files, more strictly than the real one, and answers through the embedded
server. It never opens a TCP port.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from airflow_plugin.core.backends.tflite.signatures import default_signature
from airflow_plugin.core.serving.embedded import servable
from airflow_plugin.core.serving.embedded import server as embedded
from airflow_plugin.core.serving.embedded.workers import Capacity

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag, default in {
    "port": 8500,
    "max_num_load_retries": 5,
    "file_system_poll_wait_seconds": 1,
    "num_tflite_pools": 1,
}.items():
    parser.add_argument(f"--{flag}", type=int, default=default)
for flag in ("grpc_socket_path", "model_name", "model_base_path", "batching_parameters_file", "grpc_channel_arguments"):
    parser.add_argument(f"--{flag}")
for flag in ("enable_batching", "prefer_tflite_model"):
    parser.add_argument(f"--{flag}", choices=["true", "false"])
flags = parser.parse_args()
assert all("=" in word for word in sys.argv[1:]), "flags are written --name=value"
assert flags.port == 0, "this would listen on every interface"
assert flags.grpc_socket_path, "a socket is required when the port is 0"
assert flags.max_num_load_retries == 0, "a broken model would be retried for five minutes"
base = Path(flags.model_base_path)
assert base.is_absolute()
assert base.name == flags.model_name
(version,) = [path for path in base.iterdir() if path.name.isdigit()]
assert (version / ("model.tflite" if flags.prefer_tflite_model == "true" else "saved_model.pb")).is_file()

rows = None
if flags.batching_parameters_file:
    assert flags.enable_batching == "true", "a batching file is fatal without --enable_batching"
    wrappers = "max_batch_size|batch_timeout_micros|max_enqueued_batches|num_batch_threads"
    values = {}
    for line in Path(flags.batching_parameters_file).read_text().splitlines():
        match = re.fullmatch(rf"({wrappers}) {{ value: (\d+) }}", line) or re.fullmatch(
            r"(allowed_batch_sizes): (\d+)", line
        )
        values[match[1]] = int(match[2])
    rows = values["max_batch_size"]
    assert rows > 0 and values.get("allowed_batch_sizes", rows) == rows, "the last allowed size must be the largest"
    print("batching", values, flush=True)
if os.environ.get("STAND_IN_FAILS"):
    sys.exit("Failed to start server. Error: UNKNOWN: 1 servable(s) did not become available")


def signature_with_cut_names(inputs, outputs):
    """With no signature in the file, the real server cuts every name at the colon, and keeps one tensor for each."""
    kept = [
        list({tensor.tensor_name.partition(":")[0]: tensor for tensor in side}.values()) for side in (inputs, outputs)
    ]
    return default_signature(*kept)


servable.default_signature = signature_with_cut_names
config = embedded.EmbeddedConfig(
    address=f"unix:{flags.grpc_socket_path}",
    repository=base.parent,
    watch=False,
    loaded_versions=1,
    kernels="xnnpack",
    threads=1,
    capacity=Capacity(flags.num_tflite_pools, max_batch_size=rows),
)
Path("stand_in.json").write_text(config.model_dump_json())
embedded.main(Path("stand_in.json").absolute())
