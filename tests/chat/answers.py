"""Runs a text through the grammar and the reader of a model that has only a tokenizer."""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np

from lmcast.chat.conversation import Conversation, read_tool_use
from lmcast.chat.dialect import Dialect
from lmcast.chat.parts import PartReader, Placeholders
from lmcast.chat.rendering import render_conversation
from lmcast.runtime.decoding import Decoder
from lmcast.runtime.grammars import Grammars
from lmcast.runtime.requests import Piece, Result
from lmcast.runtime.sampling import read_sampling
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer
from tests.chat.templates import FAMILIES
from tests.checkpoints import byte_tokenizer

END = 257
HI = [{"role": "user", "content": "Hi"}]


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


@cache
def parts_of(family):
    """Return the tokenizer, the dialect and the grammars for a `Family`, or for its name."""
    template, tokens = FAMILIES.get(family, family)
    (inner := byte_tokenizer()).add_special_tokens(list(tokens))
    tokenizer = Tokenizer(inner.to_str(), {}, ChatTemplate(template, {}))
    manifest = SimpleNamespace(vocabulary=tokenizer.size, end_tokens=[END])
    return tokenizer, Dialect(tokenizer, [END], False), Grammars(tokenizer, manifest)


def rendered(family, conversation):
    tokenizer, dialect, _ = parts_of(family)
    reader = PartReader(tokenizer, Placeholders(tokenizer, None))
    return render_conversation(conversation, dialect, reader)


class Asked:
    """The grammar and the reader for the answer to one question."""

    def __init__(self, family, tools=None, choice=None, **options):
        self.tokenizer, _, grammars = parts_of(family)
        self.form = rendered(family, Conversation(HI, read_tool_use(tools, choice))).form
        self.sampling = read_sampling(options)
        is_held = tools or self.sampling.has_format
        self.constraint = grammars.constraint(self.form, self.sampling) if is_held else None

    def allows(self, text):
        return self.constraint.copy().allows([*self.tokenizer.encode(text), END])

    def pieces(self, tokens):
        answer = Decoder(self.tokenizer, [END], self.form, self.sampling)
        for index, token in enumerate(tokens, 1):
            read = answer.push(token, token == END, index == len(tokens))
            yield Piece(read.text, [token], None, None, read.reasoning, read.calls)

    def read(self, text):
        """Return the thought, the text and the calls of a whole answer, which must be allowed."""
        assert not self.constraint or self.allows(text), text
        result = Result.of(list(self.pieces([*self.tokenizer.encode(text), END])))
        calls = [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
        return result.reasoning, result.text, calls

    def wander(self, random):
        """Return the tokens of a random answer. Marks and punctuation are favoured, so it ends."""
        favoured = {
            *self.tokenizer.encode("\"'_,)]}</parameter>"),
            *range(256, self.tokenizer.size),
        }
        state, tokens, is_over = self.constraint.copy(), [], False
        while not is_over:
            state.mask(logits := np.zeros(self.tokenizer.size, np.float32))
            allowed = np.flatnonzero(logits == 0).tolist()
            drawn = random.choices(allowed, [20 if id in favoured else 1 for id in allowed])
            ending = self.tokenizer.encode("\n</parameter>")
            is_ending = random.random() < 0.2 and state.allows(ending)
            for token in ending if is_ending else drawn:
                tokens.append(token)
                is_over = state.accept(token)
        return tokens
