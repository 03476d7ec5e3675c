"""What is installed in a Python environment.

Another interpreter runs this file as a script to describe itself. That one may have another release of Quantgate, or
none, so the file uses only the standard library.
"""

import contextlib
import importlib.metadata
import json
import platform
import sys
from collections.abc import Iterable

_OTHER_BUILDS = {
    "tensorflow": ("tensorflow-cpu", "tensorflow-aarch64", "tf-nightly"),
    "onnxruntime": ("onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-rocm", "onnxruntime-migraphx"),
    "opencv-python-headless": ("opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless"),
}
"""Distributions that install the same library under another name."""


def library_versions(names: Iterable[str]) -> dict[str, str]:
    """Return the versions of those distributions that are installed, without importing them."""
    versions = {}
    for name in names:
        for build in (name, *_OTHER_BUILDS.get(name, ())):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                version = importlib.metadata.version(build)
                versions[name] = version if build == name else f"{version} ({build})"
                break
    return versions


def describe_interpreter(libraries: Iterable[str]) -> dict[str, object]:
    try:
        from airflow_plugin import __version__

        quantgate = __version__
    except ImportError:
        quantgate = None
    return {
        "quantgate": quantgate,
        "python": platform.python_version(),
        "architecture": platform.machine(),
        "libraries": library_versions(libraries),
    }


if __name__ == "__main__":
    print(json.dumps(describe_interpreter(sys.argv[1:])))
