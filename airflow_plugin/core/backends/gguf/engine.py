"""llama.cpp's library, by its Python bindings. A worker runs this engine in the tool's own environment."""

import ctypes
import mmap
import os
import sys
from typing import Any

import llama_cpp
import numpy as np

_ERROR = 4
_errors: list[str] = []


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR:
        _errors.append(text.decode(errors="replace").strip())
        print(_errors[-1], file=sys.stderr)


class LlamaCppEngine:
    def __init__(self, _content: bytes, settings: dict[str, Any]) -> None:
        self._settings, self._context = settings, None
        llama_cpp.llama_log_set(_keep_errors, None)
        llama_cpp.llama_backend_init()
        options = llama_cpp.llama_model_default_params()
        options.vocab_only = settings["only_describes"]
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(settings["path"]), options)
        if not self._model:
            raise ValueError(f"the model cannot be loaded: {_errors[0] if _errors else 'it may be damaged'}")
        self._vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        self._size = llama_cpp.llama_vocab_n_tokens(self._vocabulary)

    def facts(self) -> dict[str, Any]:
        vocabulary, template = self._vocabulary, llama_cpp.llama_model_chat_template(self._model, None)
        return {
            "vocabulary_size": self._size,
            "context_length": llama_cpp.llama_model_n_ctx_train(self._model),
            "template": template.decode(errors="replace") if template else None,
            "start": llama_cpp.llama_vocab_bos(vocabulary),
            "adds_start": llama_cpp.llama_vocab_get_add_bos(vocabulary),
            "end": llama_cpp.llama_vocab_eos(vocabulary),
            "stops": [token for token in range(self._size) if llama_cpp.llama_vocab_is_eog(vocabulary, token)],
        }

    def tensors(self) -> dict[str, tuple[str, int, int]]:
        """Return each one's type, weights and bytes. The bindings lack these functions, and `gguf` takes seconds."""

        class Options(ctypes.Structure):
            _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))

        ggml = ctypes.CDLL(os.path.join(os.environ["LLAMA_CPP_LIB_PATH"], "libggml-base.so"))
        ggml.gguf_init_from_file.restype = ctypes.c_void_p
        ggml.gguf_get_tensor_name.restype = ggml.ggml_type_name.restype = ctypes.c_char_p
        ggml.gguf_get_tensor_size.restype = ctypes.c_size_t
        file = ctypes.c_void_p(ggml.gguf_init_from_file(os.fsencode(self._settings["path"]), Options(True, None)))
        tensors = {}
        for place in map(ctypes.c_int64, range(ggml.gguf_get_n_tensors(file))):
            kind, size = ggml.gguf_get_tensor_type(file, place), ggml.gguf_get_tensor_size(file, place)
            weights = size // ggml.ggml_type_size(kind) * ggml.ggml_blck_size(kind)
            name = ggml.gguf_get_tensor_name(file, place).decode(errors="replace")
            tensors[name] = ggml.ggml_type_name(kind).decode().upper(), weights, size
        return tensors

    def encode(self, text: str, adds_special: bool) -> list[int]:
        content = text.encode()
        tokens = (llama_cpp.llama_token * (len(content) + 8))()
        count = llama_cpp.llama_tokenize(
            self._vocabulary, content, len(content), tokens, len(tokens), adds_special, True
        )
        return list(tokens[:count])

    def decode(self, tokens: list[int]) -> str:
        piece, content = ctypes.create_string_buffer(1024), b""
        for token in (token for token in tokens if 0 <= token < self._size):
            length = llama_cpp.llama_token_to_piece(self._vocabulary, token, piece, len(piece), 0, True)
            content += piece.raw[:length]
        return content.decode(errors="replace")

    def prepare(self, max_tokens: int, step_tokens: int, threads: int) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = max_tokens, step_tokens, step_tokens
        options.n_threads = options.n_threads_batch = threads
        if not (context := llama_cpp.llama_init_from_model(self._model, options)):
            raise ValueError(f"the model cannot be run: {_errors[0] if _errors else 'it may be too large'}")
        self._context, self._batch = context, llama_cpp.llama_batch_init(step_tokens, 0, 1)
        self._shared = np.frombuffer(mmap.mmap(self._settings["shared_memory"], 0), np.float32)

    def read(self, tokens: list[int], wanted: list[bool], position: int) -> None:
        """Go on from that position, and put the logits after each wanted token into the shared memory."""
        if position == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch = self._batch
        batch.n_tokens = len(tokens)
        for place, token in enumerate(tokens):
            batch.token[place], batch.pos[place], batch.logits[place] = token, position + place, wanted[place]
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
        if status := llama_cpp.llama_decode(self._context, batch):
            raise ValueError(f"the model cannot be run: {_errors[-1] if _errors else f'its status is {status}'}")
        if count := sum(wanted) * self._size:
            self._shared[:count] = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (count,))


open_engine = LlamaCppEngine
