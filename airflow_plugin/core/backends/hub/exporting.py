"""Having a model's own library export it, and holding the export and its preprocessing to that library's results."""

import importlib.util
import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from airflow_plugin.core.backends.examples import first_difference
from airflow_plugin.core.backends.format import ModelFile, ModelFormat
from airflow_plugin.core.backends.model_cards import OWN_CARD, append_card
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.backends.torch.tools import run_tool
from airflow_plugin.core.base.errors import InputError, first_line
from airflow_plugin.core.base.text_files import decode_text
from airflow_plugin.core.base.tools import require_modules, run_program, tool_program, tool_versions
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.images import recipes
from airflow_plugin.core.documents.dataset import TOKENIZER_FILE
from airflow_plugin.core.documents.model import ModelCard
from airflow_plugin.core.job import Job
from airflow_plugin.core.store.listing import EXTRA_ASSETS

_LARGEST_PIXEL_ERROR = 1e-3
_SPEECH_MODEL = re.compile(r"\w+ForCTC|WhisperForConditionalGeneration")
_OWN_CLASSES = ("sentence_transformers.", "torch.nn.modules.")


def export_from_folder(folder: Path, target: ModelFormat, job: Job) -> ModelFile:
    config, output = _read_json(folder / "config.json"), job.scratch / "hub"
    library = _library_of(folder, config)
    output.mkdir()
    hears = _SPEECH_MODEL.fullmatch(str((config.get("architectures") or [""])[0]))
    file = Path(__file__).with_name("speech_script.py" if hears else "export_script.py")
    script = [_python_for(library, config, job), "-P", file]
    command = ["env", "HF_HUB_OFFLINE=1", *script, library, folder, output, "onnx" if target is ONNX else "pt2"]
    run_program(f"export the model with {library}", command, job.scratch)
    try:
        card = ModelCard(library=library, **json.loads((output / "card.json").read_bytes()))
    except ValidationError as error:
        raise InputError(f"the model's preprocessing is not supported: {error.errors()[0]['input']}") from None
    model = _as_onnx(output, card) if target is ONNX else _as_tflite(output, card, job)
    if (output / TOKENIZER_FILE).exists():
        (output / EXTRA_ASSETS).mkdir()
        (output / TOKENIZER_FILE).rename(output / EXTRA_ASSETS / TOKENIZER_FILE)
    _check_against_the_library(model, card)
    return model


def _as_onnx(output: Path, card: ModelCard) -> ModelFile:
    from airflow_plugin.core.backends.onnx.edits import editing, name_nodes_after_their_modules

    with editing(path := output / "model.onnx", path) as model:
        name_nodes_after_their_modules(model)
        model.metadata_props.add(key=OWN_CARD, value=card.model_dump_json(exclude_defaults=True))
    return ModelFile(ONNX, path)


def _as_tflite(output: Path, card: ModelCard, job: Job) -> ModelFile:
    model, answers = ModelFile(TFLITE, output / "model.tflite"), dict(np.load(output / "trial_1.npz"))
    inputs = {"pixel_values": answers.pop("pixel_values")}
    run_tool("litert-torch", output / "model.pt2", [inputs], list(answers), model.path, job)
    # A .tflite has no mode dynamic of its own, and 8-bit weights alone are the nearest to it.
    append_card(model.path, card.model_copy(update={"mode": "weights"}) if card.mode == "dynamic" else card)
    return model


def _read_json(path: Path) -> Any:
    try:
        return json.loads(decode_text(path.read_bytes(), path))
    except ValueError as error:
        raise InputError(f"the model's {path.name} is damaged: {first_line(error)}") from None


def _library_of(folder: Path, config: dict[str, Any]) -> str:
    """sentence-transformers imports the classes that a model's files name, so only its own and PyTorch's may be."""
    if "architecture" in config and "pretrained_cfg" in config:
        return "timm"
    modules = _read_json(folder / "modules.json") if (folder / "modules.json").is_file() else []
    classes = [module["type"] for module in modules]
    if not any(name.endswith(".Pooling") for name in classes):
        return "transformers"
    classes += filter(
        None, (_read_json(path).get("activation_function") for path in folder.glob("*_Dense/config.json"))
    )
    if foreign := [name for name in classes if not name.startswith(_OWN_CLASSES)]:
        raise InputError(f'the model needs the code "{foreign[0]}", and code that a model names is never run')
    return "sentence-transformers"


def _python_for(library: str, config: dict[str, Any], job: Job) -> Path | str:
    """timm needs a torchvision that was built for the very PyTorch beside it, which a tool's own environment has."""
    has_a_timm_backbone = config.get("backbone") and config.get("use_timm_backbone", True)
    needs_timm = library == "timm" or has_a_timm_backbone or '"timm_' in json.dumps(config)
    if needs_timm and (tool_versions(job.tools, ["timm"]) or not importlib.util.find_spec("timm")):
        return tool_program(job.tools, "timm", "python")
    require_modules(library.replace("-", "_"), "torch")
    return sys.executable


def _check_against_the_library(model: ModelFile, card: ModelCard) -> None:
    runtime = model.open()
    for path in sorted(model.path.parent.glob("trial_*.npz")):
        expected = dict(np.load(path))
        inputs = {tensor.name: expected.pop(tensor.name) for tensor in runtime.inputs}
        if card.preprocessing:
            _check_preprocessing(path.with_suffix(".png"), card, inputs["pixel_values"])
        answers = {tensor.name: expected[tensor.name] for tensor in runtime.outputs}
        actual = runtime.run(inputs)
        if difference := first_difference(answers, actual) or _other_first_tokens(answers, actual):
            raise InputError(f"the model's export does not answer as {card.library} does: {difference}")


def _other_first_tokens(expected: Arrays, actual: Arrays) -> str | None:
    if "tokens" not in expected:
        return None
    wanted, found = expected["tokens"][0].tolist(), actual["tokens"][0].tolist()
    return None if found[: len(wanted)] == wanted else f"it begins with the tokens {found[:8]}, and not {wanted}"


def _check_preprocessing(image: Path, card: ModelCard, expected: Array) -> None:
    assert card.preprocessing
    settings = recipes.with_preset_defaults(card.preprocessing)
    pixels = recipes.fit_to_frame(recipes.decode(image.read_bytes(), settings), settings)
    actual = recipes.normalise(pixels[np.newaxis], settings, "float32")
    if actual.shape != expected.shape or np.abs(actual - expected).max() > _LARGEST_PIXEL_ERROR * np.ptp(expected):
        raise InputError(
            f"{card.library} prepares this model's images in a way that is not supported; "
            "export it to ONNX yourself, and give a function of yours as preprocess"
        )
