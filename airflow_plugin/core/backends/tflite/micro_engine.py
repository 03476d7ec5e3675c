"""TFLite Micro's interpreter. It is an engine, as `targets/worker.py` describes one, and only a worker imports it."""

import bisect
import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from tflite_micro.python.tflite_micro.runtime import Interpreter

_AMPLE_ARENA_BYTES = 256 << 20
"""Only the part that the model uses is ever touched."""
_ALIGNMENT = 16


class MicroEngine:
    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        self._content, self._settings = content, settings
        self._log = os.memfd_create("log")
        os.dup2(self._log, 2)  # The interpreter prints why it fails, and raises only that it did.
        self._start()

    def _start(self) -> None:
        with self._explaining("it cannot load the model"):
            self._interpreter = Interpreter.from_bytes(self._content, arena_size=_AMPLE_ARENA_BYTES)

    @contextlib.contextmanager
    def _explaining(self, failure: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{failure}: {' '.join(self._printed().split())[-400:] or error}") from None

    def _printed(self) -> str:
        text = os.pread(self._log, 1 << 20, 0).decode(errors="replace")
        os.ftruncate(self._log, 0)
        os.lseek(self._log, 0, os.SEEK_SET)
        return text

    def facts(self) -> dict[str, Any]:
        """What the model uses once it is loaded may not be enough to load it, so sizes from there on are tried."""
        self._interpreter.print_allocations()
        reported = re.search(r"Arena allocation total (\d+)", self._printed())
        too_small, step = (int(reported[1]) - 1) // _ALIGNMENT * _ALIGNMENT if reported else 0, _ALIGNMENT
        while too_small + step < _AMPLE_ARENA_BYTES and not self._loads_in(too_small + step):
            too_small, step = too_small + step, 2 * step
        sizes = range(too_small + _ALIGNMENT, too_small + step + 1, _ALIGNMENT)
        smallest = sizes[bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=self._loads_in)]
        self._printed()
        return {"arena_bytes": smallest}

    def _loads_in(self, arena_bytes: int) -> bool:
        """An arena that is too small can crash the process, so a copy of it tries."""
        if (child := os.fork()) == 0:
            try:
                Interpreter.from_bytes(self._content, arena_size=arena_bytes)
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0

    def reset(self) -> None:
        if self._settings["has_resources"]:
            self._start()
        else:
            self._interpreter.reset()

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        with self._explaining("it cannot run the model"):
            for name, array in inputs.items():
                self._interpreter.set_input(array, self._settings["inputs"][name])
            if status := self._interpreter.invoke():
                raise RuntimeError(f"its status is {status}")
        return {name: self._interpreter.get_output(place) for name, place in self._settings["outputs"].items()}


open_engine = MicroEngine
