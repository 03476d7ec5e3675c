"""A session of ONNX Runtime, here and on a device. It is an engine, as `targets/worker.py` describes one."""

from __future__ import annotations

import re
from typing import Any

import onnxruntime

CPU = "CPUExecutionProvider"
_ONLY_FATAL_MESSAGES = 4
_UNKNOWN_OPERATOR = re.compile(
    r"No Op registered for (\w+)|([\w.]*:\w+)\(-?\d+\) is not a registered|implementation for (\w+)"
)


class OnnxEngine:
    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        self._session = new_session(content, settings["provider"], settings["threads"])
        self._provider, self._outputs = full_name_of(settings["provider"]), settings["outputs"]

    def facts(self) -> dict[str, Any]:
        return {"delegated_share": None if self._provider == CPU else _share_taken(self._session, self._provider)}

    def reset(self) -> None:
        """A session keeps nothing between calls."""

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return outputs_of(self._session, self._outputs, inputs)


open_engine = OnnxEngine


def new_session(model: str | bytes, provider: str | None, threads: int, settings: Any = None) -> Any:
    provider, settings = full_name_of(provider), settings or onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, _ONLY_FATAL_MESSAGES
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = onnxruntime.InferenceSession(model, settings, [provider], enable_fallback=False)
    except MemoryError:
        raise
    except Exception as error:  # Its errors have no class in common.
        if unknown := _UNKNOWN_OPERATOR.search(str(error)):
            raise ValueError(
                f'the model has the operator "{unknown[unknown.lastindex or 0]}", '
                f"which ONNX Runtime {onnxruntime.__version__} cannot run; export it with standard operators"
            ) from None
        raise ValueError(f"ONNX Runtime cannot load the model: {_without_status(error)}") from None
    session.disable_fallback()  # An older release would go on with the CPU after a provider's error.
    if provider not in session.get_providers():
        raise RuntimeError(f"provider is {provider}, which could not start; check its drivers and its device")
    if provider != CPU and not _share_taken(session, provider):
        raise ValueError(f"provider is {provider}, which takes none of the model's operators, so the CPU would run it")
    return session


def _share_taken(session: Any, provider: str) -> float:
    if not hasattr(session, "get_provider_graph_assignment_info"):
        raise ValueError(
            f"provider is {provider}, but ONNX Runtime {onnxruntime.__version__} cannot tell which operators that "
            "takes; install a later release"
        )
    parts = [(part.ep_name, len(part.get_nodes())) for part in session.get_provider_graph_assignment_info()]
    return sum(count for name, count in parts if name == provider) / max(1, sum(count for _, count in parts))


def full_name_of(provider: str | None) -> str:
    available, wanted = onnxruntime.get_available_providers(), (provider or CPU).lower()
    for name in available:
        if name.lower() in (wanted, f"{wanted}executionprovider"):
            return str(name)
    raise ValueError(
        f'provider is "{provider}", but this ONNX Runtime has only {", ".join(available)}; '
        "install the build that has it, such as onnxruntime-gpu"
    )


def outputs_of(session: Any, names: list[str], inputs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(zip(names, session.run(names, inputs)))  # noqa: B905
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"ONNX Runtime cannot run the model: {_without_status(error)}") from None


def _without_status(error: Exception) -> str:
    """Leave out the prefix, as in "[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : ", and join the lines that follow."""
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))[:400]
