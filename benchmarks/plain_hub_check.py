"""What a team would write without Quantgate: export a text classifier, quantise it, and compare the accuracies.

Usage: python plain_hub_check.py REPOSITORY TEXTS_AND_LABELS.tsv FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModelForSequenceClassification, AutoTokenizer

name, table, folder = sys.argv[1:]
tokenizer, names = AutoTokenizer.from_pretrained(name), ["input_ids", "attention_mask"]
example = tokenizer(["a short text", "and a longer text than it"], padding=True, return_tensors="pt")
torch.onnx.export(
    AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager"),
    tuple(example[key] for key in names),
    f"{folder}/float.onnx",
    input_names=names,
    dynamic_axes={key: {0: "batch", 1: "tokens"} for key in names},
    dynamo=False,
)
quantize_dynamic(f"{folder}/float.onnx", f"{folder}/int8.onnx")
rows = [line.split("\t") for line in Path(table).read_text().splitlines()]
for file in ("float", "int8"):
    session = onnxruntime.InferenceSession(f"{folder}/{file}.onnx")
    answers = [session.run(None, {key: tokenizer(text, return_tensors="np")[key] for key in names}) for text, _ in rows]
    print(np.mean([scores.argmax() == int(label) for (scores,), (_, label) in zip(answers, rows, strict=True)]))
