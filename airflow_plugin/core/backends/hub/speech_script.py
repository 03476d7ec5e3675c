"""Exports a speech recogniser of transformers to one .onnx. It is called, and writes, as `export_script.py` does.

A CTC model gives its scores for each frame. Whisper's file holds its whole greedy search, and gives the tokens.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils import parametrize

_OPSET = 18
_SAFELY = {"local_files_only": True, "trust_remote_code": False}
_TRIAL_SECONDS = (1.0, 1.7, 0.6)
_TRIAL_TOKENS = 4
"""Made-up sound has no right answer, and a long one would soon meet a tie that rounding decides."""


class CtcScores(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, sound: Any) -> Any:
        return self.model(sound).logits


def _by_head(attention: Any, vectors: Any) -> Any:
    return vectors.view(-1, attention.num_heads, attention.head_dim).transpose(0, 1)


def _attend(attention: Any, vector: Any, keys: Any, values: Any) -> Any:
    query = _by_head(attention, attention.q_proj(vector) * attention.scaling)
    return attention.out_proj(((query @ keys).softmax(-1) @ values).view(1, 1, -1))


class Listening(torch.nn.Module):  # type: ignore[misc]
    """Whisper's encoder, and then the keys and the values that each layer of the decoder reads at every step."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.model.encoder
        self.readers = torch.nn.ModuleList(layer.encoder_attn for layer in model.model.decoder.layers)

    def forward(self, features: Any) -> tuple[Any, ...]:
        heard = self.encoder(features).last_hidden_state
        keys = [_by_head(each, each.k_proj(heard)).transpose(1, 2) for each in self.readers]
        return (*keys, *(_by_head(each, each.v_proj(heard)) for each in self.readers))


class NextStep(torch.nn.Module):  # type: ignore[misc]
    """From one token to the next. `past` is [layers × 2, heads, tokens, size]."""

    def __init__(self, model: Any, banned: Any) -> None:
        super().__init__()
        self.decoder, self.head = model.model.decoder, model.proj_out
        self.register_buffer("banned", banned)

    def forward(self, token: Any, place: Any, past: Any, *heard: Any) -> tuple[Any, Any]:
        layers = self.decoder.layers
        present: list[Any] = []
        vector = (self.decoder.embed_tokens(token) + self.decoder.embed_positions.weight[place])[None]
        for number, layer in enumerate(layers):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(vector)
            for projection in (own.k_proj, own.v_proj):
                present.append(torch.cat([past[len(present)], _by_head(own, projection(normed))], dim=1))
            vector = vector + _attend(own, normed, present[-2].transpose(1, 2), present[-1])
            normed = layer.encoder_attn_layer_norm(vector)
            vector = vector + _attend(layer.encoder_attn, normed, heard[number], heard[len(layers) + number])
            vector = vector + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(vector))))
        scores = self.head(self.decoder.layer_norm(vector))[0]
        return scores.masked_fill(self.banned[place.clamp(max=len(self.banned) - 1)], -np.inf).argmax(-1), torch.stack(
            present
        )


def _banned_tokens(model: Any) -> Any:
    """Return a row for each step, of which the last goes for all later ones. The first few choose the language."""
    settings, opening = model.generation_config, []
    if getattr(settings, "is_multilingual", False):
        language = getattr(settings, "language", None)
        codes = transformers.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE
        fixed = settings.lang_to_id.get(language) or settings.lang_to_id.get(f"<|{codes.get(language, language)}|>")
        task = getattr(settings, "task", None) or "transcribe"
        opening = [[fixed] if fixed else list(settings.lang_to_id.values()), [settings.task_to_id[task]]]
    if not hasattr(settings, "no_timestamps_token_id"):
        sys.exit("refused: it has no generation_config.json that names its special tokens")
    opening.append([settings.no_timestamps_token_id])
    banned = torch.zeros(len(opening) + 2, model.config.vocab_size, dtype=torch.bool)
    for place, allowed in enumerate(opening):
        banned[place] = True
        banned[place, allowed] = False
    banned[-2:, list(settings.suppress_tokens or ())] = True
    banned[-2, list(settings.begin_suppress_tokens or ())] = True
    return banned


def _traced(module: Any, inputs: dict[str, Any], outputs: list[str], axes: Any, path: Path) -> Any:
    import onnx

    options = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
    torch.onnx.export(module.eval(), tuple(inputs.values()), str(path), **options, opset_version=_OPSET, dynamo=False)
    return onnx.load(path)


def write_whisper(model: Any, features: Any, folder: Path) -> None:
    """Put the step into ONNX's Loop, after the encoder. The weights stay in the outer graph."""
    import onnx
    from onnx import helper, numpy_helper

    settings, banned, listening = model.generation_config, _banned_tokens(model), Listening(model)
    heard = {f"heard_{number}": values for number, values in enumerate(listening(features))}
    heads, _, size = list(heard.values())[-1].shape
    start, past = torch.tensor([settings.decoder_start_token_id]), torch.zeros(len(heard), heads, 1, size)
    whole = _traced(listening, {"input_features": features}, list(heard), None, folder / "listening.onnx")
    inputs, axes = (
        {"token": start, "place": start * 0, "past": past} | heard,
        {"past": {2: "before"}, "present": {2: "after"}},
    )
    step = _traced(NextStep(model, banned), inputs, ["next", "present"], axes, folder / "step.onnx")
    kept = {*inputs, "next", "present"}
    own = {name for node in step.graph.node for name in node.output} | {each.name for each in step.graph.initializer}
    for node in step.graph.node:  # Each export numbers its nameless values from the start.
        for names in (node.input, node.output):
            names[:] = [f"step/{name}" if name in own - kept else name for name in names]
    for weights in step.graph.initializer:
        weights.name = f"step/{weights.name}"
    constants = {
        "most_steps": np.array(model.config.max_target_positions - 1),
        "always": np.array(True),
        "start": start.numpy(),
        "no_past": past[:, :, :0].numpy(),
        "end": np.ravel(settings.eos_token_id)[:1],
        "first_axis": np.array([0]),
        "opening": np.array([len(banned) - 2]),
        "no_limit": np.array([model.config.max_target_positions]),
    }
    node, describe, types = helper.make_node, helper.make_tensor_value_info, onnx.TensorProto
    body = helper.make_graph(
        [
            node("Unsqueeze", ["count", "first_axis"], ["place"]),
            *step.graph.node,
            node("Equal", ["next", "end"], ["has_ended"]),
            node("Not", ["has_ended"], ["has_not_ended"]),
            node("Squeeze", ["has_not_ended"], ["goes_on"]),
            node("Identity", ["next"], ["written"]),
        ],
        "step",
        [describe("count", types.INT64, []), describe("went_on", types.BOOL, []), *step.graph.input[:3:2]],
        [describe("goes_on", types.BOOL, []), *step.graph.output, describe("written", types.INT64, [1])],
    )
    whole.graph.initializer.extend(
        [*step.graph.initializer, *(numpy_helper.from_array(each, name) for name, each in constants.items())]
    )
    whole.graph.node.extend(
        [
            node(
                "Loop",
                ["most_steps", "always", "start", "no_past"],
                ["last", "all_past", "column"],
                "search",
                body=body,
            ),
            node("Slice", ["column", "opening", "no_limit", "first_axis"], ["without_opening"]),
            node("Transpose", ["without_opening"], ["tokens"]),
        ]
    )
    del whole.graph.output[:]
    whole.graph.output.append(describe("tokens", types.INT64, [1, "tokens"]))
    is_large = sum(len(each.raw_data) for each in whole.graph.initializer) > 1.5e9
    onnx.save_model(whole, folder / "model.onnx", save_as_external_data=is_large, location="model.onnx.data")


def export(folder: Path, output: Path) -> None:
    generates = json.loads((folder / "config.json").read_bytes())["model_type"] == "whisper"
    loader = transformers.AutoModelForSpeechSeq2Seq if generates else transformers.AutoModelForCTC
    model, loading = loader.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", dtype=torch.float32, **_SAFELY
    )
    if missing := sorted(name for name in loading["missing_keys"] if "masked_spec_embed" not in name):
        sys.exit(f'refused: its weights lack "{missing[0]}", which would be random')
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, **_SAFELY)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFELY)
    name, rate = extractor.model_input_names[0], extractor.sampling_rate
    noises = (np.random.default_rng(0).normal(0, 0.1, int(seconds * rate)).astype("f4") for seconds in _TRIAL_SECONDS)
    traced_on, *trials = (extractor(noise, sampling_rate=rate, return_tensors="pt")[name] for noise in noises)
    sound = {"sample_rate": rate, "feature_extractor": json.loads(extractor.to_json_string())}
    card: dict[str, Any] = {"task": "speech", "mode": "dynamic", "sound": sound}
    if generates:
        write_whisper(model, traced_on, output)
        tokenizer.backend_tokenizer.save(str(output / "tokenizer.json"), pretty=False)
        greedily = {"num_beams": 1, "do_sample": False, "max_new_tokens": _TRIAL_TOKENS, "return_timestamps": False}
        answers = [{"tokens": model.generate(trials[0], **greedily).numpy()}]
    else:
        for part in [part for part in model.modules() if parametrize.is_parametrized(part, "weight")]:
            parametrize.remove_parametrizations(part, "weight")  # The file must hold weights, and not their recipe.
        axes = {name: {0: "batch", 1: "time"}, "logits": {0: "batch", 1: "frames"}}
        _traced(CtcScores(model), {name: traced_on}, ["logits"], axes, output / "model.onnx")
        spelt = {tokenizer.pad_token: "<blank>", getattr(tokenizer, "word_delimiter_token", "|"): "|"}
        tokens = tokenizer.convert_ids_to_tokens(list(range(model.config.vocab_size)))
        card["classes"] = [spelt.get(token, token) for token in tokens]
        answers = [{"logits": model(inputs).logits.numpy()} for inputs in trials]
    for number, (inputs, answer) in enumerate(zip(trials, answers, strict=False), 1):
        np.savez(output / f"trial_{number}.npz", **{name: inputs.numpy()}, **answer)
    (output / "card.json").write_text(json.dumps(card))


if __name__ == "__main__":
    _, model_folder, output_folder, model_format = sys.argv[1:]
    if model_format != "onnx":
        sys.exit("refused: its inputs or its outputs vary in size, which a .tflite's cannot; leave the format at onnx")
    with torch.no_grad():
        export(Path(model_folder), Path(output_folder))
