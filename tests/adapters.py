"""Random LoRA adapters, which PEFT itself writes and merges."""

import peft
import torch
import transformers

from tests.checkpoints import model_class


def _load(source):
    kind = model_class(transformers.AutoConfig.from_pretrained(source))
    return kind.from_pretrained(source, experts_implementation="eager")


def write_adapter(source, folder, seed=0, **config):
    """Save a random adapter for `source` in a folder. `config` goes to PEFT's LoraConfig."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(_load(source), peft.LoraConfig(**config))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.4 / parameter.shape[1] ** 0.5)
    model.save_pretrained(folder)
    return folder


def merged_logits(source, adapter, ids, **inputs):
    """Return the logits of `transformers` for a source with an adapter merged into it.

    A tied head gets a copy of the weights first, or merging would change the embedding too.
    """
    base = _load(source)
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.clone())
    model = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
    with torch.inference_mode():
        return model(torch.tensor([ids]), use_cache=False, **inputs).logits[0].numpy()
