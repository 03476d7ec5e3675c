"""LiteRT's interpreter, here and on a device. It is an engine, as `targets/worker.py` describes one."""

from __future__ import annotations

import ctypes
import warnings
from typing import Any

try:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType, load_delegate
except ModuleNotFoundError as missing:
    try:  # Many boards come with LiteRT under its earlier name, and their delegates need that very build.
        from tflite_runtime.interpreter import Interpreter, OpResolverType, load_delegate
    except ModuleNotFoundError:
        raise missing from None

_RESOLVERS_BY_KERNELS = {"xnnpack": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}


def new_interpreter(
    content: bytes, kernels: str, threads: int = 1, delegates: list[Any] | None = None, keeps_tensors: bool = False
) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Interpreter(
                model_content=content,
                num_threads=threads,
                experimental_delegates=delegates,
                experimental_op_resolver_type=OpResolverType[_RESOLVERS_BY_KERNELS[kernels]],
                experimental_preserve_all_tensors=keeps_tensors,
            )
    except (ValueError, RuntimeError) as error:
        cause = "or its delegate refuses it" if delegates else "which may be damaged"
        raise ValueError(f"LiteRT cannot load the model, {cause}: {_first_line(error)}") from None


class LiteRtEngine:
    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        """`LiteRtRuntime` makes the settings."""
        self._content, self._settings = content, settings
        self._start()
        if settings["delegate"] and not self.facts()["delegated_share"]:
            raise ValueError(
                f'delegate is "{settings["delegate"]}", which takes none of the model\'s operators, so the CPU would '
                "run it; quantise or compile the model as that delegate needs"
            )
        if settings["allocates_at_once"]:
            try:
                self.interpreter.allocate_tensors()
            except RuntimeError as error:
                raise self._explain(error) from None
            shapes = {detail["index"]: tuple(detail["shape"]) for detail in self.interpreter.get_input_details()}
            self._allocated_shapes = {name: shapes[index] for name, index in settings["inputs"].items()}

    def _start(self) -> None:
        settings = self._settings
        self.interpreter: Any = None  # An accelerator may serve only one interpreter at a time.
        delegates = [_delegate(settings["delegate"], settings["delegate_options"])] if settings["delegate"] else None
        self.interpreter = new_interpreter(
            self._content, settings["kernels"], settings["threads"], delegates, settings["keeps_tensors"]
        )
        self._allocated_shapes = {}
        # XNNPACK adds nodes of its own when the tensors are allocated, so those of the delegate are counted before.
        self._delegated_share = _delegated_share(self.interpreter._get_ops_details()) if delegates else None

    def facts(self) -> dict[str, Any]:
        return {"delegated_share": self._delegated_share}

    def reset(self) -> None:
        if self._settings["has_resources"] or self._settings["subgraph"]:
            self._start()
        elif self._allocated_shapes:
            self.interpreter.reset_all_variables()

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        interpreter, settings = self.interpreter, self._settings
        try:
            if settings["subgraph"]:  # Only the signature runner reaches these, and it allocates on every call.
                return dict(interpreter.get_signature_runner(settings["signature"])(**inputs))
            shapes = {name: array.shape for name, array in inputs.items()}
            if shapes != self._allocated_shapes:
                for name, shape in shapes.items():
                    interpreter.resize_tensor_input(settings["inputs"][name], shape)
                interpreter.allocate_tensors()
                self._allocated_shapes = shapes
            for name, array in inputs.items():
                interpreter.set_tensor(settings["inputs"][name], array)
            interpreter.invoke()
            return {name: interpreter.get_tensor(index) for name, index in settings["outputs"].items()}
        except (RuntimeError, ValueError) as error:
            self._start()  # A failed resize leaves the interpreter unusable.
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> ValueError:
        text = _first_line(error)
        if "custom op" in text:
            names = self._settings["custom_operators"]
            return ValueError(f"the model has the custom operators {names}, which need their delegate: {text}")
        hint = '; try kernels="builtin"' if "delegate" in str(error).lower() or "XNNPACK" in str(error) else ""
        return ValueError(f"LiteRT cannot run the model: {text}{hint}")


open_engine = LiteRtEngine


def _delegate(library: str, options: dict[str, str]) -> Any:
    try:
        # LiteRT's wrapper raises a second error in its finaliser if the library or its entry point is missing.
        ctypes.CDLL(library)["tflite_plugin_create_delegate"]
        return load_delegate(library, options)
    except (OSError, ValueError, AttributeError) as error:
        reason = str(error).strip().rpartition("\n")[2]  # The delegate's own words follow LiteRT's.
        raise ValueError(f'cannot load the delegate "{library}": {reason}') from None


def _delegated_share(nodes: list[dict[str, Any]]) -> float:
    """LiteRT keeps the operators that a delegate took, and adds a node from their inputs to their outputs."""
    operators = [node for node in nodes if node["op_name"] != "DELEGATE"]
    makers = {tensor: operator for operator in operators for tensor in operator["outputs"]}
    taken = set()
    for node in nodes[len(operators) :]:
        waiting, given = list(node["outputs"]), set(node["inputs"])
        while waiting:
            operator = makers.get(waiting.pop())
            if operator and operator["index"] not in taken:
                taken.add(operator["index"])
                waiting += [tensor for tensor in operator["inputs"] if tensor not in given]
    return len(taken) / max(1, len(operators))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:400]
