"""A tiny causal model with a real tokenizer, text that it has learned, and faults to plant in its .gguf."""

import functools
import json
import random
import shutil
import struct
from pathlib import Path

import pytest

from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.base.settings import Settings
from airflow_plugin.core.base.tools import LLAMA_CPP, tool_program
from tests.support.running import Quantgate

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""llama.cpp's converter takes only a tokenizer that it knows."""
_WORDS = ["The cat|A dog|My friend|Our teacher", "sees|likes|finds|paints", "3|12|250|4096", "apples|boats|green trees"]


def sentences(seed, count=3):
    choose = random.Random(seed).choice
    return " ".join(" ".join(choose(part.split("|")) for part in _WORDS) + "." for _ in range(count))


def chat(seed):
    return [{"role": "user", "content": f"Tell story {seed}."}, {"role": "assistant", "content": sentences(seed)}]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class TinyModel:
    def __init__(self, folder):
        try:
            self.tool = tool_program(Settings.load().tools, LLAMA_CPP, "python").parents[1]
        except QuantgateError as error:
            pytest.skip(str(error))
        self.quantgate, self.folder = Quantgate(folder), folder / "model"
        self.chats = write_rows(folder / "chats.jsonl", ({"messages": chat(n), "odd": n % 2} for n in range(30)))
        self.sign_of_its_code = folder / "ran"
        self._train()

    def _train(self):
        import torch
        import transformers
        from huggingface_hub import hf_hub_download

        torch.manual_seed(0)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
        ends = {"bos_token_id": self.tokenizer.bos_token_id, "eos_token_id": self.tokenizer.eos_token_id}
        config = transformers.LlamaConfig(vocab_size=len(self.tokenizer), tie_word_embeddings=True, **sizes, **ends)
        self.model = transformers.LlamaForCausalLM(config)
        optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        for step in range(40):
            tokens = torch.tensor(
                [self.tokenizer.encode(self.tokenizer.apply_chat_template(chat(-step), tokenize=False))]
            )
            self.model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        self.model.eval().save_pretrained(self.folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(TOKENIZER, name), self.folder / name)
        (self.folder / "own.py").write_text(f"open({str(self.sign_of_its_code)!r}, 'w')")
        settings = json.loads((self.folder / "config.json").read_text()) | {"auto_map": {"AutoConfig": "own.Config"}}
        (self.folder / "config.json").write_text(json.dumps(settings))

    @functools.cached_property
    def export(self):
        return self.quantgate.export(model=self.folder, format="native")

    @property
    def gguf(self):
        return Path(self.export.uri, "1/model.gguf")

    @functools.cache  # noqa: B019
    def quantized(self, mode):
        return Path(self.quantgate.quantize(model=self.export, mode=mode).uri, "1/model.gguf")


def _after(content, key):
    """Where the value of that key begins: after the key, and the four bytes of its type."""
    return content.index(key) + len(key) + 4


def with_a_doubled_start(content):
    """The template grows by a whole unit of the file's alignment."""
    place, added = _after(content, b"tokenizer.chat_template"), b"{{ bos_token".ljust(30) + b"}}"
    (length,) = struct.unpack_from("<Q", content, place)
    return content[:place] + struct.pack("<Q", length + len(added)) + added + content[place + 8 :]


def _with_value(key, value):
    return lambda content: content[: (place := _after(content, key))] + value + content[place + len(value) :]


FAULTS = {
    "a doubled start token": ("different_start_token", with_a_doubled_start),
    "an added start token": ("different_start_token", _with_value(b"tokenizer.ggml.add_bos_token", b"\1")),
    "another end token": ("different_end_token", _with_value(b"tokenizer.ggml.eos_token_id", struct.pack("<I", 99))),
    "another pre-tokenizer": ("different_tokenizer", _with_value(b"tokenizer.ggml.pre", b"\6" + bytes(7) + b"llama3")),
    "a lost template": (
        "different_chat_template",
        lambda content: content.replace(b".chat_template", b".lost_template"),
    ),
    "a changed template": (
        "different_chat_template",
        lambda content: content.replace(b"a helpful AI", b"a hopeful AI"),
    ),
}
