"""Seeded random combinations of the compile options. `LMCAST_DRAWS` asks for more of them."""

import os
from random import Random

import pytest

import lmcast
from tests.adapters import write_adapter
from tests.checkpoints import random_ids, relative_error
from tests.families import FAMILIES
from tests.graphs import interpreted_logits, lowered
from tests.vision import VISION

CHOICES = {
    "quant": ["f32", "f16", "bf16", "int8", "int6", "int5", "int4"],
    "kv": ["f32", "f16", "bf16", "int8"],
    "batch": [1, 2, 5],
    "chunk": [1, 7, 32, 50],
    "split": [None, None, "layers"],
    "shards": [1, 1, 2, 3],
    "device": ["cpu", "cpu", "toy", "onnx", "opencl", "npu"],
}


@pytest.mark.parametrize("seed", range(int(os.getenv("LMCAST_DRAWS", "2"))))
def test_a_draw_of_options_matches_the_interpreter(family, request, tmp_path, seed):
    random, ids = Random(seed), random_ids(90, seed)
    source = family(case := random.choice([*FAMILIES, *VISION]))
    options = {name: random.choice(values) for name, values in CHOICES.items()}
    options |= {"context": 128, "images": 0}
    if adapter := random.choice([None, "a"]):
        modules = r"(?!.*vision).*\.self_attn\.(q|v|o|out)_proj"
        options["lora"] = {adapter: write_adapter(source, tmp_path / "a", target_modules=modules)}
    if options["device"] == "opencl":
        request.getfixturevalue("opencl")
    print(case, options)

    # With float activations on both sides, only the cache's rounding can tip the other way.
    options["activations"] = "float"
    whole = lowered(source, **options | {"split": None, "shards": 1})
    expected = interpreted_logits(whole, ids, chunk=1, adapter=int(bool(adapter)))
    with lmcast.load(lmcast.compile(source, tmp_path / "out", **options), threads=1) as model:
        found = model.logits(ids, adapter=adapter)
        together = model.generate_batch([ids, ids[:40]], max_tokens=1, adapter=[adapter, None])
    allowed = {"f32": 1e-4, "f16": 5e-3, "bf16": 3e-2, "int8": 5e-2}[options["kv"]]
    allowed = max(allowed, 2e-2 * (options["device"] == "npu"))
    assert relative_error(found, expected) < allowed
    assert found[-1, together[0].tokens[0]] >= found[-1].max() - allowed * (
        found.max() - found.min()
    )
