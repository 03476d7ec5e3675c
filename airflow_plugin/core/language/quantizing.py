"""Quantising a language model: a .gguf with llama.cpp, or an .onnx with ONNX Runtime."""

import shutil
from pathlib import Path

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.gguf import programs
from airflow_plugin.core.backends.gguf.format import GGUF
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.backends.table import find_model
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.text.documents import hashes_as_text, read_documents, some_documents
from airflow_plugin.core.documents.base import Document
from airflow_plugin.core.documents.model import GGUF_TYPES, WIDER_TYPE, Calibration, ModelFacts, Recipe
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.models import LlamaCppModel, original_tokenizer
from airflow_plugin.core.language.packaging import facts_of, package
from airflow_plugin.core.options.models import QuantizingSpec
from airflow_plugin.core.store.inputs import LocalInput

_CALIBRATION_CHARACTERS = 200_000
"""They are about the hundred windows on which llama.cpp's users usually measure."""
_WINDOW_TOKENS, _FEWEST_WINDOW_TOKENS = 512, 32
_BITS_BY_MODE = {"weights": 8, "int4": 4}
_NEED_IMPORTANCE = ("IQ1_", "IQ2_", "IQ3_X", "Q2_K_S")


class Importance(Document):
    """It lies beside llama.cpp's own file, and says which text that was measured on."""

    FORMAT = "quantgate.importance"
    FILE_NAME = "importance.json"

    calibration: Calibration


def describe_calibration_text(item: LocalInput, job: Job) -> Calibration:
    """Describe all of the text on which someone else measured an importance matrix."""
    documents = list(read_documents(item.path, job.note))
    return Calibration(
        digest=item.origin.digest, count=len(documents), ranges={}, fingerprints=hashes_as_text(documents)
    )


def measure_importance(model: ModelFile, calibration: LocalInput, folder: Path, job: Job) -> Importance:
    documents = some_documents(read_documents(calibration.path, job.note), _CALIBRATION_CHARACTERS)
    with LlamaCppModel(model.path, job, only_describes=True) as opened:
        tokenizer = original_tokenizer(model, opened)
        text = "\n\n".join(tokenizer.chat(each.messages) if each.messages else each.text for each in documents)
        window = min(_WINDOW_TOKENS, tokenizer.context_length or _WINDOW_TOKENS, (len(opened.encode(text)) - 1) // 2)
    if window < _FEWEST_WINDOW_TOKENS:
        raise InputError(
            f"calibration has too little text for an importance matrix; give {2 * _WINDOW_TOKENS:,} tokens or more"
        )
    programs.measure_importance(model.path, text, window, folder / programs.IMPORTANCE_FILE, job)
    described = Calibration(
        digest=calibration.origin.digest, count=len(documents), ranges={}, fingerprints=hashes_as_text(documents)
    )
    (importance := Importance(calibration=described)).write_into(folder)
    return importance


class LanguageQuantizer:
    """Quantises the job's model by any number of recipes."""

    def __init__(self, spec: QuantizingSpec, job: Job) -> None:
        self._spec, self._job = spec, job
        self.source, self.source_facts = find_model(job.inputs["model"]), facts_of(job.inputs["model"], job)
        if spec.format not in (None, self.source.format.name):
            raise InputError(f"format is {spec.format}, which a {self.source.format} model cannot be converted to")
        if self.source_facts.structure.mode not in (None, "float16"):
            raise InputError("model is quantised already; give it as candidate, and its float model as model")
        for name in ("keep_float", "interface", "per_channel"):
            if getattr(spec, name) != QuantizingSpec.model_fields[name].default:
                raise InputError(f"{name} does not apply to a language model; leave it out")
        self._importance: Path | None = None
        self.calibration: Calibration | None = None
        if (item := job.inputs.get("calibration")) and self.source.format is not GGUF:
            job.note("ONNX Runtime rounds the weights without calibration, so that text is not used")
        elif item:
            if not item.manifest:
                (folder := job.scratch / "importance").mkdir()
                measure_importance(self.source, item, folder, job)
            else:
                item.expect("importance")
                folder = item.path
            self._importance, self.calibration = (
                folder / programs.IMPORTANCE_FILE,
                Importance.read_from(folder).calibration,
            )

    def plain_recipe(self) -> Recipe:
        """The default mode stands for 8-bit weights."""
        default = WIDER_TYPE if self.source.format is GGUF else "weights"
        return Recipe.model_validate({"mode": default if self._spec.mode == "int8" else self._spec.mode})

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        own = self.source.format
        model, modes = (
            ModelFile(own, folder / f"model{own.suffix}"),
            GGUF_TYPES if own is GGUF else tuple(_BITS_BY_MODE),
        )
        if recipe.mode not in modes:
            usual = "Q8_0, Q5_K_M, Q4_K_M or another of llama.cpp's types" if own is GGUF else "int8 or int4"
            raise InputError(f"mode is {recipe.mode}, but a language model in the format {own} takes {usual}")
        if own is ONNX:
            from airflow_plugin.core.backends.onnx.blocks import quantize_in_blocks  # ONNX Runtime is an extra.

            quantize_in_blocks(self.source.path, model.path, _BITS_BY_MODE[recipe.mode])
            if self.source.extra_assets.is_dir():
                shutil.copytree(self.source.extra_assets, model.extra_assets)
        elif recipe.mode.startswith(_NEED_IMPORTANCE) and not self._importance:
            raise InputError(f"mode {recipe.mode} needs an importance matrix; give some text as calibration")
        else:
            programs.quantize(self.source.path, recipe, self._importance, model.path, self._job)
        return model

    def package(self, model: ModelFile, recipe: Recipe) -> ModelFacts:
        source_digest = self.source_facts.source_digest or self.source_facts.digest
        return package(model, self._job).model_copy(
            update={"source_digest": source_digest, "settings": {"mode": recipe.mode}, "calibration": self.calibration}
        )
