"""The program that runs a model on a target. `link.py` sends it there, and is the other end of its messages.

A device has no Quantgate, so this file and the engines use only the standard library, NumPy and their runtime, and
nothing that Python 3.8 lacks. The worker writes no file, so that even a kill leaves nothing behind.

An engine is a module whose `open_engine(content, settings)` gives an object with `run(inputs)`, `reset()` and
`facts()`. It raises ValueError for what is wrong with a model or its options, and RuntimeError for what may pass.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import importlib.metadata
import io
import json
import math
import os
import platform
import queue
import re
import resource
import select
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

GREETING = b"quantgate worker\n"
_ALWAYS_THERE = "/proc/version"
"""Every user can open this file, so a lock on it is one on the whole device."""
_RUNTIMES = re.compile("numpy$|ai-edge-litert|tflite-runtime|onnxruntime")
_FILES_BY_FACT = {
    "board": ["/proc/device-tree/model", "/sys/class/dmi/id/product_name"],
    "firmware": [
        "/etc/nv_tegra_release",
        "/proc/device-tree/chosen/bootloader/version",
        "/sys/class/dmi/id/bios_version",
    ],
    "serial": ["/proc/device-tree/serial-number"],
    "machine id": ["/etc/machine-id"],
}


def encode(fields: dict[str, Any], calls: list[dict[str, Any]]) -> bytes:
    """A message is a line of JSON, and then the bytes of the arrays that it lists for each call."""
    layouts = [[(name, array.dtype.str, array.shape) for name, array in call.items()] for call in calls]
    line = json.dumps({**fields, "arrays": layouts}).encode() + b"\n"
    return b"".join([line, *(array.tobytes() for call in calls for array in call.values())])


def decode(stream: Any) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Read the next message, or raise EOFError. An empty line only shows that the other end is still there."""
    line = b"\n"
    while line == b"\n":
        line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    fields = json.loads(line)
    layouts = fields.pop("arrays")
    size = sum(np.dtype(dtype).itemsize * math.prod(shape) for call in layouts for _, dtype, shape in call)
    if len(content := stream.read(size)) < size:
        raise EOFError
    calls: list[dict[str, Any]] = [{} for _ in layouts]
    offset = 0
    for place, layout in enumerate(layouts):
        for name, dtype, shape in layout:
            calls[place][name] = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
            offset += calls[place][name].nbytes
    return fields, calls


class Requests:
    """Each public method answers the request of its name."""

    def __init__(self, takes_turns: bool) -> None:
        self._lock = os.open(_ALWAYS_THERE, os.O_RDONLY) if takes_turns else None

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """No other run's worker computes meanwhile, since each call is timed."""
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            if self._lock is not None:
                fcntl.flock(self._lock, fcntl.LOCK_UN)

    def identify(self, _calls: Any, delegate: str | None) -> Any:
        facts = {"host": platform.node(), "system": _named("/etc/os-release", "PRETTY_NAME"), **_hardware()}
        facts.update(kernel=platform.release(), python=platform.python_version())
        for distribution in importlib.metadata.distributions():
            name = (distribution.metadata["Name"] or "").lower().replace("_", "-")
            if _RUNTIMES.match(name):
                facts.setdefault(name, distribution.version)
        facts["delegate"] = _digest_of_library(delegate) if delegate else ""
        memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return {"identity": {name: value for name, value in facts.items() if value}, "memory_bytes": memory_bytes}, []

    def open(self, calls: Any, engine: str, settings: dict[str, Any]) -> Any:
        with self._alone():
            module: dict[str, Any] = {"__name__": "engine"}
            exec(engine, module)
            self._engine = module["open_engine"](calls.pop()["model"].tobytes(), settings)
        return {}, []

    def facts(self, _calls: Any) -> Any:
        return self._engine.facts(), []

    def call(self, _calls: Any, method: str, arguments: list[Any]) -> Any:
        """Reach what an engine has besides, as long as that takes and gives plain values."""
        return {"result": getattr(self._engine, method)(*arguments)}, []

    def run(self, calls: Any, resets: bool) -> Any:
        with self._alone():
            timed = [self._timed(inputs, resets) for inputs in calls]
        return _measured([seconds for seconds, _ in timed]), [outputs for _, outputs in timed]

    def _timed(self, inputs: dict[str, Any], resets: bool) -> tuple[float, dict[str, Any]]:
        if resets:
            self._engine.reset()
        start = time.perf_counter()
        outputs = self._engine.run(inputs)
        return time.perf_counter() - start, outputs


def _measured(seconds: list[float]) -> dict[str, Any]:
    return {"seconds": seconds, "peak_memory_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def _hardware() -> dict[str, str]:
    facts = {
        fact: next(filter(None, map(_text_of, paths)), "").partition("\n")[0] for fact, paths in _FILES_BY_FACT.items()
    }
    # A machine's id is not to be shown. Copies of one card share it, so the board's serial number counts too.
    facts["id"] = hashlib.sha256(f"quantgate {facts.pop('machine id')} {facts.pop('serial')}".encode()).hexdigest()[:12]
    processor = _named("/proc/cpuinfo", "model name") or _named("/proc/cpuinfo", "CPU part")
    return {**facts, "processor": f"{platform.machine()} {processor}".strip()}


def _text_of(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""


def _named(path: str, name: str) -> str:
    found = re.search(rf'^{name}\s*[:=]\s*"?([^"\n]*)', _text_of(path), re.MULTILINE)
    return found[1] if found else ""


def _digest_of_library(library: str) -> str:
    """Only the loader knows which file a bare name stands for, and which others that one needs."""

    def loaded() -> set[str]:
        return set(re.findall(r" (/.*\.so[.\d]*)$", _text_of("/proc/self/maps"), re.MULTILINE))

    before, digest = loaded(), hashlib.sha256()
    try:
        ctypes.CDLL(library)
    except OSError as error:
        raise ValueError(f'cannot load the delegate "{library}": {error}') from None
    for path in sorted(loaded() - before) or [library]:
        with open(path, "rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
    return digest.hexdigest()[:12]


class _WatchedInput(io.FileIO):
    """Standard input, which ends when it falls silent. A cable that is pulled closes nothing."""

    def __init__(self, silence_seconds: float | None) -> None:
        super().__init__(0)
        self._silence_seconds = silence_seconds

    def readinto(self, buffer: Any) -> int:
        return super().readinto(buffer) if select.select([self], [], [], self._silence_seconds)[0] else 0


def _receive(requests: Any, silence_seconds: float | None) -> None:
    """Read ahead while the model runs, and end the process with the input, whatever it is doing then."""
    try:
        stream = io.BufferedReader(_WatchedInput(silence_seconds), 1 << 16)
        while True:
            requests.put(decode(stream))
    finally:
        os._exit(0)


def _send(answers: Any, descriptor: int) -> None:
    try:
        with os.fdopen(descriptor, "wb") as stream:
            while True:
                stream.write(answers.get())
                stream.flush()
    finally:
        os._exit(0)


def main(silence_seconds: float | None) -> None:
    """Only a worker on a device is given `silence_seconds`."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would keep an id and its events in the home folder.
    answerer = Requests(takes_turns=silence_seconds is not None)
    requests: Any = queue.SimpleQueue()
    answers: Any = queue.SimpleQueue()
    threading.Thread(target=_send, args=(answers, os.dup(1)), daemon=True).start()
    os.dup2(2, 1)  # What a runtime prints must not get among the answers.
    threading.Thread(target=_receive, args=(requests, silence_seconds), daemon=True).start()
    answer = GREETING
    while True:
        answers.put(answer)
        fields, calls = requests.get()
        try:
            answer = encode(*getattr(answerer, fields.pop("do"))(calls, **fields))
        except (ValueError, ImportError, RuntimeError, MemoryError) as error:
            is_lasting = isinstance(error, (ValueError, ImportError))
            answer = encode({"error": str(error) or "there is too little memory", "is_lasting": is_lasting}, [])


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else None)
