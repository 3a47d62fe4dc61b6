"""Shortcuts from arrays and checkpoints to graphs, and from graphs to the interpreter's logits."""

import numpy as np

from lmcast.api import manifest_of
from lmcast.compiler.lowering import float_model, lower
from lmcast.compiler.options import read_options
from lmcast.families.opening import open_source
from lmcast.formats import F32, Stored
from lmcast.ir.interpreter import empty_state, interpret
from lmcast.ir.leaves import BlockTable, Constant, Input, LongRopeMode
from lmcast.ir.recurrent import first_slot
from lmcast.ir.tensor import Rows, Type
from lmcast.reports.plan import Report


def constant(name, values, format=F32):
    """Return a constant tensor with these values."""
    values = np.asarray(values, np.float32)
    return Constant(name, Type(values.shape, format), Stored.of(values))()


def rows(name, *inner, format=F32):
    """Return an input whose rows each have the shape `inner`."""
    return Input(name, Type((Rows.ALL, *inner), format))()


def lowered(folder, **options):
    """Return a checkpoint's graph of a step after all the passes, by default in float32."""
    options = read_options({"quant": "f32", "batch": 1, **options})
    return lower(open_source(folder, base=options.base), options).graphs["step"]


def constants_of(source, mmproj=None):
    """Return the values of every constant in a model's graphs, by name."""
    graphs = float_model(open_source(source, mmproj), read_options({})).graphs.values()
    return {name: op.stored.read() for graph in graphs for name, op in graph.constants.items()}


def planned(model, **options):
    """Return the report that `lmcast plan` would give for a model."""
    return Report(manifest_of(model, options), bandwidth=1e9)


def interpreted_logits(graph, ids, chunk=None, wanted=None, adapter=0):
    """Run one sequence through the interpreter, in chunks, and return its logits.

    `wanted` lists the rows of each chunk that get logits. By default all do.
    """
    state, chunk, results = empty_state(graph), chunk or len(ids), []
    leaves = [tensor.op for tensor in graph.tensors]
    for op in (op for op in leaves if isinstance(op, BlockTable)):
        row = first_slot(op.kind, op.blocks)
        state[op.name] = (row if op.kind == "recurrent" else row[::-1])[None]
    is_long = any(isinstance(op, LongRopeMode) and len(ids) > op.length for op in leaves)
    for start in range(0, len(ids), chunk):
        tokens = np.array(ids[start : start + chunk])
        inputs = {
            "tokens": tokens,
            "positions": start + np.arange(len(tokens)),
            "slots": np.zeros(len(tokens), int),
            "wanted": np.arange(len(tokens)) if wanted is None else np.array(wanted),
            "given": np.zeros(len(tokens), int),
            "embeddings": np.full(
                (len(tokens), graph.marks["embedding"].width), np.nan, np.float32
            ),
            "long_rope": np.full(len(tokens), int(is_long)),
        }
        for column, like in {"adapters": "tokens", "wanted_adapters": "wanted"}.items():
            inputs[column] = np.full(len(inputs[like]), adapter)
        results.append(interpret(graph, state | inputs)["logits"])
    return np.concatenate(results)
