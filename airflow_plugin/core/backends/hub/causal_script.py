"""Loads a causal language model with transformers, and writes what Quantgate holds its exports to.

Usage: python causal_script.py MODEL_FOLDER OUTPUT_FOLDER gguf|onnx

It reads trial.json, and adds the library's own tokens and chat to it. It writes the logits of those tokens as
trial.npy, the tokenizer's files into `tokenizer`, and for the format onnx the model.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

_OPSET = 18
_SAFELY = {"local_files_only": True, "trust_remote_code": False}
_LARGEST_TO_WIDEN_BYTES = 4 << 30
"""Larger weights are only compared with their export, so they stay as they are stored."""


def write_onnx(model: Any, path: Path) -> None:
    """It takes and gives its keys and values, without which no program could write text with it at a usable speed."""

    def flat(cache: Any) -> list[Any]:
        return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    class WithPast(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, tokens: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
            cache = transformers.DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            answers = self.model(
                tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True
            )
            return (answers.logits, *flat(answers.past_key_values))

    past = flat(model(torch.ones(1, 3, dtype=torch.long), use_cache=True).past_key_values)
    names = [f"{place // 2}.{('key', 'value')[place % 2]}" for place in range(len(past))]
    inputs = {"input_ids": {1: "tokens"}, "attention_mask": {1: "all_tokens"}, "position_ids": {1: "tokens"}}
    inputs |= {f"past_key_values.{name}": {2: "past_tokens"} for name in names}
    outputs = {"logits": {1: "tokens"}} | {f"present.{name}": {2: "all_tokens"} for name in names}
    torch.onnx.export(
        WithPast().eval(),
        (torch.ones(1, 4, dtype=torch.long), torch.ones(1, 7, dtype=torch.long), torch.arange(3, 7)[None], *past),
        str(path),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes={name: {0: "batch", **axes} for name, axes in (inputs | outputs).items()},
        opset_version=_OPSET,
        dynamo=False,
    )


def keep_its_own_tokenizer(own: Path, loaded: Any, texts: list[str], output: Path) -> None:
    """transformers builds some tokenizers anew, and may drop a rule of the file that the model was trained with.

    Its version stays only where it adds what that file lacks, such as a start token.
    """
    if own.is_file():
        original = tokenizers.Tokenizer.from_file(str(own))
        original.no_padding()
        if all(original.encode(text).ids == loaded(text)["input_ids"] for text in texts):
            shutil.copyfile(own, output / "tokenizer" / own.name)


def main(folder: Path, output: Path, model_format: str) -> None:
    is_large = sum(path.stat().st_size for path in folder.iterdir()) > _LARGEST_TO_WIDEN_BYTES
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        output_loading_info=True,
        attn_implementation="eager",
        dtype="auto" if is_large and model_format == "gguf" else torch.float32,
        **_SAFELY,
    )
    if missing := sorted(loading["missing_keys"]):
        sys.exit(f'refused: its weights lack "{missing[0]}", which would be random; it may need code of its own')
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFELY)
    tokenizer.model_max_length = getattr(model.config, "max_position_embeddings", tokenizer.model_max_length)
    tokenizer.save_pretrained(output / "tokenizer")
    ends = {"eos_token_id": model.generation_config.eos_token_id}
    (output / "tokenizer/generation_config.json").write_text(json.dumps(ends))
    trial = json.loads((output / "trial.json").read_bytes())
    trial["tokens"] = tokenizer(trial["text"])["input_ids"]
    trial["chat"] = tokenizer.chat_template and tokenizer.apply_chat_template(trial["messages"], tokenize=False)
    (output / "trial.json").write_text(json.dumps(trial))
    keep_its_own_tokenizer(folder / "tokenizer.json", tokenizer, [trial["text"], trial["chat"] or ""], output)
    np.save(output / "trial.npy", model(torch.tensor([trial["tokens"]])).logits[0].float().numpy())
    if model_format == "onnx":
        write_onnx(model, output / "model.onnx")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
