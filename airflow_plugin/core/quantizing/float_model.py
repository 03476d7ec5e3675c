"""A stage's model, opened so that it can be quantised, and the storing of what comes of it."""

from airflow_plugin.core.converters.calibration import CalibrationSet
from airflow_plugin.core.documents.model import ModelFacts, ModelSummary, QuantizeSummary, Structure
from airflow_plugin.core.documents.recipe import Recipe
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.formats.finding import find_or_build_model
from airflow_plugin.core.formats.model_format import ModelFile, Quantizer, Quantizing
from airflow_plugin.core.formats.table import format_named
from airflow_plugin.core.runtimes.runtime import RuntimeOptions
from airflow_plugin.core.serving.packaging import package_model
from airflow_plugin.core.specs.base import ONNX_FORMAT
from airflow_plugin.core.specs.models import QuantizingSpec
from airflow_plugin.core.wording.errors import InputError, quoted

_FLOAT_WEIGHTS_WORTH_A_NOTE = 0.1


class FloatModel:
    def __init__(self, spec: QuantizingSpec, job: Job) -> None:
        self._spec, self._job = spec, job
        self.source = find_or_build_model(spec.model, job, "calibration")
        self.file = self.source.format.runnable(self.source, job, loop_batch_size=1)
        self._runtime = self.file.open(RuntimeOptions(spec.signature))
        own, structure = self.file.format, self._runtime.structure()
        wants_integers = not getattr(spec, "already_quantized", None) and (spec.calibration or spec.mode != "int8")
        # An .onnx in half precision can be a candidate. As a source, its quantiser says why it will not do.
        is_a_source = structure.mode == "float16" and own.name == ONNX_FORMAT and wants_integers
        is_quantized = structure.quantized and not is_a_source
        stays = is_quantized and own.name in own.quantizes_to
        self._target = format_named(spec.format or (own.name if stays else own.default_quantized_format))
        self.is_quantized_already = is_quantized and self._target is own

    @property
    def modes(self) -> tuple[str, ...]:
        return self.file.format.modes_towards(self._target)

    def check_recipe(self, recipe: Recipe) -> None:
        if misfit := self._spec.why_interface_rules_out(recipe.mode):
            raise InputError(misfit)
        self.file.format.check_quantization(self._target, recipe.mode, self._spec.interface)

    def calibration_set(self) -> CalibrationSet:
        return CalibrationSet(self._job, self._runtime, self._spec.input_map)

    def quantizer(self, samples: CalibrationSet | None) -> Quantizer:
        request = Quantizing(self._runtime, self._target, samples, self._spec, self._job)
        return self.file.format.quantizer(self.file, request)

    def package(self, quantized: ModelFile, recipe: Recipe, samples: CalibrationSet | None) -> ModelFacts:
        """Write the quantised model into the job's output, and return its facts."""
        quantized.format.keep_metadata(self.file.path, quantized.path)
        facts = package_model(quantized, self.source, self._spec.signature, self._job)
        refuse_if_nothing_is_quantized(facts.structure, recipe)
        if (facts.structure.float_weights or 0) > _FLOAT_WEIGHTS_WORTH_A_NOTE:
            self._job.note(f"{facts.structure.float_weights:.0%} of the weights stay in float")
        kept = {"keep_float": list(recipe.keep_float)} if recipe.keep_float else {}
        facts.settings = {"mode": recipe.mode, "interface": self._spec.interface, **kept}
        facts.settings["per_channel"] = recipe.per_channel
        facts.possible_modes = list(self.modes)
        facts.calibration = samples.facts_under(recipe) if samples and recipe.is_calibrated else None
        return facts


def refuse_if_nothing_is_quantized(structure: Structure, recipe: Recipe) -> None:
    if not structure.quantized:
        cause = f"the quantiser has no INT8 form of {quoted(structure.float_operators or [])}"
        if recipe.keep_float:
            cause = "keep_float names every layer that could be"
        elif not recipe.is_calibrated:
            cause = f"mode {recipe.mode} changes only weights, and the model has none that are large enough"
        raise InputError(f"nothing was quantised: {cause}")


def summarise_quantized(facts: ModelFacts, taken_as_it_is: bool = False) -> QuantizeSummary:
    real_valued = [tensor for tensor in (*facts.inputs, *facts.outputs) if tensor.scale or tensor.dtype == "float32"]
    return QuantizeSummary(
        **dict(ModelSummary.of(facts)),
        mode=facts.settings.get("mode"),
        found_mode=facts.structure.mode if taken_as_it_is else None,
        interface=sorted({tensor.dtype for tensor in real_valued}),
        calibration_samples=facts.calibration.count if facts.calibration else None,
        operators=facts.structure.operators,
        float_operators=facts.structure.float_operators,
        float_weights=facts.structure.float_weights,
        simulated_int8=facts.structure.simulated_int8,
    )
