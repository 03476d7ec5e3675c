"""The sentence embedder all-MiniLM-L6-v2 as a plain module, under the names that its published weights have."""

import re
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH, HEADS, TOKENS = 384, 12, 12


def group(**modules):
    return nn.ModuleDict(modules)


def normalised(**modules):
    return group(**modules, LayerNorm=nn.LayerNorm(WIDTH, eps=1e-12))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        heads = group(**{name: nn.Linear(WIDTH, WIDTH) for name in ("query", "key", "value")})
        self.attention = group(self=heads, output=normalised(dense=nn.Linear(WIDTH, WIDTH)))
        self.intermediate = group(dense=nn.Linear(WIDTH, 4 * WIDTH))
        self.output = normalised(dense=nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x, is_word):
        heads = [linear(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for linear in self.attention["self"].values()]
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_word[:, None, None]).transpose(1, 2).flatten(2)
        x = self.attention.output.LayerNorm(x + self.attention.output.dense(mixed))
        return self.output.LayerNorm(x + self.output.dense(nn.functional.gelu(self.intermediate.dense(x))))


class MiniLM(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"word": 30522, "position": 512, "token_type": 2}
        self.embeddings = normalised(**{f"{name}_embeddings": nn.Embedding(n, WIDTH) for name, n in sizes.items()})
        self.encoder = group(layer=nn.ModuleList(Layer() for _ in range(6)))
        weights = load_file(hf_hub_download(NAME, "model.safetensors"))
        self.load_state_dict({name: weights[name] for name in self.state_dict()})

    def forward(self, ids):
        tables, is_word = self.embeddings, ids > 0
        places = tables.position_embeddings.weight[:TOKENS] + tables.token_type_embeddings.weight[0]
        x = tables.LayerNorm(tables.word_embeddings(ids) + places)
        for layer in self.encoder.layer:
            x = layer(x, is_word)
        return nn.functional.normalize((x * is_word[..., None]).sum(dim=1))


def phrases_of_known_words(lines):
    """Return the token ids of each distinct line, without the words that the vocabulary would cut into pieces."""
    words = Path(hf_hub_download(NAME, "vocab.txt")).read_text(encoding="utf-8").split("\n")
    vocabulary = {word: number for number, word in enumerate(words)}
    rows = []
    for line in lines:
        known = [word for word in re.findall("[a-z]+", line.lower()) if word in vocabulary][: TOKENS - 2]
        rows.append([vocabulary[word] for word in ("[CLS]", *known, "[SEP]")] + [0] * (TOKENS - 2 - len(known)))
    return np.unique(rows, axis=0)
