"""Chains the pieces of `lmcast export --format onnx --split layers` in ONNX Runtime.

    python examples/chain_onnx.py FOLDER TOKEN...

It prints the ids of twenty more tokens. It runs the pieces for one row of a model whose layers all
attend to the whole sequence, and keeps their KV cache itself. See docs/sources.md.
"""

import json
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime as ort


class Chain:
    """One sequence, which grows by a token at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.length = folder, 0
        self.layers = len(list(folder.glob("layer*_pre_1.onnx")))
        self.lengths = sorted(int(p.stem.split("_")[2]) for p in folder.glob("attention_1_*.onnx"))
        self.caches: dict[str, np.ndarray] = {}

    def step(self, token: int) -> np.ndarray:
        """Add a token, and return the logits of the next one."""
        length = next(n for n in self.lengths if n > self.length)
        integers = {"tokens": token, "positions": self.length, "wanted": 0, "given": 0}
        values = {name: np.array([value], np.int32) for name, value in integers.items()}
        values["mask"] = np.where(np.arange(length) > self.length, np.float32(-1e30), 0)[None]
        for layer in range(self.layers):
            self._run(f"layer{layer}_pre_1", 0, values)
            values |= {name: rows[:length] for name, rows in self.caches.items()}
            self._run(f"attention_1_{length}", layer, values)
            self._run(f"layer{layer}_post_1", 0, values)
        self.length += 1
        return np.asarray(values["logits"][0])

    def _run(self, name: str, use: int, values: dict[str, np.ndarray]) -> None:
        """Run a piece. Its JSON file names the tensor behind each input and output, in each use."""
        session, uses = _loaded(self.folder / name)
        tensors, given = uses[use], {}
        for each in session.get_inputs():  # only an image's row has `embeddings`
            found = values.get(tensors[each.name], np.zeros(each.shape, np.float32))
            given[each.name] = found.reshape(each.shape)
        for each, result in zip(session.get_outputs(), session.run(None, given), strict=True):
            if each.name.endswith(".new"):
                empty = np.zeros((self.lengths[-1], *result.shape[1:]), np.float32)
                self.caches.setdefault(tensors[each.name], empty)[self.length] = result[0]
            else:
                values[tensors[each.name]] = result


@cache
def _loaded(stem: Path) -> tuple[ort.InferenceSession, list[dict[str, str]]]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # or else each of the many sessions would have a pool
    return ort.InferenceSession(f"{stem}.onnx", options), json.loads(
        Path(f"{stem}.json").read_text()
    )


def generate(folder: Path, prompt: list[int], count: int) -> list[int]:
    """Return the tokens that greedily follow a prompt."""
    chain, tokens = Chain(folder), list(prompt)
    for token in prompt[:-1]:
        chain.step(token)
    for _ in range(count):
        tokens.append(int(chain.step(tokens[-1]).argmax()))
    return tokens[len(prompt) :]


if __name__ == "__main__":
    print(*generate(Path(sys.argv[1]), list(map(int, sys.argv[2:])), 20))
