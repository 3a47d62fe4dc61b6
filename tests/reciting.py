"""Writes a tiny checkpoint that recites fixed answers, whatever it is asked.

Each answer is cut into chunks, which are tokens that no prompt is ever split into. Attention finds
the latest chunk so far, and the MLP has one unit for each pair of that chunk and the current token.
"""

import json
import re
from itertools import pairwise

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

# A prompt that holds this token gets the second answer. A tool's result is the place for it.
CUE = "@done@"

# What the fixture `reciter` answers: first with calls, and then to a prompt that has the cue.
THOUGHT, WORDS, REPORT = "I need two files.\nBoth exist.", "Reading now.", "They say: été 😀. Bye"
CALLS = [("read", {"path": "a.txt", "limit": 20, "offset": 3}), ("read", {"path": "ü" * 40})]
RECITED = [
    f"<think>\n{THOUGHT}\n</think>\n\n{WORDS}"
    + "".join(
        f'\n<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(x, ensure_ascii=False)}}}'
        "\n</tool_call>"
        for name, x in CALLS
    )
    + "</s>",
    f"<think>\nDone, then.\n</think>\n\n{REPORT.replace('. ', '.<|im_start|> ')}</s>",
]
_NUMBER = {"type": "integer"}
PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "offset": _NUMBER, "limit": _NUMBER},
    "required": ["path"],
}
FUNCTION = {"name": "read", "description": "Reads a file.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]

_SLOTS, _HEAD, _VOCABULARY = 160, 128, 512
_CURRENT, _LATEST, _NEXT = 1, 1 + _SLOTS, 1 + _SLOTS + _HEAD  # where each one-hot code starts
_WIDTH, _CONSTANT = 512, 1000.0

_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def write_reciter(folder, template, answers, special=(), added=(), ends=("</s>",), context=8192):
    """Write a model that gives the first of one or two answers, or the second after `CUE`.

    `special` and `added` are its tokens beside the bytes. An answer ends with one of the `ends`.
    """
    marks = list(dict.fromkeys(["<s>", "</s>", *ends, *special, *added, CUE]))
    least = max(5, sum(map(len, answers)) // 70)
    scripts = (_script(answers, marks, size) for size in range(least, least + 9))
    vocabulary, states, steps, firsts = next(filter(None, scripts))
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = _BYTES, decoders.ByteLevel()
    plain = (*added, CUE)
    tokenizer.add_tokens([AddedToken(m, special=m not in plain, normalized=False) for m in marks])
    end_ids = [tokenizer.token_to_id(end) for end in ends]
    _model(tokenizer, states, steps, firsts, end_ids, context).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": ends[0], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _script(answers, marks, size):
    """Return the vocabulary, the chunks in order, the token after each pair, and the first tokens.

    Return None if chunks of this size would give one pair two meanings.
    """
    vocabulary = {symbol: id for id, symbol in enumerate(sorted(_BYTES.alphabet()))}
    states, steps, firsts = [None], {}, {}
    for answer in answers:
        states += [CUE] * bool(firsts)
        tokens, state = _chunks(answer, marks, vocabulary, size), states[-1]
        firsts[state] = tokens[0]
        for token, following in pairwise(tokens):
            if token not in marks and len(token) > 1:
                states.append(state := token)
            if steps.setdefault((state, token), following) != following:
                return None
    return vocabulary, states, steps, firsts


def _chunks(answer, marks, vocabulary, size):
    """Return an answer's tokens, and add its chunks to the vocabulary. No chunk comes twice."""
    tokens = []
    pattern = "|".join(map(re.escape, sorted(marks, key=len, reverse=True)))
    for part in filter(None, re.split(f"({pattern})", answer)):
        rest = "" if part in marks else _BYTES.pre_tokenize_str(part)[0][0]
        tokens += [part] * (part in marks)
        while rest:
            lengths = range(size if len(rest) > size + 1 else len(rest), len(rest) + 1)
            chunk = next((rest[:n] for n in lengths if rest[:n] not in vocabulary), rest[0])
            vocabulary.setdefault(chunk, len(vocabulary))
            tokens.append(chunk)
            rest = rest.removeprefix(chunk)
    return tokens


@torch.no_grad()
def _model(tokenizer, states, steps, firsts, ends, context):
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=_WIDTH + _SLOTS,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=_HEAD,
        rope_theta=1e12,
        max_position_embeddings=context,
        bos_token_id=tokenizer.token_to_id("<s>"),
        eos_token_id=ends,
    )
    model = transformers.LlamaForCausalLM(config)
    for name, weights in model.named_parameters():  # the constant makes each norm the identity
        weights.fill_(_CONSTANT / config.hidden_size**0.5 if "norm" in name else 0)
    used = {*(t for _, t in steps), *steps.values(), *firsts.values(), *filter(None, states)}
    slots = {token: slot for slot, token in enumerate(sorted(used))}
    assert len(slots) <= _SLOTS and len(states) <= _HEAD
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    embedding[:, 0] = _CONSTANT
    for token, slot in slots.items():
        embedding[tokenizer.token_to_id(token), _CURRENT + slot] = 1
        head[tokenizer.token_to_id(token), _NEXT + slot] = 1

    slowest = _HEAD // 2 - 1  # RoPE hardly turns this dimension
    attention.q_proj.weight[slowest, 0] = 40 * _HEAD**0.5 / _CONSTANT
    attention.v_proj.weight[0, 0] = 1 / _CONSTANT
    for index, state in enumerate(states):
        attention.o_proj.weight[_LATEST + index, index] = 1
        if state:
            attention.k_proj.weight[slowest, _CURRENT + slots[state]] = index
            attention.v_proj.weight[[0, index], _CURRENT + slots[state]] = torch.tensor([-1.0, 1])
        if state in firsts:
            head[tokenizer.token_to_id(firsts[state]), _LATEST + index] = 40

    for unit, ((state, token), following) in enumerate(steps.items()):
        inputs = [0, _LATEST + states.index(state), _CURRENT + slots[token]]
        mlp.gate_proj.weight[unit, inputs] = torch.tensor([-60 / _CONSTANT, 40, 40])
        mlp.up_proj.weight[unit, 0] = 1 / _CONSTANT
        mlp.down_proj.weight[_NEXT + slots[following], unit] = 4
    return model
