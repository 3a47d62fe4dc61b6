"""Models with a config's shape and random weights, which take no disk and little memory."""

import contextlib
import json
import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lmcast.compiler.inputs import Inputs
from lmcast.compiler.libraries import Libraries
from lmcast.compiler.options import read_options
from lmcast.compiler.pipeline import compile_bundle
from lmcast.families.opening import open_outline
from lmcast.formats import Stored
from lmcast.plan.slabs import Slab
from lmcast.runtime.calibration_text import sample
from lmcast.sources import Checkpoint


def random_checkpoint(path: Path) -> Checkpoint:
    """Return a checkpoint for a config, whose tensors are views of one random array."""
    import torch
    import transformers

    from tests.checkpoints import model_class

    fields = json.loads(path.read_text())
    config = transformers.AutoConfig.for_model(fields.pop("model_type").replace("-", "_"), **fields)
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    pool = np.random.default_rng(0).standard_normal(1 << 24, np.float32) * np.float32(0.02)

    def stored(shape: tuple[int, ...], first: int) -> Stored:
        if not shape:
            return Stored.of(pool[first])
        rows = sliding_window_view(pool[first:], math.prod(shape[1:]))[: shape[0]]
        return Stored(shape, lambda picked: rows[picked].reshape(-1, *shape[1:]))

    named = model.state_dict(keep_vars=True)
    distinct = {id(p): (name, p) for name, p in reversed(named.items())}.values()
    tensors = {name: stored(tuple(p.shape), i) for i, (name, p) in enumerate(distinct)}
    return replace(open_outline(path), open_tensors=lambda: tensors)


@contextlib.contextmanager
def with_layers(path: Path, count: int) -> Iterator[Path]:
    """Yield a copy of a config with `count` layers, in the same pattern of kinds."""
    config = json.loads(path.read_text())
    text = config.get("text_config", config)
    text["num_hidden_layers"] = count
    if kinds := text.get("layer_types"):
        text["layer_types"] = [kinds[index % len(kinds)] for index in range(count)]
    for name in ("cross_attention_layers", "full_attn_idxs"):
        text |= {name: [index for index in text[name] if index < count]} if text.get(name) else {}
    if per_layer := text.get("per_layer_config"):
        text["per_layer_config"] = {
            index: v for index, v in per_layer.items() if int(index) < count
        }
    with tempfile.TemporaryDirectory() as folder:
        (changed := Path(folder, "config.json")).write_text(json.dumps(config))
        yield changed


def compile_for_timing(config: Path, bundle: Path, **options: object) -> Path:
    """Compile a config with random weights quickly, into a bundle that is only fit for timing."""
    with only_fit_for_timing():
        inputs = Inputs(random_checkpoint(config), {})
        compile_bundle(inputs, bundle, read_options(options), False, sample)
    return bundle


@contextlib.contextmanager
def only_fit_for_timing() -> Iterator[None]:
    """Make a compile within the block quick.

    Speed does not depend on the values, so equal shapes are quantised once, and the kernels are not
    checked.
    """
    encoded, encode = dict[object, np.ndarray](), Slab.encode

    def once(slab: Slab) -> np.ndarray:
        key = slab.tensor.format, slab.tensor.shape[1:], slab.rows.stop - slab.rows.start
        if key not in encoded or len(slab.tensor.shape) == 1:
            encoded[key] = encode(slab)
        return encoded[key]

    with mock.patch.object(Slab, "encode", once), mock.patch.object(Libraries, "_check"):
        yield
