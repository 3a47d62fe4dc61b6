"""Writes GGUF files as other tools do. These writers share no code with lmcast."""

import json
import re
from contextlib import contextmanager
from itertools import cycle

import gguf
import numpy as np
from safetensors.numpy import load_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.checkpoints import byte_tokenizer

ALL_TYPES = "Q6_K Q4_K Q2_K Q3_K Q5_K IQ4_XS IQ4_NL Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 F16 BF16 F32"

# Where a block's float16 numbers are.
_FLOATS_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)}
_FLOATS_AT |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))

OLLAMA_TOKENS = ["<|image|>"]


def random_blocks(type, rows, width, seed=0):
    """Return a matrix of random blocks, scaled so that its weights are about 1 ÷ √width."""
    kind, random = gguf.GGMLQuantizationType[type], np.random.default_rng(seed)
    size, length = gguf.GGML_QUANT_SIZES[kind]
    if size == 1:
        values = random.standard_normal((rows, width), np.float32) / np.float32(width**0.5)
        return gguf.quantize(values, kind)
    blocks = random.integers(256, size=(rows * width // size, length), dtype=np.uint8)
    if type == "MXFP4":  # its scale is an exponent in one byte
        blocks[:, 0] = random.integers(121, 123, len(blocks))
        return blocks.reshape(rows, -1)
    if type == "Q8_K":  # which no weights have, and nothing decodes
        return blocks.reshape(rows, -1)
    if type == "NVFP4":  # it has four scales in FP8
        blocks[:, :4] = random.integers(5, 15, (len(blocks), 4))
        return blocks.reshape(rows, -1)
    if type == "IQ1_M":  # its scale's nibbles lie apart
        for at, nibble in zip((49, 51, 53, 55), (3, 5, 0, 2), strict=True):
            blocks[:, at] = blocks[:, at] & 15 | nibble << 4
        return blocks.reshape(rows, -1)

    def set_scales(unit):
        for at in _FLOATS_AT.get(type, (0,)):
            numbers = random.uniform(0.5, 1, len(blocks)) * random.choice(
                [-unit, unit], len(blocks)
            )
            blocks[:, at : at + 2] = numbers.astype(np.float16)[:, None].view(np.uint8)

    set_scales(1)
    set_scales(width**-0.5 / gguf.dequantize(blocks, kind).std())
    return blocks.reshape(rows, -1)


def write_gguf(path, architecture, metadata, tensors, **options):
    """Write a file. Each tensor is either a float array, or a pair of its bytes and its type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        is_count = value.__class__ is int and 0 <= value < 2**32  # which llama.cpp wants unsigned
        kinds = gguf.GGUFValueType
        writer.add_key_value(key, value, kinds.UINT32 if is_count else kinds.get_type(value))
    for name, tensor in tensors.items():
        values, type = tensor if isinstance(tensor, tuple) else (tensor, "F32")
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType[type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def rewriting(path):
    """Yield the keys and the tensors of an F32 file, and write them back afterwards."""
    reader = gguf.GGUFReader(path)
    keys = {k: field.contents() for k, field in reader.fields.items() if not k.startswith("GGUF.")}
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    del reader, keys["lmcast.checksum"]
    yield keys, tensors
    write_gguf(path, keys.pop("general.architecture"), keys, tensors)


# Early merges win: "abc" is "ab" and "c", and would be "a" and "bc" if they were reversed.
MERGES = [("▁", "▁"), ("▁▁", "▁▁"), ("a", "b"), ("b", "c"), ("▁", "ab")]


def piece_tokenizer(scheme="never", special=("<turn>",), added=()):
    """Return a small SentencePiece-like tokenizer with byte fallback.

    `scheme` is the `prepend_scheme` of `Metaspace`, or "legacy" for Llama 2's normalizer.
    """
    marks = ["<unk>", "<s>", "</s>", *special]
    tokens = [*marks, "\n", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["a", *map("".join, MERGES), "▁", "b", "c"]
    ids = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, MERGES, unk_token="<unk>", byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (scheme != "never"))
    if scheme in ("first", "always"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        prefix = [normalizers.Prepend("▁")] * (scheme == "legacy")
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(marks)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    return tokenizer


def piece_keys(tokenizer, **changes):
    """Return the keys that llama.cpp writes for a `piece_tokenizer` with a SentencePiece file."""
    tokens = list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))
    marks = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    keys = {
        "model": "llama",
        "pre": "default",
        "tokens": tokens,
        "scores": [-1.0 - id for id in range(len(tokens))],
        "token_type": [3 if t in marks else 6 if t.startswith("<0x") else 1 for t in tokens],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items()}


def write_header(path, architecture, keys=(), more=(), tensors=()):
    """Write a model's metadata, with zeros for its embedding table and for any other `tensors`.

    `keys` go under the architecture's name, and `more` have full names. A value of None leaves a
    key out. A tensor is given as an array or as a shape.
    """
    config = {"num_hidden_layers": 2, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5}
    config |= {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config |= {"num_key_value_heads": 1, "rope_parameters": {"rope_theta": 500.0}}
    metadata = _text_keys(architecture, config) | dict(more)
    metadata |= {f"{architecture}.{key}": value for key, value in dict(keys).items()}
    shapes = {"token_embd.weight": (len(metadata["tokenizer.ggml.tokens"]), 32)} | dict(tensors)
    arrays = {n: np.zeros(s, "f4") if isinstance(s, tuple) else s for n, s in shapes.items()}
    stated = {key: value for key, value in metadata.items() if value is not None}
    return write_gguf(path, architecture, stated, arrays)


def _text_keys(architecture, config, more_tokens=()):
    vocabulary = byte_tokenizer().get_vocab()
    tokens = [*sorted(vocabulary, key=vocabulary.get), *more_tokens]
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config["rope_parameters"]["rope_theta"],
    }
    return {f"{architecture}.{key}": value for key, value in keys.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * 256 + [3] * (len(tokens) - 256),
    }


def write_blocky(path, types=None, architecture="llama", split_max_tensors=0, **changes):
    """Write a Llama whose sizes every block size divides. Its matrices take the `types` in turn."""
    config = {"num_hidden_layers": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5}
    config |= {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    config |= {"num_key_value_heads": 2, "rope_parameters": {"rope_theta": 500.0}}
    rows = {"token_embd": 300, "output": 300}
    tensors = {"output_norm.weight": np.ones(256, np.float32)}
    for layer in range(2):
        parts = {"attn_q": 256, "attn_k": 128, "attn_v": 128, "attn_output": 256}
        parts |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), 256)
        rows |= {f"blk.{layer}.{part}": count for part, count in parts.items()}
        for part in ("attn", "ffn"):
            tensors[f"blk.{layer}.{part}_norm.weight"] = np.linspace(0.5, 1.5, 256, dtype="f4")
    for (name, count), type in zip(rows.items(), cycle(types or ALL_TYPES.split()), strict=False):
        tensors[f"{name}.weight"] = random_blocks(type, count, 256, list(name.encode())), type
    metadata = _text_keys(architecture, config) | changes
    metadata = {key: value for key, value in metadata.items() if value is not None}
    return write_gguf(path, architecture, metadata, tensors, split_max_tensors=split_max_tensors)


_OLLAMA_NAMES = {
    r"^(model\.)?language_model\.(model\.)?": "",
    r"^(model\.)?vision_model": "v",
    r"^(model\.)?multi_modal_projector": "mm.0",
    r"^lm_head": "output",
    r"^norm": "output_norm",
    r"embed_tokens": "token_embd",
    r"global_transformer\.layers": "global.blk",
    r"(transformer\.)?layers": "blk",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)_proj": r"attn_\1",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"gate_(attn|ffn)": r"\1_gate",
    r"cross_attn\.": "cross_attn_",
    r"gated_positional_embedding\.(tile_embedding\.|(?=gate))": "tile_position_embd.",
    r"gated_positional_embedding\.embedding": "position_embd.weight",
    r"positional_embedding(\.embedding)?": "position_embd",
    r"_embedding": "_embd",
    r"layernorm_(pre|post)": r"\1_ln",
}
_OLDER = {"attn_output": "attn_out", "attn_norm": "ln1", "ffn_norm": "ln2"}
_OLDER |= {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}


def write_ollama(source, folder, is_older):
    """Write Llama 3.2 Vision as Ollama does: in one file or, the older way, in two."""
    config = json.loads((source / "config.json").read_text())
    text, vision, tensors = config["text_config"], config["vision_config"], {}
    for name, values in load_file(source / "model.safetensors").items():
        for pattern, replacement in _OLLAMA_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if name.startswith("v.") and name.endswith("gate"):
            values = np.tanh(values)
        elif re.fullmatch(r"blk\.\d+\.attn_[qk]\.weight", name):
            half = text["hidden_size"] // text["num_attention_heads"] // 2
            values = (
                values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        if is_older and name.startswith("v."):
            name = ".".join(_OLDER.get(part, part) for part in name.split("."))
        tensors[name] = values
    tensors["v.position_embd.gate"] = 1 - tensors["v.tile_position_embd.gate"]
    tower = {name: tensors.pop(name) for name in list(tensors) if name.startswith(("v.", "mm."))}

    keys = _text_keys("mllama", text, OLLAMA_TOKENS)
    keys["mllama.attention.cross_attention_layers"] = text["cross_attention_layers"]
    names = {
        "block_count": "num_hidden_layers",
        "global.block_count": "num_global_layers",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "attention_heads",
        "attention.layer_norm_epsilon": "norm_eps",
    }
    names |= {
        n: n for n in ("intermediate_layers_indices", "image_size", "patch_size", "max_num_tiles")
    }
    tower_keys = {f"mllama.vision.{key}": vision[name] for key, name in names.items()}
    if not is_older:
        return write_gguf(folder / "sha256-a", "mllama", keys | tower_keys, tensors | tower), None
    return (
        write_gguf(folder / "sha256-a", "mllama", keys, tensors),
        write_gguf(folder / "sha256-b", "mllama", tower_keys, tower),
    )
