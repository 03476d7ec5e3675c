"""A tokenizer and tiny ONNX models of text, and the bare runtime's answers to texts."""

import numpy as np
import onnxruntime
from onnx import helper
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.onnx_models import save, value

WORDS = ["[UNK]", "[PAD]", "café", *(f"w{number}" for number in range(61))]


def tokenizer(path):
    made = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.save(str(path))
    return path


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[2:], random.integers(4, 20))) for _ in range(count)]


def text_model(path, gives_tokens=False, length="tokens"):
    """A classifier by the sum over its tokens, or an embedder. The padding's own vector is far out."""
    random = np.random.default_rng(0)
    table, weights = (
        random.normal(size=(len(WORDS), 32)).astype("f"),
        random.normal(size=(32, 16 if gives_tokens else 3)),
    )
    table[1] *= 40
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["vectors"]),
        helper.make_node("MatMul", ["vectors", "w"], ["last_hidden_state"]),
    ]
    output = value("last_hidden_state", "n", length, 16)
    if not gives_tokens:
        output = value("logits", "n", 3)
        nodes += [
            helper.make_node("Cast", ["attention_mask"], ["mask"], to=1),
            helper.make_node("Einsum", ["last_hidden_state", "mask"], ["logits"], equation="ntc,nt->nc"),
        ]
    inputs = [value(name, "n", length, dtype="int64") for name in ("input_ids", "attention_mask")]
    return save(path, nodes, inputs, [output], {"table": table, "w": weights.astype("f")})


def bare_answers(model, texts, batch_size=1, length=None):
    """Each text's answer, from batches that are padded as a serving program would pad them."""
    session, answers = onnxruntime.InferenceSession(model), []
    for start in range(0, len(texts), batch_size):
        rows = [[WORDS.index(word) for word in text.split()] for text in texts[start : start + batch_size]]
        ids = np.array([row + [1] * ((length or max(map(len, rows))) - len(row)) for row in rows])
        answers += list(session.run(None, {"input_ids": ids, "attention_mask": (ids != 1).astype("i8")})[0])
    return answers


def write_table(path, texts, labels, heading="sentence\tlabel\n"):
    path.write_text(heading + "".join(f"{text}\t{label}\n" for text, label in zip(texts, labels, strict=True)))
    return path
