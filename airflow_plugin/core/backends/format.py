"""The interface of a model format, and a model on disk in one of them."""

import abc
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.documents.compilation import Compilation
from airflow_plugin.core.documents.model import ModelFacts, Recipe
from airflow_plugin.core.job import Job
from airflow_plugin.core.options.models import QuantizingSpec
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.store.digests import digest_file, digest_files
from airflow_plugin.core.store.listing import EXTRA_ASSETS, extra_assets_in

if TYPE_CHECKING:  # These import NumPy, which a command's parent process does without.
    from airflow_plugin.core.backends.calibration import CalibrationSet
    from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions

WARMUP_FILE = "tf_serving_warmup_requests"
TUNING_MARK = "quantgate_tuned_on"
_HASH, _HASHES_IN_A_MARK = re.compile("[0-9a-f]{16}"), 16


@dataclass(frozen=True)
class FileClues:
    """What a format may look at to recognise a file or a folder. Names are not to be trusted."""

    path: Path
    head: bytes = b""
    """A file's first 64 bytes."""
    zip_members: Sequence[str] = ()


@dataclass(frozen=True)
class Quantizing:
    """A request to quantise a float model, which is open already."""

    runtime: "Runtime"
    target: "ModelFormat"
    samples: "CalibrationSet | None"
    """None where the mode or the model needs no calibration."""
    spec: QuantizingSpec
    job: Job


class Quantizer(abc.ABC):
    """Quantises one float model by any number of recipes, and keeps its calibration between them."""

    has_int16_layers = False

    @abc.abstractmethod
    def quantize(self, recipe: Recipe, folder: Path) -> "ModelFile":
        """Write the quantised model into the folder."""

    @abc.abstractmethod
    def float_model(self) -> "ModelFile":
        """Return the float model in the format of the quantised ones, to compare those with."""

    @abc.abstractmethod
    def layers(self) -> dict[str, int]:
        """Return the layers that a recipe can keep in float, in the model's order, each with its number of weights."""

    def preview(self, recipe: Recipe, folder: Path, options: "RuntimeOptions") -> "Runtime":
        """Return something that answers as the quantised model would, by the quickest way."""
        return self.quantize(recipe, folder).open(options)


class ModelFormat(abc.ABC):
    """The defaults are those of a format that can only be recognised. An adapter overrides what its format can do."""

    name: str
    """As arguments and stored files have it."""
    suffix: str
    """The extension of its file, or "" for a folder."""
    published_file: str | None = None
    """The file that makes a version folder loadable. None for a format that is never served or promoted."""
    runs_code_when_loaded = False
    has_kernel_choice = False
    """Whether `kernels` and `delegate` apply."""
    has_providers = False
    rounds_by_threads = False
    """Whether a recording must keep to one thread for each worker, to be the same however the cores are split."""
    triton_backend: str | None = None
    """What Triton runs it with, if Triton can."""
    exports_to: tuple[str, ...] = ()
    quantizes_to: tuple[str, ...] = ()
    """The names of the formats that `export` and `quantize` can write."""
    quantization_modes: tuple[str, ...] = ("int8",)
    has_integer_interfaces = False
    needs_fixed_batch_in_loops = False
    is_read_by_vela = False
    reports_failures_as_internal = False
    """Whether TensorFlow Serving answers a failed inference with INTERNAL, and not INVALID_ARGUMENT."""

    def __str__(self) -> str:
        return self.name

    @property
    def title(self) -> str:
        """Its name in a list of the files that are accepted."""
        return self.suffix

    @property
    def description(self) -> str:
        """A model of this format within a sentence."""
        return f"a {self.title}"

    @property
    def native_format(self) -> str:
        """The format in which its own framework runs it."""
        return self.name

    @property
    def default_quantized_format(self) -> str:
        return self.quantizes_to[0] if self.quantizes_to else self.name

    @abc.abstractmethod
    def recognises(self, clues: FileClues) -> bool: ...

    def files(self, path: Path) -> dict[str, Path]:
        """Return the files that make up the model, by their names in a version folder."""
        return {f"model{self.suffix}": path}

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        raise InputError(f"a {self.suffix} file cannot be run as it is; export it to saved_model or tflite first")

    def runnable(self, model: "ModelFile", job: Job, loop_batch_size: int | None = None) -> "ModelFile":
        """Return the model in a format that `open` takes, which for most formats is their own.

        A format that is traced here fixes the batch of a model with a loop at `loop_batch_size`.
        """
        return model

    def is_quantization_aware(self, model: "ModelFile") -> bool:
        """Tell whether the model learnt its ranges in training, and so needs no calibration."""
        return False

    def export(self, model: "ModelFile", target: "ModelFormat", spec: ExportSpec, job: Job) -> "ModelFile":
        """Convert the model to one of `exports_to`, in the job's scratch folder."""
        raise NotImplementedError

    def quantizer(self, model: "ModelFile", request: Quantizing) -> Quantizer:
        """Prepare to quantise the model to one of `quantizes_to`."""
        raise NotImplementedError

    def keep_metadata(self, source: Path, quantized: Path) -> None:  # noqa: B027
        """Give the quantised file what the float one says of itself, if the quantiser dropped it."""

    def write_tuning_mark(self, path: Path, mark: str) -> None:
        """Store the mark in the file, without changing what it computes. A format that is quantised to needs this."""
        raise NotImplementedError

    def read_tuning_mark(self, path: Path) -> str:
        return ""

    def compile_to_tosa(self, model: "ModelFile", destination: Path, job: Job) -> None:
        raise InputError(f"model is a {self.name}; quantise it to an INT8 .tflite first")

    def is_compilation_of(self, compilation: Compilation, evaluated: ModelFacts) -> bool | None:
        """Tell whether a compilation of this format is about the evaluated model. None if that cannot be known."""
        return compilation.model_digest == evaluated.digest

    def tensorflow_serving_reaches(self, signature: str | None = None) -> bool:
        """Tell whether TensorFlow Serving can load this format, and call this signature in it."""
        return False

    def adapt_for_tensorflow_serving(self, copy: "ModelFile") -> None:  # noqa: B027
        """Change a copy of the model in place, without changing what it computes."""

    def code_within(self, path: Path) -> str | None:
        """Name what in the model can act beyond computing its outputs, as in "it has the operator ReadFile"."""
        return f"loading a {self.title} runs code" if self.runs_code_when_loaded else None

    def tensorflow_serving_flags(self, workers: int) -> dict[str, object]:
        return {}

    def check_export(self, target: "ModelFormat") -> None:
        self._check_target(target, self.exports_to)

    def check_quantization(self, target: "ModelFormat", mode: str, interface: str) -> None:
        self._check_target(target, self.quantizes_to)
        if interface != "float32" and not target.has_integer_interfaces:
            raise InputError(f"interface is {interface}, but a {target.suffix} takes and gives float")
        if mode not in self.modes_towards(target):
            modes = " or ".join(self.modes_towards(target))
            other = "" if mode == "float16" else ", or the format onnx"
            raise InputError(
                f"mode {mode} needs a Keras model or a SavedModel{other}; {self.description} takes only {modes}"
            )

    def modes_towards(self, target: "ModelFormat") -> tuple[str, ...]:
        """Return the modes in which a model of this format can be quantised to the target."""
        return self.quantization_modes

    def _check_target(self, target: "ModelFormat", possible: tuple[str, ...]) -> None:
        if target.name not in possible:
            raise InputError(f"format is {target}, which a {self.name} model cannot be converted to")


@dataclass(frozen=True)
class ModelFile:
    format: ModelFormat
    path: Path
    """The file, or a SavedModel's folder."""
    original: "Runtime | None" = field(default=None, compare=False)
    """For a file that was just written from a model in memory: that model, as its own framework runs it."""

    def open(self, options: "RuntimeOptions | None" = None) -> "Runtime":
        from airflow_plugin.core.backends.runtime import RuntimeOptions

        options = options or RuntimeOptions()
        if (options.delegate or options.kernels != "xnnpack") and not self.format.has_kernel_choice:
            raise InputError(f"kernels and delegate are for .tflite models, and this is a {self.format}")
        if options.provider and not self.format.has_providers:
            raise InputError(f"provider is for .onnx models, and this is a {self.format}")
        return self.format.open(self.path, options)

    def files(self) -> dict[str, Path]:
        return self.format.files(self.path)

    def mark_as_tuned_on(self, fingerprints: str, recipe: Recipe) -> None:
        """Have the file itself tell what a repair chose it on, wherever it is copied to.

        The lowest hashes are a random few of the samples, which show any large overlap and keep the file small.
        The default recipe was chosen on nothing, and its file stays the one that `quantize` makes.
        """
        lowest = sorted(_HASH.findall(fingerprints))[:_HASHES_IN_A_MARK]
        if lowest and recipe != Recipe():
            self.format.write_tuning_mark(self.path, "".join(lowest))

    def tuned_on(self) -> str:
        return "".join(_HASH.findall(self.format.read_tuning_mark(self.path)))

    def digest(self) -> str:
        """Digest all that is published, except for the warm-up request, which Quantgate writes itself."""
        extras = {name: path for name, path in self._extra_files().items() if name != f"{EXTRA_ASSETS}/{WARMUP_FILE}"}
        files = self.files() | extras
        if self.path.is_file() and len(files) == 1:
            return digest_file(self.path)
        return digest_json(dict(zip(files, digest_files(list(files.values())), strict=True)))

    @property
    def extra_assets(self) -> Path:
        return (self.path if self.path.is_dir() else self.path.parent) / EXTRA_ASSETS

    def _extra_files(self) -> dict[str, Path]:
        if self.format.published_file is None:
            return {}
        folder = self.extra_assets.parent
        return {name: folder / name for name in extra_assets_in(folder)}

    def copy_for_serving(self, version_folder: Path) -> None:
        """Copy the model with whatever TensorFlow Serving needs to be told in addition."""
        self.format.adapt_for_tensorflow_serving(self.copy_to(version_folder))

    def copy_to(self, version_folder: Path) -> "ModelFile":
        """Lay the model out as one of a server's version folders, and return the copy."""
        for name, path in (self.files() | self._extra_files()).items():
            (version_folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, version_folder / name)
        copy = version_folder if self.path.is_dir() else version_folder / f"model{self.format.suffix}"
        return ModelFile(self.format, copy)
