"""Every model format, and telling a model's format by its content. A file is of the first that recognises it."""

import zipfile
from pathlib import Path

from airflow_plugin.core.backends.format import FileClues, ModelFile, ModelFormat
from airflow_plugin.core.backends.gguf.format import GGUF
from airflow_plugin.core.backends.hub.format import HUB
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.backends.tensorflow.format import HDF5, KERAS_ARCHIVE, SAVED_MODEL
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.backends.torch.format import PT2
from airflow_plugin.core.backends.tosa import TOSA
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.job import Job
from airflow_plugin.core.store.hub_models import is_hub_uri
from airflow_plugin.core.store.inputs import LocalInput
from airflow_plugin.core.store.listing import version_folders
from airflow_plugin.core.store.locations import Location

FORMATS: list[ModelFormat] = [KERAS_ARCHIVE, HDF5, SAVED_MODEL, TFLITE, PT2, TOSA, GGUF, ONNX, HUB]


def format_named(name: str) -> ModelFormat:
    for model_format in FORMATS:
        if model_format.name == name:
            return model_format
    raise InputError(f'there is no model format "{name}"; this release has {quoted(FORMATS)}')


def published_files() -> list[str]:
    """Return the names of the files that make a version folder loadable."""
    return [model_format.published_file for model_format in FORMATS if model_format.published_file]


def published_suffixes() -> set[str]:
    """Return the extensions of the models that a stage can write as one file."""
    return {model_format.suffix for model_format in FORMATS if model_format.published_file and model_format.suffix}


def find_or_build_model(argument: str, job: Job, examples: str, batch_size: int | None = None) -> ModelFile:
    """Return the job's `model`: the file that it names, or its PyTorch function's module, traced on `examples`."""
    if "model" not in job.inputs:
        return PT2.from_function(argument, job.inputs.get(examples), batch_size, job)
    if "weights" in job.inputs:
        raise InputError("weights is for a model given as module:function; a model file holds its own")
    return find_model(job.inputs["model"])


def find_model(item: LocalInput | None) -> ModelFile:
    """Return the model in an input. There is no input where the argument named a function."""
    if item is None:
        raise InputError("model is a PyTorch function, which this stage cannot load; export it to pt2 first")
    item.expect("model")
    model = identify_model(item.path, item.origin.uri)
    if not item.trusted and (code := model.format.code_within(model.path)):
        rule = "only the DAG's author can name one; it cannot come from a run's parameters"
        rule = "it cannot come from the Hub" if is_hub_uri(item.origin.uri) else rule
        raise InputError(f"{item.argument}: {code}, so {rule}")
    return model


def identify_model(path: Path, where: object) -> ModelFile:
    """Take a model, a version folder that holds one, or a folder of versions, of which the highest counts."""
    for name in [] if HUB.recognises(FileClues(path)) else published_files():
        if Path(name).suffix in published_suffixes() and (path / name).is_file():
            return identify_model(path / name, where)
    clues = _read_clues(path, where)
    for model_format in FORMATS:
        if model_format.recognises(clues):
            return ModelFile(model_format, path)
    if (path / "MLmodel").is_file():
        return _model_that_mlflow_packed(path, where)
    if versions := version_folders(Location(str(path))):
        return identify_model(Path(versions[max(versions)].uri), where)
    raise InputError(f"{where} {_why_no_model(clues)}")


def may_hold(path: Path, model_format: ModelFormat) -> bool:
    """Tell by a glance whether a file, or a folder of any layout, holds a model of this format."""
    if path.is_dir():
        return any(path.rglob(f"*{model_format.suffix}"))
    return model_format.recognises(_read_clues(path, path))


def _model_that_mlflow_packed(folder: Path, where: object) -> ModelFile:
    """Find the model itself among the descriptions and requirements. Each flavour puts it in another place."""
    for path in sorted(folder.rglob("*"), key=lambda path: (len(path.parts), path)):
        clues = _read_clues(path, where)
        for model_format in FORMATS:
            if model_format.recognises(clues):
                return ModelFile(model_format, path)
    raise InputError(
        f"{where} is an MLflow model that holds no {_format_titles()}; "
        "a pickled PyTorch model must be logged as a .pt2 instead"
    )


def _format_titles() -> str:
    *others, last = (model_format.title for model_format in FORMATS)
    return f"{', '.join(others)} or {last}"


def _read_clues(path: Path, where: object) -> FileClues:
    if not path.is_file():
        return FileClues(path)
    with path.open("rb") as file:
        head = file.read(64)
    if not head.startswith(b"PK"):
        return FileClues(path, head)
    try:
        with zipfile.ZipFile(path) as archive:
            return FileClues(path, head, archive.namelist())
    except zipfile.BadZipFile:
        raise InputError(f"{where} is not a model: it is a zip archive that is damaged or cut short") from None


def _why_no_model(clues: FileClues) -> str:
    """Name the usual mistakes, in words that follow the file's name."""
    if clues.path.is_dir():
        return "is not a model: the folder has no saved_model.pb, model.tflite, numbered version or config.json"
    if clues.path.name == "saved_model.pb":
        return "is one file of a SavedModel; give its folder"
    if any(member.endswith("data.pkl") for member in clues.zip_members):
        return "is a torch.save file; give it as weights, with a module:function as model"
    if clues.head.startswith(b"PK"):
        return "is not a model: it is a zip archive, but neither a .keras nor a .pt2"
    if clues.head.startswith(b"version https://git-lfs"):
        return "is not a model, but a Git LFS pointer to one; run `git lfs pull`"
    return f"is not a model: it is not a {_format_titles()}"
