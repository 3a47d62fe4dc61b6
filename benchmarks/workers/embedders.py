"""The workers that embed texts. Each gives vectors of length 1, and imports only its runtime."""

import ctypes
import os

import numpy as np

from benchmarks.workers.protocol import serve


def _normalised(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class Lmcast:
    """A source, compiled with the default options."""

    def __init__(self, path: str, threads: int, longest: int) -> None:
        import lmcast

        self.version, self.size = lmcast.__version__, 0
        self._model = lmcast.load(path, threads=threads, context=longest)

    def embed(self, texts: list[str]) -> np.ndarray:
        return self._model.embed(texts, truncate=True)


class OnnxRuntime:
    """An ONNX file, which takes padded batches of texts that are sorted by length."""

    def __init__(self, path: str, threads: int, longest: int, tokenizer: str, batch: int) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        self.version, self.size, self._batch = onnxruntime.__version__, 0, batch
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(path, options)
        self._tokenizer = Tokenizer.from_file(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(longest)

    def embed(self, texts: list[str]) -> np.ndarray:
        tokens = [found.ids for found in self._tokenizer.encode_batch_fast(texts)]
        order, sums = np.argsort([len(ids) for ids in tokens]), []
        for first in range(0, len(texts), self._batch):
            batch = [tokens[index] for index in order[first : first + self._batch]]
            ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
            mask = (ids > 0).astype(np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            rows = self._session.run(None, inputs)[0]
            sums.append((mask[:, None].astype(np.float32) @ rows)[:, 0])
        return _normalised(np.concatenate(sums)[np.argsort(order)])


class LlamaCpp:
    """A GGUF file. Texts are packed into batches of up to so many `rows`, as its own tool does."""

    def __init__(self, path: str, threads: int, longest: int, rows: int, flash: bool) -> None:
        import llama_cpp as llama
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        llama.llama_backend_init()
        self.version, self.size, self._llama = llama.__version__, 0, llama
        defaults, options = llama.llama_model_default_params(), llama.llama_context_default_params()
        self._model = llama.llama_model_load_from_file(os.fsencode(path), defaults)
        assert self._model, f"llama.cpp cannot load {path}"
        options.n_ctx = options.n_batch = options.n_ubatch = rows
        options.n_threads = options.n_threads_batch = threads
        options.n_seq_max, options.kv_unified, options.embeddings = 64, True, True
        options.flash_attn_type, options.no_perf = int(flash), True
        self._context = llama.llama_init_from_model(self._model, options)
        self._batch, self._rows, self._longest = llama.llama_batch_init(rows, 0, 1), rows, longest

    def embed(self, texts: list[str]) -> np.ndarray:
        vectors, packed = [], []
        for ids in map(self._tokens, texts):
            if sum(map(len, packed)) + len(ids) > self._rows or len(packed) == 64:
                vectors += self._run(packed)
                packed = []
            packed.append(ids)
        return _normalised(np.array(vectors + self._run(packed)))

    def _tokens(self, text: str) -> list[int]:
        data, llama = text.encode(), self._llama
        ids, words = (ctypes.c_int32 * (len(data) + 2))(), llama.llama_model_get_vocab(self._model)
        found = ids[: llama.llama_tokenize(words, data, len(data), ids, len(ids), True, True)]
        return found[:-1][: self._longest - 1] + found[-1:]

    def _run(self, texts: list[list[int]]) -> list[np.ndarray]:
        llama, batch = self._llama, self._batch
        rows = [(n, at, token) for n, ids in enumerate(texts) for at, token in enumerate(ids)]
        batch.n_tokens = len(rows)
        for row, (number, position, token) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, True
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, number
        assert not llama.llama_encode(self._context, batch)
        width = llama.llama_model_n_embd(self._model)
        found = (llama.llama_get_embeddings_seq(self._context, n) for n in range(len(texts)))
        return [np.ctypeslib.as_array(vector, (width,)).copy() for vector in found]


_RUNTIMES = {"lmcast": Lmcast, "ort": OnnxRuntime, "llama": LlamaCpp}

if __name__ == "__main__":
    serve(lambda runtime, **options: _RUNTIMES[runtime](**options))
