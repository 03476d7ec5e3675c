"""Loads a model with its own library, and exports it. It may run where Quantgate is not installed.

Usage: python export_script.py LIBRARY MODEL_FOLDER OUTPUT_FOLDER onnx|pt2

It writes the model, card.json with the fields of a `ModelCard`, and for text tokenizer.json. So that `exporting.py`
can check them, it also writes some trial inputs as the library prepares them, with the library's own answers.
"""

import inspect
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

_OPSET = 18
_SAFELY = {"local_files_only": True, "trust_remote_code": False}
_PLAIN_KERNELS = {"attn_implementation": "eager", "dtype": torch.float32}
"""Otherwise a model's configuration could name a kernel to download, or half precision."""
_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_TEXTS_TO_TRACE = ["a short text", "and one that is a little longer than it"]
_TRIAL_TEXTS = ["Yes.", "The export must also answer texts that are far longer than those it was traced on.", "No, no."]
_TRIAL_IMAGE_SIZES = ((259, 300), (341, 203))
_KINDS = {
    "ForImageClassification": "AutoModelForImageClassification",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForTokenClassification": "AutoModelForTokenClassification",
    "ForObjectDetection": "AutoModelForObjectDetection",
    "ForMaskedLM": "AutoModel",
    "Model": "AutoModel",
}


@dataclass
class Loaded:
    module: Any
    answer: Callable[[dict[str, Any]], dict[str, Any]]
    """From the named inputs to the named outputs."""
    card: dict[str, Any]
    prepare_image: Callable[[Image.Image], Any] | None = None
    tokenizer: Any = None


def load_timm(folder: Path) -> Loaded:
    import timm

    model = timm.create_model(f"local-dir:{folder}", pretrained=True, exportable=True)
    config = timm.data.resolve_model_data_config(model)
    channels, height, width = config["input_size"]
    preprocessing = {
        "preset": "torchvision",
        "image_size": [height, width],
        "resize": int(min(height, width) / config["crop_pct"]),
        "fit": "stretch" if config["crop_mode"] == "squash" else None,
        "interpolation": config["interpolation"],
        "channels": 1 if channels == 1 else None,
        "mean": config["mean"],
        "std": config["std"],
    }
    names = model.pretrained_cfg.get("label_names")
    if not names and (subset := timm.data.infer_imagenet_subset(model)):
        imagenet = timm.data.ImageNetInfo(subset)
        names = [imagenet.index_to_description(index) for index in range(imagenet.num_classes())]
    task, output = ("classification", "logits") if model.num_classes else ("embedding", "embedding")
    card = {"task": task, "classes": list(names or ()), "preprocessing": preprocessing}
    return Loaded(
        model, lambda inputs: {output: model(inputs["pixel_values"])}, card, timm.data.create_transform(**config)
    )


def load_sentence_transformers(folder: Path) -> Loaded:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs=dict(_PLAIN_KERNELS), **_SAFELY)
    parts = {type(part).__name__: part for part in model}
    if model.prompts.get(model.default_prompt_name):
        sys.exit("refused: it puts a prompt before each text, which is not supported")
    model.tokenizer.model_max_length = model.max_seq_length
    modes = np.ravel(parts["Pooling"].get_config_dict()["pooling_mode"]).tolist()
    steps = [mode.removesuffix("token") for mode in modes] + ["a dense layer"] * ("Dense" in parts)
    card = {"task": "embedding", "pooling": {"method": " and ".join(steps), "normalized": "Normalize" in parts}}
    card |= {
        "compares_by_dot_product": model.similarity_fn_name == "dot",
        "prompts": _prompts_of(model, parts["Pooling"]),
    }
    return Loaded(
        model,
        lambda inputs: {"sentence_embedding": model(dict(inputs))["sentence_embedding"]},
        card,
        tokenizer=model.tokenizer,
    )


def _prompts_of(model: Any, pooling: Any) -> dict[str, str]:
    for_documents = next(filter(None, map(model.prompts.get, ("document", "passage", "corpus"))), None)
    prompts = {"query": model.prompts.get("query"), "document": for_documents}
    if any(prompts.values()) and not pooling.get_config_dict().get("include_prompt", True):
        sys.exit("refused: it leaves its prompts out when it pools, which is not supported")
    return {role: prompt for role, prompt in prompts.items() if prompt}


def load_transformers(folder: Path) -> Loaded:
    import transformers

    architecture = (json.loads((folder / "config.json").read_bytes()).get("architectures") or ["Model"])[0]
    kind = next((kind for kind in _KINDS if architecture.endswith(kind)), None)
    if kind is None or architecture.endswith("LMHeadModel"):
        sys.exit(
            f"refused: it is a {architecture}, and no classifier, tagger, detector, embedder, CTC model or Whisper"
        )
    model, loading = getattr(transformers, _KINDS[kind]).from_pretrained(
        folder, output_loading_info=True, **_PLAIN_KERNELS, **_SAFELY
    )
    if missing := sorted(name for name in loading["missing_keys"] if not name.startswith("pooler.")):
        sys.exit(f'refused: its weights lack "{missing[0]}", which would be random; it may need code of its own')
    if model.main_input_name not in ("input_ids", "pixel_values"):
        sys.exit(f'refused: it takes "{model.main_input_name}", and only text and images are supported')
    config, is_for_text = model.config, model.main_input_name == "input_ids"
    names = [config.id2label[number] for number in range(config.num_labels)]
    card: dict[str, Any] = {"task": "classification", "classes": [] if names[0] == "LABEL_0" else names}
    outputs = ["logits"]
    if _KINDS[kind] == "AutoModel":
        has_a_pooler = not (is_for_text or loading["missing_keys"])
        card, outputs = {"task": "embedding"}, ["pooler_output" if has_a_pooler else "last_hidden_state"]
    elif kind == "ForObjectDetection":
        card["task"], outputs = "detection", ["logits", "pred_boxes"]
    elif kind == "ForTokenClassification":
        card["task"] = "tagging"
    elif config.problem_type == "multi_label_classification":
        card["task"] = "multilabel"
    elif config.problem_type == "regression":
        card = {"task": "regression"}
    elif config.num_labels == 1:
        card = {"task": "binary"}

    def answer(inputs: dict[str, Any]) -> dict[str, Any]:
        answers = model(**inputs, return_dict=True)
        return {name: answers[name] for name in outputs}

    if is_for_text:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFELY)
        tokenizer.model_max_length = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
        taken = inspect.signature(model.forward).parameters
        tokenizer.model_input_names = [name for name in tokenizer.model_input_names if name in taken]
        return Loaded(model, answer, card, tokenizer=tokenizer)
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(folder, backend="pil", **_SAFELY)
    card["preprocessing"] = preprocessing_of(processor.to_dict())
    return Loaded(model, answer, card, lambda image: processor(image, return_tensors="pt")["pixel_values"][0])


def preprocessing_of(processor: dict[str, Any]) -> dict[str, Any]:
    size, crop = dict(processor["size"]), dict(processor["crop_size"]) if processor.get("do_center_crop") else None
    shorter = size.get("shortest_edge")
    if crop:
        fit = None if shorter else "stretch"
        geometry = {"image_size": [crop["height"], crop["width"]], "resize": shorter or size["height"], "fit": fit}
    elif shorter and size.get("longest_edge"):
        geometry = {"image_size": [shorter, size["longest_edge"]], "fit": "scale"}
    elif shorter and shorter < 384 and processor.get("crop_pct"):  # From that size on, ConvNeXt's stretches.
        geometry = {"image_size": shorter, "resize": int(shorter / processor["crop_pct"])}
    else:
        geometry = {"image_size": shorter or [size["height"], size["width"]], "fit": "stretch"}
    is_normalized = processor.get("do_normalize")
    return geometry | {
        "preset": "transformers",
        "interpolation": _INTERPOLATIONS.get(int(processor["resample"])),
        "channel_order": "BGR" if processor.get("do_flip_channel_order") else None,
        "divide_by": round(1 / processor["rescale_factor"], 6) if processor.get("do_rescale") else 1,
        "mean": np.ravel(processor["image_mean"]).tolist() if is_normalized else [0],
        "std": np.ravel(processor["image_std"]).tolist() if is_normalized else [1],
    }


def _text_inputs(loaded: Loaded, output: Path) -> list[dict[str, Any]]:
    tokenizer = loaded.tokenizer
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    # A tokenizer keeps the truncation and the padding of its last call, and saves them.
    batches = [
        dict(tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))
        for texts in (_TEXTS_TO_TRACE, _TRIAL_TEXTS, _TRIAL_TEXTS[:1])
    ]
    tokenizer.backend_tokenizer.save(str(output / "tokenizer.json"), pretty=False)
    return batches


def _image_inputs(loaded: Loaded, output: Path) -> list[dict[str, Any]]:
    assert loaded.prepare_image
    batches = []
    for number, size in enumerate(_TRIAL_IMAGE_SIZES):
        noise = np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)
        image = Image.fromarray(noise).convert("L" if loaded.card["preprocessing"].get("channels") else "RGB")
        image.save(output / f"trial_{number}.png")
        batches.append({"pixel_values": loaded.prepare_image(image)[None]})
    return batches


def export(loaded: Loaded, output: Path, model_format: str) -> None:
    traced_on, *trials = (_text_inputs if loaded.tokenizer else _image_inputs)(loaded, output)

    class Named(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = loaded.module

        def forward(self, *inputs: Any) -> tuple[Any, ...]:
            return tuple(loaded.answer(dict(zip(traced_on, inputs, strict=True))).values())

    named = Named().eval()
    for number, inputs in enumerate(trials, 1):
        answers = loaded.answer(inputs)
        np.savez(
            output / f"trial_{number}.npz", **{name: tensor.numpy() for name, tensor in (inputs | answers).items()}
        )
    (output / "card.json").write_text(json.dumps(loaded.card | {"mode": _mode_for(named)}))
    if model_format == "onnx":
        _write_onnx(loaded, named, traced_on, list(answers), output)
    elif loaded.tokenizer or loaded.card["preprocessing"].get("fit") == "scale":
        sys.exit("refused: its inputs vary in size, which a .tflite's cannot; leave the format at onnx")
    else:
        module = loaded.module if hasattr(loaded.module, "pretrained_cfg") else named  # timm's gives a plain tensor.
        torch.export.save(torch.export.export(module, tuple(traced_on.values())), output / "model.pt2")


def _write_onnx(loaded: Loaded, named: Any, traced_on: dict[str, Any], answers: list[str], output: Path) -> None:
    axes = {name: {0: "batch"} for name in (*traced_on, *answers)}
    if loaded.tokenizer:
        by_token = "logits" if loaded.card["task"] == "tagging" else "last_hidden_state"
        axes |= {name: {0: "batch", 1: "tokens"} for name in axes if name in (*traced_on, by_token)}
    elif loaded.card["preprocessing"].get("fit") == "scale":
        axes["pixel_values"] |= {2: "height", 3: "width"}
    # Tracing is several times as quick as PyTorch's newer exporter. The trials show if it fixed a size.
    torch.onnx.export(
        named,
        tuple(traced_on.values()),
        str(output / "model.onnx"),
        input_names=list(traced_on),
        output_names=answers,
        dynamic_axes=axes,
        opset_version=_OPSET,
        dynamo=False,
    )


def _mode_for(module: Any) -> str:
    """A transformer's activations have outliers that no fixed range holds, and dynamic ranges slow a convolution."""
    convolutions = [part for part in module.modules() if isinstance(part, torch.nn.Conv2d)]
    in_convolutions = sum(part.weight.numel() for part in convolutions)
    is_a_transformer = not convolutions or any(isinstance(part, torch.nn.LayerNorm) for part in module.modules())
    return (
        "dynamic" if is_a_transformer and 2 * in_convolutions < sum(map(torch.numel, module.parameters())) else "int8"
    )


if __name__ == "__main__":
    library, model_folder, output_folder, model_format = sys.argv[1:]
    loaders = {
        "timm": load_timm,
        "sentence-transformers": load_sentence_transformers,
        "transformers": load_transformers,
    }
    with torch.no_grad():
        export(loaders[library](Path(model_folder)), Path(output_folder), model_format)
