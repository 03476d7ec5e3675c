"""A tokenizer and tiny ONNX models of text, and the bare runtime's answers to texts."""

import json

import numpy as np
import onnxruntime
from onnx import helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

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


TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def tagged_sentences(count, seed=0):
    """Each word has one tag, which `tagger` knows. A word such as "w4x" has two pieces."""
    random = np.random.default_rng(seed)
    numbers = [random.integers(40, size=random.integers(3, 12)).tolist() for _ in range(count)]
    words = [[f"w{number}" + "x" * (number % 4 == 0) for number in row] for row in numbers]
    return words, [[TAGS[number % 10 * (number % 10 < 5)] for number in row] for row in numbers]


def tagger(folder):
    """Return a model, its tokenizer and its list of tags. It calls a later piece B-LOC, and gets "w1" wrong."""
    vocabulary = [*(f"w{number}" for number in range(40)), "##x", "[UNK]", "[PAD]", "[CLS]"]
    made = Tokenizer(models.WordPiece({word: number for number, word in enumerate(vocabulary)}, unk_token="[UNK]"))
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 43)])
    made.save(str(folder / "pieces.json"))
    (folder / "tags.txt").write_text("\n".join(TAGS))
    answers = [number % 10 * (number % 10 < 5) for number in range(40)] + [3, 0, 1, 1]
    answers[1] = 3
    random = np.random.default_rng(0)
    weights = np.linalg.qr(random.normal(size=(64, 5)))[0].astype("f")
    table = (random.normal(5 * np.eye(5)[answers], 0.1) @ weights.T).astype("f")
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["vectors"]),
        helper.make_node("Tanh", ["vectors"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "w"], ["logits"]),
    ]
    inputs = [value(name, "n", "tokens", dtype="int64") for name in ("input_ids", "attention_mask")]
    model = save(
        folder / "tagger.onnx", nodes, inputs, [value("logits", "n", "tokens", 5)], {"table": table, "w": weights}
    )
    return {"model": model, "tokenizer": folder / "pieces.json", "classes": folder / "tags.txt"}


def write_conll(path, words, tags, line="{word} {tag}"):
    rows = (enumerate(zip(*sentence, strict=True), 1) for sentence in zip(words, tags, strict=True))
    lines = ("".join(line.format(place=place, word=word, tag=tag) + "\n" for place, (word, tag) in row) for row in rows)
    path.write_text("\n".join(lines))
    return path


def write_search_data(folder, queries, documents, grades):
    """`grades` has a dict for each query, by the documents' numbers."""
    (folder / "qrels").mkdir(parents=True)
    for name, texts in (("queries", queries), ("corpus", documents)):
        rows = ({"_id": str(number), "text": text, "topic": number % 2} for number, text in enumerate(texts))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rows = (f"{query}\t{document}\t{grade}\n" for query, own in enumerate(grades) for document, grade in own.items())
    (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows))
    return folder
