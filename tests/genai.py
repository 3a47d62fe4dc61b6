"""Folders laid out as ONNX Runtime GenAI's builder lays them out."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.checkpoints import editing_tensors, write_llama

GROUP = 16


class Builder:
    """It also rounds the checkpoint's own tensors, so that they are the reference."""

    def __init__(self, tensors):
        self.tensors, self.nodes, self.constants = tensors, [], {}

    def node(self, op, *inputs, **attributes):
        name = f"/{len(self.nodes)}/{op}"
        outputs = [name, "", "", f"{name}/sum"] if op.startswith("Skip") else [name]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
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
    """Writes the checkpoint at `source` too."""
    write_llama(source, rope_scaling={"rope_type": "linear", "factor": 3.0})
    with editing_tensors(source) as tensors:
        b, table = Builder(tensors), "model.embed_tokens.weight"
        angles = np.arange(640)[:, None] * 500 ** (-np.arange(10) / 10) / 3
        rope = [b.constant(f"{f.__name__}_cache", f(angles).astype("f2")) for f in (np.cos, np.sin)]
        x = [b.node("Gather", b.constant(table, tensors[table]), "input_ids")]
        for layer in ("model.layers.0", "model.layers.1"):
            h = b.norm(*[f"{layer}.input_layernorm"] * 2, *x)
            residual = f"{h}/sum" if len(x) > 1 else x[0]
            h = b.matmul(
                f"{layer}.attn.qkv_proj", h, *(f"{layer}.self_attn.{p}_proj" for p in "qkv")
            )
            heads = {"num_heads": 6, "kv_num_heads": 2, "do_rotary": 1}
            h = b.node("GroupQueryAttention", h, *[""] * 6, *rope, **heads)
            h = b.matmul(f"{layer}.attn.o_proj", h, f"{layer}.self_attn.o_proj")
            h = b.norm(*[f"{layer}.post_attention_layernorm"] * 2, residual, h)
            gate, up = (b.matmul(n := f"{layer}.mlp.{p}_proj", h, n) for p in ("gate", "up"))
            y = b.node("Mul", b.node("Mul", gate, b.node("Sigmoid", gate)), up)
            x = [f"{h}/sum", b.matmul(f"{layer}.mlp.down_proj", y, f"{layer}.mlp.down_proj")]
        b.matmul(
            "lm_head", b.norm("model.layers.2.final_norm_layernorm", "model.norm", *x), "lm_head"
        )
    b.nodes[-1].output[0] = "logits"
    constants = [numpy_helper.from_array(values, name) for name, values in b.constants.items()]
    model = helper.make_model(helper.make_graph(b.nodes, "main", [], [], constants))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    decoder = {"filename": "model.onnx", "head_size": 20, "hidden_size": 72, "num_hidden_layers": 2}
    decoder |= {"num_attention_heads": 6, "num_key_value_heads": 2}
    settings = {"type": "llama", "context_length": 640, "vocab_size": 301, "decoder": decoder}
    (folder / "genai_config.json").write_text(json.dumps({"model": settings}))
    return folder
