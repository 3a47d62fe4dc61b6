"""Random LoRA adapters, which PEFT itself writes and merges."""

import peft
import torch
import transformers

from tests.checkpoints import model_class


def _load(source, tokens=None):
    kind = model_class(transformers.AutoConfig.from_pretrained(source))
    model = kind.from_pretrained(source, experts_implementation="eager")
    if tokens:
        model.resize_token_embeddings(tokens)
    return model


def write_adapter(source, folder, seed=0, tokens=None, **config):
    """Save an adapter for `source` in a folder, with random values in all that is trained.

    `tokens` resizes the vocabulary first, and `config` goes to PEFT's LoraConfig.
    """
    torch.manual_seed(seed)
    model = peft.get_peft_model(_load(source, tokens), peft.LoraConfig(**config))
    for name, parameter in model.named_parameters():
        if "lora_" in name and parameter.ndim > 1:
            parameter.data.normal_(0, 0.4 / parameter[0].numel() ** 0.5)
        elif parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.3 * (parameter.abs().mean() + 0.1)
    model.save_pretrained(folder)
    return folder


def merged_logits(source, adapter, ids, tokens=None, **inputs):
    """Return the logits of `transformers` for a source with an adapter merged into it.

    If LoRA changes a tied head or table, the head gets a copy of the weights first. Otherwise
    merging would change both, unlike training.
    """
    base = _load(source, tokens)
    if {"lm_head", "embed_tokens"} & set(peft.LoraConfig.from_pretrained(adapter).target_modules):
        base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.clone())
    model = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
    with torch.inference_mode():
        return model(torch.tensor([ids]), use_cache=False, **inputs).logits[0].numpy()
