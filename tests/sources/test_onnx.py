"""Reading folders from ONNX Runtime GenAI's model builder."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from lmcast import SourceError
from tests.checkpoints import (
    editing_json,
    random_ids,
    reference_logits,
    relative_error,
)
from tests.genai import write_genai
from tests.graphs import constants_of, interpreted_logits, lowered


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    return folder / "source", write_genai(folder / "source", folder / "genai")


@pytest.fixture
def genai(pair, tmp_path):
    return shutil.copytree(pair[1], tmp_path / "genai")


def test_the_values_and_the_rope_of_its_tables_are_kept(pair):
    graph, ids = lowered(pair[1], quant=None, activations="float", kv="f32"), random_ids(200)
    assert graph.constants["lm_head.weight"].type.format.name == "int4g16z-f32"
    assert relative_error(interpreted_logits(graph, ids), reference_logits(pair[0], ids)) < 1e-3


def test_a_family_with_another_mixer_than_attention_is_read(tmp_path):
    source, changes = tmp_path / "source", {"conv_bias": False, "tie_word_embeddings": False}
    folder, ids = write_genai(source, tmp_path / "genai", "lfm2", **changes), random_ids(50)
    graph = lowered(folder, quant=None, activations="float", kv="f32")
    assert relative_error(interpreted_logits(graph, ids), reference_logits(source, ids)) < 1e-3


def first(graph, op):
    return next(node for node in graph.node if node.op_type == op)


def rewire(graph, op, index, to):
    """Make the last `op` node take one of its inputs from the first `to` node."""
    last = [node for node in graph.node if node.op_type == op][-1]
    last.input[index] = first(graph, to).output[0]


def external(graph, key):
    tensor = next(tensor for tensor in graph.initializer if tensor.external_data)
    return next(entry for entry in tensor.external_data if entry.key == key)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda g: setattr(first(g, "Sigmoid"), "op_type", "Relu"), "it has the op Relu"),
        (lambda g: g.node.append(first(g, "Mul")), "5 Mul ops"),
        (
            lambda g: first(g, "GroupQueryAttention").attribute.append(
                helper.make_attribute("softcap", 30.0)
            ),
            "softcap = 30",
        ),
        (
            lambda g: g.initializer.append(numpy_helper.from_array(np.ones(3, "f4"), "extra")),
            "the part that extra plays",
        ),
        (lambda g: rewire(g, "Mul", 1, "Sigmoid"), "layers.1.mlp.down_proj takes"),
        (lambda g: rewire(g, "GroupQueryAttention", 0, "MatMulNBits"), "1.self_attn.o_proj takes"),
        (lambda g: rewire(g, "SkipSimplifiedLayerNormalization", 0, "Gather"), "model.norm takes"),
        (lambda g: first(g, "Sigmoid").input.insert(0, first(g, "Mul").output[0]), "from itself"),
        (lambda g: setattr(external(g, "offset"), "value", str(1 << 50)), "is cut off"),
        (lambda g: setattr(external(g, "length"), "value", "7"), "disagree"),
        (lambda g: setattr(external(g, "location"), "value", "../x"), "not a file beside"),
    ],
)
def test_another_graph_is_refused_with_the_cause(genai, change, cause):
    model = onnx.load(genai / "model.onnx", load_external_data=False)
    change(model.graph)
    (genai / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(SourceError, match=cause):
        lowered(genai)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_cut_off_or_missing_file_is_named(genai, name):
    (genai / name).write_bytes((genai / name).read_bytes()[:3001])
    with pytest.raises(SourceError, match=f"{name} is cut off"):
        lowered(genai)
    (genai / name).unlink()
    with pytest.raises(SourceError, match=f"cannot read .*{name}"):
        lowered(genai)


def test_another_family_is_refused(genai):
    with editing_json(genai / "genai_config.json") as config:
        config["model"]["type"] = "whisper"
    with pytest.raises(SourceError, match="type is 'whisper'"):
        lowered(genai)


def test_an_export_of_our_own_is_refused(genai):
    model = onnx.load(genai / "model.onnx", load_external_data=False)
    model.producer_name = "lmcast"
    (genai / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(SourceError, match="compile the checkpoint that it came from"):
        lowered(genai)


def test_matrices_that_the_builder_took_from_awq_have_other_names(pair, genai):
    model = onnx.load(genai / "model.onnx")
    names = {"_Q4": "qweight", "_scales": "scales", "_zero_points": "qzeros"}

    def renamed(name):
        module, _, part = name.partition(".MatMul.weight")
        return f"{module}.MatMulNBits.{names[part]}" if part and "layers" in name else name

    for tensor in model.graph.initializer:
        tensor.name = renamed(tensor.name)
    for node in model.graph.node:
        node.input[:] = list(map(renamed, node.input))
    onnx.save(model, genai / "model.onnx")
    found, expected = constants_of(genai), constants_of(pair[1])
    assert all(np.array_equal(found[name], expected[name]) for name in expected)
