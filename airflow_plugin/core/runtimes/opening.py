"""Picking the runtime by the model's format. Each framework is imported only when a model needs it."""

from airflow_plugin.core.environment.tools import require_extra
from airflow_plugin.core.runtimes.model_files import ModelFile
from airflow_plugin.core.runtimes.runtime import Options, Runtime
from airflow_plugin.core.wording.errors import InputError


def require_torch() -> None:
    require_extra("torch", "torch", "torchao")


def open_runtime(model: ModelFile, options: Options | None = None) -> Runtime:
    options = options or Options()
    if model.format == "tflite":
        from airflow_plugin.core.runtimes.litert import LiteRtRuntime

        return LiteRtRuntime(model.path, options)
    if options.delegate or options.kernels != "xnnpack":
        raise InputError(f"kernels and delegate are for .tflite models, and this is a {model.format}")
    if model.format == "saved_model":
        from airflow_plugin.core.runtimes.saved_model import SavedModelRuntime

        return SavedModelRuntime(model.path, options)
    if model.format == "pt2":
        require_torch()
        from airflow_plugin.core.runtimes.pytorch import TorchRuntime

        return TorchRuntime(model.path, options)
    if model.format == "tosa":
        raise InputError("a .tosa file cannot be run here; give the model that it was compiled from")
    raise InputError(f"a .{model.format} file cannot be run as it is; export it to saved_model or tflite first")
