"""Run every benchmark, or those named: python -m benchmarks [NAME ...]"""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from airflow_plugin.core.base.host import describe_host

NAMES = (
    "parsing",
    "datasets",
    "recording",
    "targets",
    "emulated_arm",
    "mlia",
    "interpreter_lock",
    "scaling",
    "growth",
    "checking",
    "hub_models",
    "language_models",
    "more_data",
    "speech_and_text",
    "pytorch",
    "onnx_models",
    "triton",
    "evaluation",
    "tasks",
    "intervals",
    "unlabelled",
    "serving",
    "history",
    "repair",
    "real_repairs",
)

os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "ERROR"}
if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"there is no benchmark {unknown.pop()}; there are {', '.join(NAMES)}")
print(describe_host().processor, describe_host().cores, "cores")
for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"QUANTGATE_STORE": f"{folder}/store", "QUANTGATE_HOME": folder, "AIRFLOW_HOME": f"{folder}/af"}
        importlib.import_module(f"benchmarks.{name}").run(Path(folder))
