"""Exports a text model for ONNX Runtime GenAI, which feeds it [batch, sequence] inputs."""

import json
from typing import Any

from lmcast.compiler.device_files import write_weights
from lmcast.compiler.lowering import Lowered
from lmcast.compiler.planning import Planned
from lmcast.devices.onnx import Onnx
from lmcast.devices.onnx.builder import locate
from lmcast.devices.onnx.rules import MICROSOFT
from lmcast.devices.onnx.translator import Translator
from lmcast.errors import UsageError
from lmcast.ir.entry_points import Entry
from lmcast.ir.leaves import Input, LongRopeMode
from lmcast.ir.ops import Choose, ChooseOperands, GatherOperands, Select
from lmcast.ir.paged import Attention, CacheWrite, StateOp
from lmcast.ir.segment import Segment
from lmcast.ir.tensor import Capacity, Tensor
from lmcast.outputs.folder import Draft
from lmcast.progress import Workers
from lmcast.sources import Checkpoint
from lmcast.text.tokenizer import Tokenizer

_MODEL, _WEIGHTS = "model.onnx", "model.onnx.data"
_INPUTS = {"tokens": "input_ids", "positions": "position_ids"}
_PAST, _PRESENT = "past_key_values.%d.{}", "present.%d.{}"

# `GroupQueryAttention` needs a head size that is a multiple of this. Others are padded with zeros.
_HEAD_SIZE_MULTIPLE = 8


def _without_selection(tensor: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """Rewrite an op so that every row gets logits, and every row's embedding is looked up."""
    if tensor.op == Select():
        return GatherOperands(*inputs).table
    if tensor.op != Choose():
        return None
    looked_up, *_, given = ChooseOperands.of(inputs).options
    return looked_up if isinstance(given.op, Input) else None


class GenAiTranslator(Translator):
    """A translator whose attention is `GroupQueryAttention`, on caches that GenAI keeps.

    Making one raises UsageError if GenAI cannot run the model.
    """

    def __init__(self, lowered: Lowered) -> None:
        graph, rounds = (
            lowered.graphs[Entry.STEP].rewrite(_without_selection),
            lowered.settings.activations == "int8",
        )
        super().__init__(Segment(graph, Capacity(1, 1), int8_activations=rounds), Onnx())
        self.layers = [op for op in self.segment.ops if isinstance(op.op, Attention)]
        for op in (tensor.op for tensor in graph.tensors if isinstance(tensor.op, LongRopeMode)):
            raise UsageError(
                f"this model's RoPE changes past {op.length} tokens, which the export does not "
                f"follow; give --context {op.length}, or --split layers"
            )
        keys = [Attention.operands(op).keys for op in self.layers]
        shapes = {(op.shape[1:], cache.dim(1)) for op, cache in zip(self.layers, keys, strict=True)}
        shares_a_cache = len(set(keys)) < len(keys)
        on_state = {type(op.op) for op in self.segment.ops if isinstance(op.op, StateOp)}
        if len(shapes) != 1 or shares_a_cache or on_state - {Attention, CacheWrite}:
            raise UsageError(
                "a GenAI folder is written only for models whose layers each attend to a cache of "
                "their own, all of one shape; export this one with --split layers"
            )
        self.heads, self.kv_heads = self.layers[0].dim(1), keys[0].dim(1)
        self.size = self.layers[0].dim(2) + -self.layers[0].dim(2) % _HEAD_SIZE_MULTIPLE

        b = self.builder
        mask = b.input("attention_mask", "i8", ["batch", "total"])
        self._batch_shape = b("Shape", b.input("input_ids", "i8", ["batch", "sequence"]))
        self._lasts = b.cast(b("Sub", b("ReduceSum", mask, [1], keepdims=0), [1]), "i4")
        self._total = b.cast(b("Squeeze", b("Shape", mask, start=1)), "i4")

    def input(self, name: str, tensor: Tensor) -> str:
        if name not in _INPUTS:
            return ""
        return self.builder(
            "Reshape", self.builder.input(_INPUTS[name], "i8", ["batch", "sequence"]), [-1]
        )

    def output(self, name: str, tensor: Tensor) -> None:
        shape = "batch", "sequence", tensor.width
        self.builder.output(name, self._batched(self.values[tensor]), "f4", shape)

    def write(self, tensor: Tensor) -> str:
        """Return the new rows as they are, since `GroupQueryAttention` appends them itself."""
        return self.values[CacheWrite.operands(tensor).x]

    def history(self, tensor: Tensor) -> list[str]:
        raise AssertionError("convolutions are refused")

    def attend(self, tensor: Tensor) -> str:
        assert isinstance(tensor.op, Attention)
        b, index, padding = self.builder, self.layers.index(tensor), self.size - tensor.dim(2)
        attention = Attention.operands(tensor)
        rows = [self.values[x] for x in (attention.queries, attention.keys, attention.values)]
        rows = [b("Pad", x, [0, 0, 0, 0, 0, padding]) if padding else x for x in rows]
        pasts = (
            b.input(_PAST.format(part) % index, "f4", ["batch", self.kv_heads, "past", self.size])
            for part in ("key", "value")
        )
        result, *presents = b.several(
            3,
            "GroupQueryAttention",
            *map(self._batched, rows),
            *pasts,
            self._lasts,
            self._total,
            domain=MICROSOFT,
            num_heads=self.heads,
            kv_num_heads=self.kv_heads,
            scale=float(tensor.op.scale),
            local_window_size=tensor.op.window or -1,
        )
        for part, present in zip(("key", "value"), presents, strict=True):
            shape = "batch", self.kv_heads, "total", self.size
            b.output(_PRESENT.format(part) % index, present, "f4", shape)
        result = b("Reshape", result, [-1, self.heads, self.size])
        return b.slice(result, 0, tensor.dim(2)) if padding else result

    def _batched(self, rows: str) -> str:
        """Reshape [rows, ...] to [batch, sequence, width]."""
        return self.builder(
            "Reshape", rows, self.builder("Concat", self._batch_shape, [-1], axis=0)
        )


def write_genai(checkpoint: Checkpoint, planned: Planned, folder: Draft, workers: Workers) -> None:
    """Write the graph, its weights, the tokenizer's files and GenAI's config."""
    assert planned.layout
    model = (translator := GenAiTranslator(planned.lowered)).model(checkpoint.config["model_type"])
    write_weights(planned.layout, folder.file(_WEIGHTS), workers)
    locate(model, _WEIGHTS, {name: e.offset for name, e in planned.layout.entry.tensors.items()})
    folder.file(_MODEL).write_bytes(model.SerializeToString())
    texts = _tokenizer_files(checkpoint.tokenizer) if checkpoint.tokenizer else {}
    texts["genai_config.json"] = json.dumps(_config(checkpoint, planned, translator), indent=2)
    for name, text in texts.items():
        folder.file(name).write_text(text, encoding="utf-8")


def _config(checkpoint: Checkpoint, planned: Planned, model: GenAiTranslator) -> dict[str, Any]:
    """Return the content of `genai_config.json`.

    Every model is declared as a Llama, since all that sets families apart is in the graph.
    """
    ends, context = list(checkpoint.end_tokens) or [0], planned.lowered.settings.context
    parts = "key", "value"
    decoder = {
        "filename": _MODEL,
        "session_options": {"provider_options": []},
        "head_size": model.size,
        "hidden_size": planned.plan.graphs[Entry.STEP].marks["embedding"].width,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "num_hidden_layers": len(model.layers),
        "inputs": {name: name for name in (*_INPUTS.values(), "attention_mask")}
        | {f"past_{part}_names": _PAST.format(part) for part in parts},
        "outputs": {"logits": "logits"} | {f"present_{p}_names": _PRESENT.format(p) for p in parts},
    }
    tokens = {
        "eos_token_id": ends,
        "pad_token_id": ends[0],
        "vocab_size": planned.plan.vocabulary,
    }
    return {
        "model": {"type": "llama", "context_length": context, **tokens, "decoder": decoder},
        "search": {"do_sample": False, "max_length": context, "past_present_share_buffer": True},
    }


def _tokenizer_files(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the tokenizer's files, by name.

    GenAI chooses its tokenizer by class name: one is byte-level, and the other works as
    SentencePiece does.
    """
    is_byte_level = "ByteLevel" in json.dumps(json.loads(tokenizer.definition).get("decoder"))
    config: dict[str, Any] = {
        "tokenizer_class": "GPT2Tokenizer" if is_byte_level else "LlamaTokenizer",
        "add_bos_token": tokenizer.encode("", True) != [],
        **tokenizer.special_tokens,
        **({"chat_template": tokenizer.template.source} if tokenizer.template else {}),
    }
    return {
        "tokenizer.json": tokenizer.definition,
        "tokenizer_config.json": json.dumps(config, indent=2),
    }
