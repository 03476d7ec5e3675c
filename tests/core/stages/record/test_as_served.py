"""A model is recorded as production feeds it, and judged by the worse way where that is not known."""

import numpy as np
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

from airflow_plugin import api
from tests.support.onnx_models import onnx_of
from tests.support.running import in_process, refused
from tests.support.texts import bare_answers, sentences, text_model, tokenizer, write_table

pytestmark = pytest.mark.slow
TEXTS = sentences(600)


@pytest.fixture
def files(quantgate, tmp_path):
    model = text_model(tmp_path / "model.onnx")
    table = write_table(tmp_path / "dev.tsv", TEXTS, np.argmax(bare_answers(model, TEXTS), axis=1))
    return {"model": model, "dataset": table, "tokenizer": tokenizer(tmp_path / "tokenizer.json")}


@pytest.fixture
def dynamic(quantgate, files):
    path = quantgate.folder / "dynamic.onnx"
    quantize_dynamic(files["model"], path, op_types_to_quantize=["MatMul"], weight_type=QuantType.QUInt8)
    return path


def check(quantgate, **options):
    with in_process():
        return api.check(store=quantgate.root, **options)


@pytest.mark.parametrize(("batch_size", "padding"), [(None, None), (32, None), (7, "longest"), (1, 24), (32, 24)])
def test_the_stated_batches_give_the_bare_runtimes_bits_also_in_shards(quantgate, files, dynamic, batch_size, padding):
    dataset = quantgate.dataset(source=files["dataset"], tokenizer=files["tokenizer"])
    values = {"model": dynamic, "dataset": dataset, "batch_size": batch_size, "padding": padding}
    expected = bare_answers(dynamic, TEXTS, batch_size or 1, padding if padding == 24 else None)
    np.testing.assert_array_equal(quantgate.arrays("record", **values)["logits"], expected)
    shards = [quantgate.record(**values, shard_count=3, shard_index=index) for index in range(3)]
    np.testing.assert_array_equal(quantgate.arrays("join", shards=shards)["logits"], expected)


def test_new_samples_in_front_change_every_batch_so_none_is_taken_over(quantgate, files, dynamic, tmp_path):
    for texts in (TEXTS[5:], TEXTS):
        (tmp_path / "texts.txt").write_text("\n".join(texts))
        dataset = quantgate.dataset(source=tmp_path / "texts.txt", tokenizer=files["tokenizer"])
        actual = quantgate.arrays("record", model=dynamic, dataset=dataset, batch_size=32)["logits"]
        np.testing.assert_array_equal(actual, bare_answers(dynamic, texts, 32))


def test_the_worse_run_decides_unless_the_batch_is_stated(quantgate, files, dynamic):
    labels = np.argmax(bare_answers(files["model"], TEXTS), axis=1)
    alone, batched = (np.mean(np.argmax(bare_answers(dynamic, TEXTS, size), axis=1) == labels) for size in (1, 32))
    assert batched < alone - 0.03
    options = {**files, "candidate": dynamic, "max_accuracy_drop": "3%", "ignore": "barely_quantized"}
    unstated, stated = (check(quantgate, **options, batch_size=size) for size in (None, 1))
    assert (unstated.verdict, unstated.candidate_value) == ("fail", pytest.approx(batched))
    assert "in batches of 32, padded to the longest text (one sample at a time: pass" in unstated.reason
    assert (stated.verdict, stated.candidate_value) == ("pass", pytest.approx(alone))
    assert "It was judged one sample at a time." in stated.reason
    assert check(quantgate, **options, padding="longest").candidate_value == pytest.approx(batched)


def test_padding_that_is_too_short_or_has_no_texts_is_refused(quantgate, files):
    with refused("padding is 8, but a text has", "max_tokens"):
        check(quantgate, **files, mode="dynamic", padding=8)
    with refused("padding is for texts"):
        data = quantgate.npz(input_ids=np.ones((4, 3), int), mask=np.ones((4, 3), int))
        quantgate.record(model=files["model"], dataset=data, input_map="attention_mask=mask", padding="longest")


@pytest.mark.parametrize(
    ("pooling", "by_hand"), [("mean", np.mean), ("max", np.max), ("cls", lambda rows, axis: rows[0])]
)
def test_token_vectors_are_pooled_without_their_padding(quantgate, files, tmp_path, pooling, by_hand):
    model = text_model(tmp_path / "embedder.onnx", gives_tokens=True)
    dataset = quantgate.dataset(source=files["dataset"], tokenizer=files["tokenizer"])
    actual = quantgate.arrays("record", model=model, dataset=dataset, pooling=pooling, batch_size=32)
    expected = [by_hand(vectors, axis=0) for vectors in bare_answers(model, TEXTS)]
    np.testing.assert_allclose(actual["last_hidden_state"], expected, atol=1e-4)


def test_an_embedder_of_tokens_is_judged_once_its_pooling_is_known(quantgate, files, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    options = files | {"model": text_model(tmp_path / "embedder.onnx", gives_tokens=True), "mode": "dynamic"}
    options["dataset"] = tmp_path / "texts.txt"
    with refused("one for each token", 'pooling="mean"'):
        check(quantgate, **options)
    result = check(quantgate, **options, pooling="mean", batch_size=1, requests=100)

    def neighbours(model):
        vectors = np.array([rows.mean(axis=0) for rows in bare_answers(model, TEXTS)], float)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return map(set, np.argsort(-vectors @ vectors.T, axis=1)[:, 1:11])

    pairs = zip(neighbours(options["model"]), neighbours(onnx_of(quantgate.store.open(result.model))), strict=True)
    same = result.summary["metrics"]["same_neighbours"]["candidate"]
    assert same == pytest.approx(np.mean([len(one & other) / 10 for one, other in pairs]), abs=1e-3)
    assert (result.metric, result.summary["setup"]["pooling"]) == ("neighbour_recall", "mean")
