"""The interface of a model format, and a model on disk in one of them."""

import abc
import copy
import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.backends.passes.hints import QuantizerHints
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.documents.model import Recipe
from airflow_plugin.core.job import Job
from airflow_plugin.core.options.models import QuantizingSpec
from airflow_plugin.core.store.digests import digest_file, digest_files
from airflow_plugin.core.store.listing import EXTRA_ASSETS, extra_assets_in

if TYPE_CHECKING:  # These import NumPy, which a command's parent process does without.
    from airflow_plugin.core.backends.calibration import CalibrationSet
    from airflow_plugin.core.backends.passes.graph import EditableGraph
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
    is_prepared: bool = False
    """Whether passes made the model from one that was about to be quantised."""


class Quantizer(abc.ABC):
    """Quantises one float model by any number of recipes, and keeps its calibration between them."""

    has_int16_layers = False
    takes_hints = True
    """Whether it quantises the very file that `prepared_model` gives, so that its tensors have those names."""

    def __init__(self, model: "ModelFile", request: Quantizing) -> None:
        self._model, self._request = model, request
        self.hints = QuantizerHints()

    def with_hints(self, hints: QuantizerHints) -> "Quantizer":
        """Return a quantiser that follows them, and shares whatever this one has measured."""
        other = copy.copy(self)
        other.hints = hints
        return other

    @abc.abstractmethod
    def quantize(self, recipe: Recipe, folder: Path) -> "ModelFile":
        """Write the quantised model into the folder."""

    def float_model(self) -> "ModelFile":
        """Return the float model in the format of the quantised ones, to compare those with."""
        return self._model

    def prepared_model(self) -> Path:
        """Return the float model as it is about to be quantised, which is what passes rewrite."""
        return self.float_model().path

    @abc.abstractmethod
    def layers(self) -> dict[str, int]:
        """Return the layers that a recipe can keep in float, in the model's order, each with its number of weights."""

    def preview(self, recipe: Recipe, folder: Path, options: "RuntimeOptions") -> "Runtime":
        """Return something that answers as the quantised model would, by the quickest way."""
        return self.quantize(recipe, folder).open(options)


class ModelFormat(abc.ABC):
    """A kind of model file, which leads to its `Runtime` and its `Quantizer`. By default it can only be recognised."""

    name: str
    """As arguments and stored files have it."""
    suffix: str
    """The extension of its file, or "" for a folder."""
    published_file: str | None = None
    """The file that makes a version folder loadable. None for a format that is never served or promoted."""
    runtime_options: tuple[str, ...] = ()
    """Those of `kernels`, `delegate` and `provider` that apply."""
    device_runtimes: tuple[str, ...] = ()
    """How the names of the distributions begin that can run it on a device. With none, it runs on no target."""
    rounds_by_machine_with: tuple[str, ...] = ()
    """Its runtime's libraries, if those give other bits on another processor or with more threads."""
    exports_to: tuple[str, ...] = ()
    """The formats that `export` can write. The first is the one in which its own framework runs it."""
    quantizes_to: dict[str, tuple[str, ...]] = {}
    """The formats that `quantize` can write, with the modes of each. The first is the default."""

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

    @abc.abstractmethod
    def recognises(self, clues: FileClues) -> bool: ...

    def files(self, path: Path) -> dict[str, Path]:
        """Return the files that make up the model, by their names in a version folder."""
        return {f"model{self.suffix}": path}

    def code_within(self, path: Path) -> str | None:
        """Name what in the model can act beyond computing its outputs, as in "it has the operator ReadFile"."""
        return None

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        raise InputError(f"a {self.suffix} file cannot be run as it is; export it to saved_model or tflite first")

    def runnable(
        self, model: "ModelFile", job: Job, target: "ModelFormat | None" = None, loop_batch_size: int | None = None
    ) -> "ModelFile":
        """Return the model in a format that `open` takes, which for most formats is their own.

        `target` is the format that it is headed for. A format that is traced here fixes the batch of a model with a
        loop at `loop_batch_size`.
        """
        return model

    def export(
        self, model: "ModelFile", target: "ModelFormat", signature: str | None, batch_size: int | None, job: Job
    ) -> "ModelFile":
        """Convert the model to one of `exports_to`, in the job's scratch folder."""
        return model

    def quantizer(self, model: "ModelFile", request: Quantizing) -> Quantizer:
        raise NotImplementedError

    def editable(self, path: Path) -> "EditableGraph":
        raise InputError(f"a recipe's passes are for an .onnx or a .tflite, and not for a {self.suffix}")

    def write_tuning_mark(self, path: Path, mark: str) -> None:
        """Store the mark in the file, without changing what it computes. A format that is quantised to needs this."""
        raise NotImplementedError

    def read_tuning_mark(self, path: Path) -> str:
        return ""

    def export_target(self, asked_for: str, headed_for: str | None = None) -> str:
        """Return the format that `export` writes, where "native" and "auto" depend on this one."""
        relative = {"native": self.exports_to, "auto": self.quantizes_to}
        return [*relative[asked_for], self.name][0] if asked_for in relative else asked_for

    def refuse_unless_among(self, targets: Collection[str], target: "ModelFormat") -> None:
        if target.name not in targets:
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

        self.refuse_other_formats_options(options := options or RuntimeOptions())
        return self.format.open(self.path, options)

    def refuse_other_formats_options(self, options: "RuntimeOptions") -> None:
        if (options.delegate or options.kernels != "xnnpack") and "kernels" not in self.format.runtime_options:
            raise InputError(f"kernels and delegate are for .tflite models, and this is a {self.format}")
        if options.provider and "provider" not in self.format.runtime_options:
            raise InputError(f"provider is for .onnx models, and this is a {self.format}")

    @staticmethod
    def written(model_format: ModelFormat, content: bytes, folder: Path) -> "ModelFile":
        (path := folder / f"model{model_format.suffix}").write_bytes(content)
        return ModelFile(model_format, path)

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

    def copy_to(self, version_folder: Path) -> "ModelFile":
        """Lay the model out as one of a server's version folders, and return the copy."""
        for name, path in (self.files() | self._extra_files()).items():
            (version_folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, version_folder / name)
        copy = version_folder if self.path.is_dir() else version_folder / f"model{self.format.suffix}"
        return ModelFile(self.format, copy)
