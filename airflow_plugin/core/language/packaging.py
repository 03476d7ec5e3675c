"""Exporting a language model, storing it as a version, and describing what its file really holds."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from airflow_plugin.core.backends.facts import deflating, describe_model, stored_facts
from airflow_plugin.core.backends.format import ModelFile, ModelFormat
from airflow_plugin.core.backends.gguf import programs
from airflow_plugin.core.backends.gguf.format import GGUF
from airflow_plugin.core.backends.hub import format as hub
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.backends.table import find_model
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.tools import require_modules, run_program
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.documents.model import ModelFacts, Structure
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.differences import TRIAL_CHAT, TRIAL_TEXTS
from airflow_plugin.core.language.models import (
    STEP_TOKENS,
    LlamaCppModel,
    no_language_model,
    open_language_model,
    original_tokenizer,
)
from airflow_plugin.core.language.scoring import compare_logits
from airflow_plugin.core.language.tokenizers import TOKENIZER_FILES
from airflow_plugin.core.store.inputs import LocalInput
from airflow_plugin.core.store.listing import EXTRA_ASSETS

_FLOAT_TYPES = ("F32", "F16", "BF16")
_LARGEST_DIVERGENCE_OF_AN_EXPORT = 0.005
"""Half precision alone gives less than a tenth of this."""


def is_language_model(item: LocalInput | None) -> bool:
    """An .onnx is taken for one only once it is stored as one, since a tagger has the same inputs and outputs."""
    if item is None or (facts := stored_facts(item)):
        return item is not None and facts is not None and facts.is_a_language_model
    model = find_model(item)
    return model.format is GGUF or (model.format is hub.HUB and hub.HUB.is_causal(model.path))


def export_language_model(target: ModelFormat | None, checks_answers: bool, job: Job) -> ModelFacts:
    """Store the job's model, or for one from the Hub its export. Without a `target`, that is a .gguf."""
    item = job.inputs["model"]
    source = find_model(item)
    if source.format is hub.HUB:
        facts = package(_from_the_hub(source.path, target or GGUF, checks_answers, job), job)
    elif target not in (None, source.format):
        raise InputError(f"format is {target}, which a {source.format} model cannot be converted to")
    else:  # Only a folder that was given whole is in the key with all of its files.
        in_its_folder = source.path.parent if item.path.is_dir() and source.format is ONNX else None
        facts = package(source, job, job.inputs["tokenizer"].path if "tokenizer" in job.inputs else in_its_folder)
    earlier = stored_facts(item)
    if earlier and earlier.digest == facts.digest and earlier.is_a_language_model:
        return earlier
    return facts.model_copy(update={"source_digest": earlier.source_digest if earlier else source.digest()})


def package(model: ModelFile, job: Job, tokenizer: Path | None = None) -> ModelFacts:
    """Write the model as version 1, with the files of `tokenizer`, and return its facts."""
    stored = model.copy_to(job.output / "1")
    files = {name: tokenizer / name for name in TOKENIZER_FILES} if tokenizer else {}
    for name, path in ({TOKENIZER_FILES[0]: tokenizer} if tokenizer and tokenizer.is_file() else files).items():
        if path.is_file():
            stored.extra_assets.mkdir(exist_ok=True)
            shutil.copyfile(path, stored.extra_assets / name)
    return describe(stored, job)


def describe(model: ModelFile, job: Job) -> ModelFacts:
    if model.format is GGUF:
        return _describe_gguf(model, job)
    if model.format is not ONNX:
        raise no_language_model(model)
    from airflow_plugin.core.backends.onnx.runtime import OnnxRuntime  # ONNX Runtime is an extra.

    runtime = model.open()
    assert isinstance(runtime, OnnxRuntime)
    facts = describe_model(model, runtime, deflating(model))
    _add_types(facts, list(runtime.graph.weights_by_type()))
    return facts


def facts_of(item: LocalInput, job: Job) -> ModelFacts:
    stored = stored_facts(item)
    return stored if stored and stored.is_a_language_model else describe(find_model(item), job)


def _describe_gguf(model: ModelFile, job: Job) -> ModelFacts:
    with LlamaCppModel(model.path, job, only_describes=True) as opened:
        tensors = opened.tensors().values()
    weights: Counter[str] = Counter()
    for kind, count, _ in tensors:
        weights[kind] += count
    if not weights or sum(size for *_, size in tensors) > (size_bytes := model.path.stat().st_size):
        raise InputError("the .gguf is cut short, or holds no weights; if it is one of several parts, merge them first")
    in_float = sum(weights[kind] for kind in _FLOAT_TYPES) / weights.total()
    mode = "weights" if in_float < 1 else None if weights.most_common(1)[0][0] == "F32" else "float16"
    structure = Structure(
        quantized=mode is not None,
        mode=mode,
        float_weights=weights["F32"] / weights.total() if mode == "float16" else in_float,
    )
    facts = ModelFacts(
        model_format=GGUF.name,
        digest=model.digest(),
        size_bytes=size_bytes,
        compressed_bytes=deflating(model).result(),
        inputs=[],
        outputs=[],
        structure=structure,
    )
    _add_types(facts, [(kind, count) for kind, count, _ in tensors])
    return facts


def _add_types(facts: ModelFacts, tensors: list[tuple[str, int]]) -> None:
    facts.structure.tensor_types = dict(Counter(kind for kind, _ in tensors).most_common())
    facts.structure.bits_per_weight = 8 * facts.size_bytes / max(1, sum(count for _, count in tensors))


def _from_the_hub(folder: Path, target: ModelFormat, checks_answers: bool, job: Job) -> ModelFile:
    if target not in (GGUF, ONNX) or not hub.HUB.is_causal(folder):
        raise InputError(
            "only a causal language model, such as one ForCausalLM, is judged as one, in the format gguf or onnx"
        )
    require_modules("transformers", "torch")
    if target is GGUF:
        programs.tool_folder(job)  # Its lack is named before the model is loaded.
    (output := job.scratch / "hub").mkdir()
    (output / "trial.json").write_text(json.dumps({"text": TRIAL_TEXTS[0], "messages": TRIAL_CHAT}))
    script = Path(hub.__file__).with_name("causal_script.py")
    run_program(
        "load the model with transformers",
        ["env", "HF_HUB_OFFLINE=1", sys.executable, "-P", script, folder, output, target.name],
        job.scratch,
    )
    model = ModelFile(target, output / f"model{target.suffix}")
    if target is GGUF:
        programs.convert(folder, model.path, job)
    (output / "tokenizer").rename(output / EXTRA_ASSETS)
    if checks_answers:
        _check_against_the_library(model, job)
    return model


def _check_against_the_library(model: ModelFile, job: Job) -> None:
    trial, expected = (
        json.loads((model.path.parent / "trial.json").read_bytes()),
        np.load(model.path.parent / "trial.npy"),
    )
    tokens, half = trial["tokens"], len(trial["tokens"]) // 2
    with open_language_model(model, job) as opened:
        tokenizer = original_tokenizer(model, opened)
        is_dated = "strftime_now" in (tokenizer.template or "")
        if tokenizer.encode(trial["text"]) != tokens or (
            trial["chat"] and not is_dated and tokenizer.chat(TRIAL_CHAT) != trial["chat"]
        ):
            raise InputError("transformers prepares this model's text in a way that is not supported")
        opened.prepare(STEP_TOKENS)
        parts = ((tokens[:half], 0), (tokens[half:], half))  # The second part needs the keys and values of the first.
        actual = np.concatenate([opened.read(part, [True] * len(part), position).copy() for part, position in parts])
    divergence = (
        compare_logits(expected, actual, np.array(tokens))[0].mean() if actual.shape == expected.shape else np.inf
    )
    if not divergence <= _LARGEST_DIVERGENCE_OF_AN_EXPORT:
        raise InputError(
            f"the export does not answer as transformers does: their KL divergence is {divergence:.2g} nats a token. "
            f"If that is expected of this model, add {option('ignore', 'different_answers')}"
        )
