"""Tiny random checkpoints, built with `transformers`, and the reference logits for them."""

import json
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# No size here is a multiple of a vector, a panel or a group.
AWKWARD = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 640,
    "rope_theta": 500.0,
    "bos_token_id": 256,
    "eos_token_id": 257,
}

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def byte_tokenizer():
    """Return a tokenizer with a token for each byte, then <s> and </s>.

    The tiny models have more tokens than that.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def write_llama(folder, dtype=torch.float32, shard_size="1GB", **config):
    config = transformers.LlamaConfig(**deepcopy(AWKWARD | config))
    return write_checkpoint(folder, config, dtype, shard_size)


def model_class(config):
    has_tower = hasattr(config, "vision_config")
    return (
        transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    )


def write_checkpoint(folder, config, dtype=torch.float32, shard_size="1GB"):
    """Write a checkpoint whose parameters are all random, and return its folder.

    The scale of the weights makes attention far from uniform.
    """
    torch.manual_seed(0)
    model = model_class(config).from_config(config)
    for name, parameter in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):  # where a linear layer clips
            parameter.uniform_(1.5, 3).mul_(1 if name.endswith("max") else -1)
        elif name.endswith("A_log"):  # slow decay, so that early tokens still count at the end
            parameter.uniform_(-6, -2)
        elif (
            "vision" in name
            and "embedding" in name
            and "patch_embedding" not in name
            and "projection" not in name
        ):
            parameter.normal_(0, 0.7)
        elif parameter.ndim > 1:
            parameter.normal_(0, 1.5 / parameter[0].numel() ** 0.5)
        else:
            parameter.normal_(0.8, 0.4 if parameter.numel() > 1 else 0.1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def reference_logits(source, ids, **inputs):
    """Return the logits that `transformers` computes for a checkpoint, in float32."""
    kind = model_class(transformers.AutoConfig.from_pretrained(source))
    model = kind.from_pretrained(source, dtype=torch.float32, experts_implementation="eager")
    with torch.inference_mode():
        return model(torch.tensor([ids]), use_cache=False, **inputs).logits[0].numpy()


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def relative_error(found, expected):
    """Return the largest difference, as a share of the expected values' range."""
    assert found.shape == expected.shape
    return np.abs(found - expected).max() / np.ptp(expected)


def divergence(found, expected):
    """Return the mean KL divergence between two sets of logits."""
    q, p = (torch.tensor(logits).double().log_softmax(1) for logits in (found, expected))
    return float((p.exp() * (p - q)).sum(1).mean())


@contextmanager
def editing_json(path):
    """Yield a JSON file's content, and write it back afterwards."""
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def editing_tensors(folder):
    """Yield a checkpoint's tensors by name, and write them back afterwards."""
    tensors = {
        name: np.array(value) for name, value in load_file(folder / "model.safetensors").items()
    }
    yield tensors
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
