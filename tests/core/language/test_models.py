import copy
import math
from pathlib import Path

import psutil
import pytest

from tests.support.language import FAULTS, chat, sentences, write_rows
from tests.support.running import refused, stored

pytestmark = pytest.mark.slow
TASK = {"task": "language_model"}


def evaluate(quantgate, reference, candidate, dataset, **options):
    return quantgate.evaluate(reference=reference, candidate=candidate, dataset=dataset, **TASK, **options)


def by_transformers(tiny, other, seeds):
    """The assistant's tokens and its end token, which the line break after the turn follows."""
    import torch

    surprise = divergence = agreeing = count = 0
    for messages in map(chat, seeds):
        prompt, whole = (
            tiny.tokenizer.encode(tiny.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=asks))
            for turns, asks in ((messages[:1], True), (messages, False))
        )
        with torch.no_grad():
            own, others = (
                model(torch.tensor([whole])).logits[0, len(prompt) - 1 : -2].double().log_softmax(-1)
                for model in (tiny.model, other)
            )
        surprise += torch.nn.functional.nll_loss(own, torch.tensor(whole[len(prompt) : -1]), reduction="sum").item()
        divergence += torch.nn.functional.kl_div(others, own, log_target=True, reduction="sum").item()
        agreeing, count = agreeing + (own.argmax(1) == others.argmax(1)).sum().item(), count + len(own)
    return count, math.exp(surprise / count), divergence / count, agreeing / count


def test_the_figures_are_those_of_transformers_on_the_assistants_tokens(tiny, monkeypatch):
    monkeypatch.syspath_prepend(tiny.tool / "source/vendor/llama.cpp/gguf-py")
    import gguf

    candidate, before = tiny.quantized("Q4_0"), psutil.Process().children()
    summary = evaluate(tiny.quantgate, tiny.export, candidate, tiny.chats).summary
    assert psutil.Process().children() == before
    unpacked = copy.deepcopy(tiny.model)
    for name, weights in (
        (name, each.detach().numpy()) for name, each in unpacked.named_parameters() if each.ndim == 2
    ):
        kind = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else "Q4_0"]
        weights[:] = gguf.dequantize(gguf.quantize(weights.astype("f2").astype("f4"), kind), kind)
    count, perplexity, divergence, agreement = by_transformers(tiny, unpacked, range(30))
    metrics = summary["metrics"]
    assert (summary["count"], summary["tokens"]) == (30, count)
    assert metrics["perplexity"]["reference"] == pytest.approx(perplexity, rel=2e-3)
    assert metrics["kl_divergence"]["candidate"] == pytest.approx(divergence, rel=0.1)  # It rounds activations too.
    assert metrics["top_token_agreement"]["candidate"] == pytest.approx(agreement, abs=0.03)


def test_a_model_against_itself_differs_by_exactly_nothing(tiny):
    metrics = evaluate(tiny.quantgate, tiny.export, tiny.gguf, tiny.chats).summary["metrics"]
    assert (metrics["kl_divergence"]["candidate"], metrics["top_token_agreement"]["candidate"]) == (0, 1)
    assert metrics["perplexity"]["candidate"] == metrics["perplexity"]["reference"]


def test_one_command_gives_the_file_and_a_report_in_which_text_stays_text(tiny, tmp_path):
    rows = [{"messages": chat(n), "odd": n % 2} for n in range(40)]
    for row in rows:
        row["messages"][0]["content"] += " <script>"
    outputs = ["--output", tmp_path / "small.gguf", "--output", tmp_path / "report.html"]
    data = ["--dataset", write_rows(tmp_path / "chats.jsonl", rows), "--slice-by", "odd"]
    status, printed = tiny.quantgate.main("check", "--model", tiny.folder, *data, *outputs)
    assert status == 0, printed
    assert (tmp_path / "small.gguf").read_bytes() == tiny.quantized("Q8_0").read_bytes()
    assert "Tell story" not in (tmp_path / "report.html").read_text()  # That copy is for passing on.
    page = Path(printed.split()[-1], "report.html").read_text()
    for words in ("Passages that changed most", "How each model goes on", "8 Q8_0, 3 F32", "odd", "1 to 64"):
        assert words in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


@pytest.mark.parametrize("fault", FAULTS)
def test_a_candidate_that_reads_text_otherwise_fails_although_its_weights_are_good(tiny, tmp_path, fault):
    code, plant = FAULTS[fault]
    (tmp_path / "faulty.gguf").write_bytes(plant(tiny.quantized("Q8_0").read_bytes()))
    few = write_rows(tmp_path / "few.jsonl", ({"messages": chat(seed)} for seed in range(2)))
    verdict = tiny.quantgate.gate(
        evaluation=evaluate(tiny.quantgate, tiny.export, tmp_path / "faulty.gguf", few)
    ).summary
    assert verdict["verdict"] == "fail"
    assert [check["name"] for check in verdict["checks"] if check["status"] == "fail"] == [code]
    assert "for the reference" in verdict["reason"] or "it has none" in verdict["reason"]


def test_text_that_made_the_importance_matrix_does_not_judge(tiny, tmp_path):
    seen = write_rows(tmp_path / "seen.jsonl", ({"messages": chat(seed)} for seed in range(20)))
    candidate = tiny.quantgate.quantize(model=tiny.export, mode="Q4_0", calibration=seen)
    assert Path(candidate.uri, "1/model.gguf").read_bytes() != tiny.quantized("Q4_0").read_bytes()
    assert evaluate(tiny.quantgate, tiny.export, candidate, tiny.chats).summary["judged"] == 10
    with refused("calibrated or tuned on all of its text"):
        evaluate(tiny.quantgate, tiny.export, candidate, seen)


def test_a_long_text_is_read_in_windows_and_sliced_by_position(tiny, tmp_path):
    (text := tmp_path / "long.txt").write_text("\n".join(sentences(seed) for seed in range(40)))
    count = len(tiny.tokenizer.encode(text.read_text()))
    result = evaluate(tiny.quantgate, tiny.export, tiny.quantized("Q4_0"), text, max_tokens=300, slice_by="position")
    assert result.summary["tokens"] == count - math.ceil(count / 300)
    slices = [found["scope"]["value"] for found in stored(result, "evaluation.json")["measurements"][3:]]
    assert slices == ["1 to 64", "65 to 256", "257 to 1,024"]


def test_an_onnx_is_made_in_8_or_4_bits_and_compared_with_either_format(tiny):
    quantgate, divergences = tiny.quantgate, {}
    export = quantgate.export(model=tiny.folder, format="onnx")
    for mode, bits in (("int8", 8), ("int4", 4)):
        candidate = quantgate.quantize(model=export, mode=mode)
        assert bits < candidate.summary["bits_per_weight"] < bits + 1.5
        result = evaluate(quantgate, tiny.export, candidate, tiny.chats)
        assert not result.summary["findings"]
        divergences[mode] = result.summary["metrics"]["kl_divergence"]["candidate"]
    assert 0 < 3 * divergences["int8"] < divergences["int4"] < 0.1


def test_a_repair_raises_single_tensors_and_stays_smaller_than_the_next_type(tiny, tmp_path):
    def divergence(model):
        return evaluate(tiny.quantgate, tiny.export, model, tiny.chats).summary["metrics"]["kl_divergence"]["candidate"]

    budget = 0.8 * divergence(tiny.quantized("Q4_0"))
    values = {"model": tiny.export, "dataset": tiny.chats, "mode": "Q4_0", "max_drop": {"kl_divergence": budget}}
    summary = tiny.quantgate.repair(**values, **TASK, output=tmp_path / "repaired.gguf").summary
    wider = summary["recipe"]["wider_tensors"]
    assert summary["repaired"]
    assert 0 < len(wider) < 7
    assert summary["tensor_types"]["Q8_0"] == len(wider) + 1  # llama.cpp keeps the narrow embeddings in Q8_0.
    assert summary["size_bytes"] < min(
        trial["size_bytes"] for trial in summary["tried"][1:] if not trial["recipe"]["wider_tensors"]
    )
    assert divergence(tmp_path / "repaired.gguf") < budget


def test_a_damaged_file_and_a_mode_for_other_models_are_named(tiny, tmp_path):
    for length in (20, 2_000_000):
        (cut := tmp_path / "cut.gguf").write_bytes(tiny.gguf.read_bytes()[:length])
        with refused():
            evaluate(tiny.quantgate, tiny.export, cut, tiny.chats)
    with refused("mode is int16", "Q4_K_M"):
        tiny.quantgate.quantize(model=tiny.export, mode="int16")
    with refused("quantised already"):
        tiny.quantgate.quantize(model=tiny.quantized("Q8_0"), mode="Q4_0")


def test_an_export_runs_no_code_of_the_models_and_keeps_the_rules_of_its_tokenizer(tiny, tmp_path):
    """transformers drops the rule that parts digits from the spaces before them, which llama.cpp keeps."""
    data = write_rows(tmp_path / "digits.jsonl", [{"text": "It takes  2/5 of that."}])
    assert not evaluate(tiny.quantgate, tiny.export, tiny.gguf, data).summary["findings"]
    assert not tiny.sign_of_its_code.exists()
