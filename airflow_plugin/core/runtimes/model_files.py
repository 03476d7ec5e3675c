"""Telling a model's format by its content. It imports no framework."""

import json
import os
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from airflow_plugin.core.artifacts.digests import digest_file, digest_files, digest_json
from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.artifacts.listing import list_files
from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.artifacts.repository import versions
from airflow_plugin.core.wording.errors import InputError

Format = Literal["tflite", "saved_model", "keras", "h5", "pt2", "tosa"]


@dataclass(frozen=True)
class ModelFile:
    format: Format
    path: Path
    """The file, or a SavedModel's folder."""

    def files(self) -> dict[str, Path]:
        """What makes up the model. Warm-up requests and TensorFlow's random id are not part of it."""
        if self.path.is_file():
            return {f"model.{self.format}": self.path}
        names = list_files(self.path)[1]
        return {n: self.path / n for n in names if n == "saved_model.pb" or n.startswith(("variables/", "assets/"))}

    def digest(self) -> str:
        if self.path.is_file():
            return digest_file(self.path)
        files = self.files()
        return digest_json(dict(zip(files, digest_files(list(files.values())), strict=True)))

    def copy_to(self, version: Path) -> "ModelFile":
        """Lay the model out as one of TensorFlow Serving's version folders."""
        files = self.files()
        extras = (self.path if self.path.is_dir() else self.path.parent) / "assets.extra"
        files |= {f"assets.extra/{path.name}": path for path in extras.glob("*") if path.is_file()}
        for name, path in files.items():
            (version / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, version / name)
        return ModelFile(self.format, version if self.path.is_dir() else version / f"model.{self.format}")


def find_model(item: LocalInput | None) -> ModelFile:
    if item is None:
        raise InputError("model is a PyTorch function, which this stage cannot load; export it to pt2 first")
    item.expect("model")
    model = identify(item.path, item.origin.uri)
    if model.format in ("h5", "pt2") and not item.trusted:
        raise InputError(
            f"{item.argument}: loading a .{model.format} runs code, so only the DAG's author can name one; "
            "it cannot come from a run's parameters"
        )
    return model


def identify(path: Path, name: object) -> ModelFile:
    if path.is_dir():
        for file in ("model.tflite", "model.pt2"):
            if (path / file).is_file():
                return identify(path / file, name)
        if (path / "saved_model.pb").is_file():
            return ModelFile("saved_model", path)
        if numbers := versions(Location(str(path))):
            return identify(next(p for p in path.iterdir() if p.name.isdigit() and int(p.name) == numbers[-1]), name)
        raise InputError(f"{name} is not a model: the folder has no saved_model.pb, model.tflite or numbered version")
    if path.name == "saved_model.pb":
        raise InputError(f"{name} is one file of a SavedModel; give its folder")
    head = b""
    if path.is_file():
        with path.open("rb") as stream:
            head = stream.read(64)
    if head[4:8] in (b"TFL3", b"TOSA"):
        return ModelFile("tflite" if head[4:8] == b"TFL3" else "tosa", path)
    if head.startswith(b"\x89HDF"):
        return ModelFile("h5", path)
    if head.startswith(b"PK"):
        return _identify_archive(path, name)
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is not a model, but a Git LFS pointer to one; run `git lfs pull`")
    raise InputError(f"{name} is not a model: it is not a .keras, .h5, SavedModel, .tflite, .pt2 or .tosa")


def _identify_archive(path: Path, name: object) -> ModelFile:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except zipfile.BadZipFile:
        raise InputError(f"{name} is not a model: it is a zip archive that is damaged or cut short") from None
    if "config.json" in members:
        return ModelFile("keras", path)
    if any(os.path.basename(member) in ("archive_format", "serialized_exported_program.json") for member in members):
        return ModelFile("pt2", path)
    if any(member.endswith("data.pkl") for member in members):
        raise InputError(f"{name} is a torch.save file; give it as weights, with a module:function as model")
    raise InputError(f"{name} is not a model: it is a zip archive, but neither a .keras nor a .pt2")


def with_plain_constants(tflite: bytes) -> bytes:
    """litert-torch marks its weights as StableHLO constants, which the quantiser would leave in float.

    Renaming the mark keeps every offset in the file.
    """
    return tflite.replace(b"keep_stablehlo_constant", b"drop_stablehlo_constant")


def keras_major_version(model: ModelFile) -> int:
    if model.format == "keras":
        with zipfile.ZipFile(model.path) as archive:
            return int(json.loads(archive.read("metadata.json"))["keras_version"].split(".")[0])
    import h5py

    with h5py.File(model.path) as file:
        version = file.attrs.get("keras_version", "2")
    return int((version.decode() if isinstance(version, bytes) else version).split(".")[0])
