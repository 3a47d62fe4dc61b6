"""Writes tiny random embedders and rerankers, as sentence-transformers and llama.cpp save them."""

import json
import string

import gguf
import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from safetensors.torch import save_file
from tokenizers import processors

from tests.checkpoints import byte_tokenizer
from tests.converted import write_gguf

TEXTS = [
    "Paris is the capital of France.",
    "",
    "  Ça va très bien,\nnaïve CAFÉ ",
    "東京 a [SEP] b <pad> c",
    "one two three four five six seven eight nine ten",
    "x",
]
QUERY = "Where is Paris?"

_SIZES = {"hidden_size": 60, "intermediate_size": 72, "num_hidden_layers": 2, "vocab_size": 300}
_BERT = _SIZES | {"num_attention_heads": 4, "max_position_embeddings": 100}  # heads of 15
_ROBERTA = _BERT | {"type_vocab_size": 1, "pad_token_id": 1}
_DECODER = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_DECODER |= {"max_position_embeddings": 400}
_GEMMA = _DECODER | {"use_bidirectional_attention": True, "sliding_window": 12}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 16}
_SCORE = {"num_labels": 1}
_PROMPTS = {"prompts": {"query": "query: ", "document": ""}}

_PAIR_TEMPLATE = """\
{%- for role in ('system', 'query', 'document') %}
{%- for message in messages if message.role == role %}<{{ role }}>{{ message.content }}
{% endfor %}{% endfor %}<|im_start|>answer:"""

# Each case has a model type, the class of its head, its config, and its modules after the first.
CASES = {
    "bert": ("bert", "", _BERT, [("mean", {}), "normalize"]),
    "bert-cls": ("bert", "", _BERT, [("cls", {})]),
    "bert-rerank": ("bert", "ForSequenceClassification", _BERT | _SCORE, None),
    "roberta": ("roberta", "", _ROBERTA, [("mean", {"include_prompt": False}), (20, "Tanh", True)]),
    "xlm-roberta": ("xlm-roberta", "", _ROBERTA, [("cls", {}), "normalize"]),
    "xlm-roberta-rerank": ("xlm-roberta", "ForSequenceClassification", _ROBERTA | _SCORE, None),
    "qwen3": ("qwen3", "", _DECODER, [("lasttoken", {}), "normalize"]),
    "qwen3-mean": ("qwen3", "", _DECODER, [("mean", {"include_prompt": False})]),
    "qwen3-rerank": ("qwen3", "ForCausalLM", _DECODER, None),
    "gemma": (
        "gemma3_text",
        "",
        _GEMMA,
        [("mean", {}), (96, "Identity", False), (60, "Identity", False), "normalize"],
    ),
}


def write_pooler(folder, case):
    """Write a case's checkpoint, and return its folder."""
    model_type, head, fields, modules = CASES[case]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    with torch.no_grad():
        for name, values in model.named_parameters():
            is_gain = "norm.weight" in name.lower() and model_type != "gemma3_text"
            values.normal_(float(is_gain), 0.2 if values.ndim == 1 else values.shape[1] ** -0.5)
    model.save_pretrained(folder)
    _tokenizer(model_type, head).save_pretrained(folder)
    if modules:
        _write_modules(folder, modules)
    return folder


def reference(folder, prompt_name=None, texts=TEXTS, query=QUERY):
    """Return the vectors or the logits that `sentence-transformers` gives."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if (folder / "modules.json").exists():
        return SentenceTransformer(str(folder), device="cpu").encode(texts, prompt_name=prompt_name)
    pairs = [(query, text) for text in texts]
    return CrossEncoder(str(folder), device="cpu").predict(pairs, activation_fn=torch.nn.Identity())


def results(model, texts=TEXTS, **options):
    """Return a loaded model's vectors for some texts, or its scores for them."""
    if model.task == "embed":
        return model.embed(texts, **options)
    return model.rerank(QUERY, texts, **options)


def _tokenizer(model_type, head):
    letters = [*string.ascii_lowercase, *string.punctuation, "東"]
    if model_type == "bert":
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "paris", "the", "one", *letters]
        pieces += [f"##{letter}" for letter in string.ascii_lowercase]
        vocab = {piece: id for id, piece in enumerate(pieces)}
        return transformers.BertTokenizer(vocab=vocab, model_max_length=90)
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    if model_type == "xlm-roberta":
        pieces = [*special, "▁", "▁Paris", "▁the", "▁t", "ne", *letters, "<mask>"]
        vocab = [(piece, -1.0 - id / 10) for id, piece in enumerate(pieces)]
        return transformers.XLMRobertaTokenizer(vocab=vocab, model_max_length=98)
    inner = byte_tokenizer()
    if model_type == "roberta":
        symbols = [token for token in inner.get_vocab() if len(token) == 1]
        vocab = {token: id for id, token in enumerate([*special, *sorted(symbols), "<mask>"])}
        return transformers.RobertaTokenizer(vocab=vocab, merges=[], model_max_length=98)
    inner.add_tokens(["yes", "no"])
    inner.add_special_tokens(["<|im_start|>", "<|endoftext|>"])
    end = "<|endoftext|>", inner.token_to_id("<|endoftext|>")
    single = ["$A"] if head else ["$A", end[0]]
    inner.post_processor = processors.TemplateProcessing(single, special_tokens=[end])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token=end[0],
        pad_token=end[0],
        padding_side="left" if head else "right",
        chat_template=_PAIR_TEMPLATE if head else None,
    )


def _write_modules(folder, modules):
    """Write the files of `sentence-transformers` in their older form, which most models have."""
    listed, width = [("Transformer", "")], _SIZES["hidden_size"]
    for index, module in enumerate(modules, 1):
        kind = {str: "Normalize", tuple: "Pooling" if len(module) == 2 else "Dense"}[type(module)]
        listed.append((kind, path := f"{index}_{kind}"))
        (folder / path).mkdir()
        if kind == "Pooling":
            flags = {"cls": "cls_token", "mean": "mean_tokens", "lasttoken": "lasttoken"}
            config = {f"pooling_mode_{flag}": mode == module[0] for mode, flag in flags.items()}
            _save(folder / path / "config.json", config | module[1], word_embedding_dimension=width)
        elif kind == "Dense":
            config = {"in_features": width, "out_features": module[0], "bias": module[2]}
            _save(
                folder / path / "config.json", config, activation_function=f"torch.nn.{module[1]}"
            )
            layer, width = torch.nn.Linear(width, module[0], module[2]), module[0]
            save_file(layer.state_dict(prefix="linear."), folder / path / "model.safetensors")
    entries = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(listed)
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    _save(folder / "sentence_bert_config.json", {"max_seq_length": 80})
    _save(folder / "config_sentence_transformers.json", _PROMPTS)


def _save(path, fields, **more):
    path.write_text(json.dumps(fields | more))


def write_pooler_gguf(folder, path, pooling_type, type="F32"):
    """Convert a checkpoint as llama.cpp does. It shares no code with lmcast."""
    config = json.loads((folder / "config.json").read_text())
    name = {"qwen3": "qwen3", "gemma3_text": "gemma-embedding"}.get(config["model_type"], "bert")
    offset = config["pad_token_id"] + 1 if "roberta" in config["model_type"] else 0
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"] - offset,
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "pooling_type": pooling_type,
    }
    if name == "bert":
        keys |= {
            "attention.layer_norm_epsilon": config["layer_norm_eps"],
            "attention.causal": False,
        }
    else:
        keys |= {"attention.head_count_kv": 2, "attention.key_length": 16}
        keys |= {"attention.layer_norm_rms_epsilon": 1e-6}
        keys |= {"rope.freq_base": 1e4 if name == "qwen3" else 1e6}
    if name == "gemma-embedding":
        keys |= {"attention.sliding_window": 12, "attention.sliding_window_pattern": 2}
    architecture = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
    names, tensors = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]), {}
    stored = load_file(folder / "model.safetensors")
    for key, values in stored.items():
        key = key.removeprefix("bert.").removeprefix("roberta.")
        if "pooler" in key or "position_ids" in key or "lm_head" in key:
            continue
        key = f"model.{key}" if name != "bert" and not key.startswith("model.") else key
        key = key.replace("classifier.w", "classifier.out_proj.w").replace(
            "classifier.b", "classifier.out_proj.b"
        )
        values = values[offset:] if "position_emb" in key else values
        values = values + 1 if name == "gemma-embedding" and "norm" in key else values
        tensors[names.get_name(key, (".weight", ".bias"))] = values
    for dense in folder.glob("*_Dense"):
        tensors[f"dense_{dense.name[0]}.weight"] = load_file(dense / "model.safetensors")[
            "linear.weight"
        ]
    vocabulary = _gguf_vocabulary(folder)
    if name == "bert":
        vocabulary["tokenizer.ggml.token_type_count"] = config["type_vocab_size"]
    if "lm_head.weight" in stored:
        answers = [vocabulary["tokenizer.ggml.tokens"].index(word) for word in ("yes", "no")]
        tensors["cls.output.weight"] = stored["lm_head.weight"][answers]
        keys["classifier.output_labels"] = ["yes", "no"]
        form = "<query>{query}\n<document>{document}\n<|im_start|>answer:"
        vocabulary["tokenizer.chat_template.rerank"] = form
    for key, values in tensors.items():
        if values.ndim == 2 and (key.startswith("blk") or key == "token_embd.weight"):
            tensors[key] = gguf.quantize(values, gguf.GGMLQuantizationType[type]), type
    metadata = {f"{name}.{key}": value for key, value in keys.items()} | vocabulary
    return write_gguf(path, name, metadata, tensors)


def _gguf_vocabulary(folder):
    saved = json.loads((folder / "tokenizer.json").read_text())
    model, added = saved["model"], {t["content"]: t for t in saved["added_tokens"]}
    is_unigram = model["type"] == "Unigram"
    ids = {p: id for id, (p, _) in enumerate(model["vocab"])} if is_unigram else model["vocab"]
    ids = ids | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    kinds = [1 if t not in added else 3 if added[t]["special"] else 4 for t in tokens]
    if is_unigram:
        keys = {"model": "t5", "scores": [np.float32(s).item() for _, s in model["vocab"]]}
        keys |= {"bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3}
    elif model["type"] == "WordPiece":
        keys = {"model": "bert", "bos_token_id": ids["[CLS]"], "seperator_token_id": ids["[SEP]"]}
        keys |= {"unknown_token_id": ids["[UNK]"]}
        tokens = [t if t in added else t[2:] if t[:2] == "##" else f"▁{t}" for t in tokens]
    else:
        adds_end = len(saved["post_processor"]["single"]) > 1
        keys = {"model": "gpt2", "pre": "gpt-2", "eos_token_id": ids["<|endoftext|>"]}
        keys |= {"add_eos_token": adds_end}
    keys |= {"tokens": tokens, "token_type": kinds}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
