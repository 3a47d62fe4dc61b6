"""The embedding and each layer's result for a prompt, read from scratch between launches."""

import numpy as np

from lmcast.formats import Array
from lmcast.runtime.prompts import Prompt
from lmcast.runtime.runner import Runner


def layer_results(runner: Runner, prompt: Prompt) -> list[Array]:
    """Float32 [tokens, width] for each of the manifest's `layers`. Nothing else may be running."""
    session, manifest = runner.engine.session, runner.manifest
    chunks: list[list[Array]] = [[] for _ in manifest.layers]

    def run_in_parts(program: int, rows: int, wanted: int) -> int:
        first = 0
        for layer, found in zip(manifest.layers, chunks, strict=True):
            if status := session.run_part(program, rows, wanted, first, layer.launch + 1):
                return int(status)
            found.append(session.view(layer.tensor, program)[:rows].copy())
            first = layer.launch + 1
        return int(session.run_part(program, rows, wanted, first, len(manifest.launches)))

    runner.engine.run = run_in_parts
    try:
        runner.logits(prompt)
    finally:
        runner.engine.run = session.run
    return [np.concatenate(found) for found in chunks]
