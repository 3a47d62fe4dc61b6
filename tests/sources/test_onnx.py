"""Folders laid out as ONNX Runtime GenAI's builder lays them out."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from lmcast import SourceError
from tests.checkpoints import (
    editing_json,
    editing_tensors,
    random_ids,
    reference_logits,
    relative_error,
    write_llama,
)
from tests.graphs import interpreted_logits, lowered

GROUP = 16


class Builder:
    """It also rounds the checkpoint's own tensors, so that they are the reference."""

    def __init__(self, tensors):
        self.tensors, self.nodes, self.constants = tensors, [], {}

    def node(self, op, *inputs, **attributes):
        name = f"/{len(self.nodes)}/{op}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, name, values):
        self.constants[name] = values
        return name

    def norm(self, name, source, *inputs):
        op = "Skip" * (len(inputs) - 1) + "SimplifiedLayerNormalization"
        weight = self.constant(f"{name}.weight", self.tensors[f"{source}.weight"])
        return self.node(op, *inputs, weight, epsilon=1e-6)

    def matmul(self, name, x, *sources):
        parts = [self.tensors[f"{source}.weight"] for source in sources]
        count, width = (values := np.concatenate(parts)).shape
        groups = np.pad(values, ((0, 0), (0, -width % (2 * GROUP)))).reshape(count, -1, GROUP)
        scales = np.abs(groups).max(axis=2) / 6.1 + np.float32(1e-9)
        zeros = np.random.default_rng(0).integers(7, 10, scales.shape, np.uint8)
        codes = (np.rint(groups / scales[..., None]) + zeros[..., None]).astype(np.uint8)
        values = ((codes.astype("f4") - zeros[..., None]) * scales[..., None]).reshape(count, -1)
        for part in parts:
            part[:], values = values[: len(part), :width], values[len(part) :]
        used = -(-width // GROUP)
        stored = {
            "Q4": (codes[..., ::2] | codes[..., 1::2] << 4)[:, :used],
            "scales": scales[:, :used],
        }
        stored["zero_points"] = zeros[:, ::2] | zeros[:, 1::2] << 4
        inputs = [self.constant(f"{name}.MatMul.weight_{k}", v) for k, v in stored.items()]
        return self.node("MatMulNBits", x, *inputs, K=width, N=count, bits=4, block_size=GROUP)


def write_genai(source, folder):
    with editing_tensors(source) as tensors:
        b, table = Builder(tensors), "model.embed_tokens.weight"
        angles = np.arange(640)[:, None] * 500 ** (-np.arange(10) / 10) / 3
        rope = [b.constant(f"{f.__name__}_cache", f(angles).astype("f2")) for f in (np.cos, np.sin)]
        x = [b.node("Gather", b.constant(table, tensors[table]), "input_ids")]
        for layer in ("model.layers.0", "model.layers.1"):
            h = b.norm(*[f"{layer}.input_layernorm"] * 2, *x)
            h = b.matmul(
                f"{layer}.attn.qkv_proj", h, *(f"{layer}.self_attn.{p}_proj" for p in "qkv")
            )
            heads = {"num_heads": 6, "kv_num_heads": 2, "do_rotary": 1}
            h = b.node("GroupQueryAttention", h, *[""] * 6, *rope, **heads)
            h = b.matmul(f"{layer}.attn.o_proj", h, f"{layer}.self_attn.o_proj")
            h = b.norm(*[f"{layer}.post_attention_layernorm"] * 2, x[0], h)
            gate, up = (b.matmul(n := f"{layer}.mlp.{p}_proj", h, n) for p in ("gate", "up"))
            y = b.node("Mul", b.node("Mul", gate, b.node("Sigmoid", gate)), up)
            x = [h, b.matmul(f"{layer}.mlp.down_proj", y, f"{layer}.mlp.down_proj")]
        b.matmul(
            "lm_head", b.norm("model.layers.2.final_norm_layernorm", "model.norm", *x), "lm_head"
        )
    constants = [numpy_helper.from_array(values, name) for name, values in b.constants.items()]
    model = helper.make_model(helper.make_graph(b.nodes, "main", [], [], constants))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    decoder = {"filename": "model.onnx", "head_size": 20, "hidden_size": 72, "num_hidden_layers": 2}
    decoder |= {"num_attention_heads": 6, "num_key_value_heads": 2}
    settings = {"type": "llama", "context_length": 640, "vocab_size": 301, "decoder": decoder}
    (folder / "genai_config.json").write_text(json.dumps({"model": settings}))
    return folder


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    source = write_llama(folder / "source", rope_scaling={"rope_type": "linear", "factor": 3.0})
    return source, write_genai(source, folder / "genai")


@pytest.fixture
def genai(pair, tmp_path):
    return shutil.copytree(pair[1], tmp_path / "genai")


def test_the_values_and_the_rope_of_its_tables_are_kept(pair):
    graph, ids = lowered(pair[1], quant=None, activations="float", kv="f32"), random_ids(200)
    assert graph.constants["lm_head.weight"].type.format.name == "int4g16z-f32"
    assert relative_error(interpreted_logits(graph, ids), reference_logits(pair[0], ids)) < 1e-3


def first(graph, op):
    return next(node for node in graph.node if node.op_type == op)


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
