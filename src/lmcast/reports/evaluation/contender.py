"""One of the models that `lmcast eval` compares."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lmcast.errors import UsageError
from lmcast.formats import Array
from lmcast.runtime.prompts import EncodedPrompt
from lmcast.runtime.requests import LogitRows
from lmcast.runtime.runner import Runner
from lmcast.runtime.sampling import log_softmax
from lmcast.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Contender:
    """A loaded model under the name that the user gave, with the adapter that it is to use."""

    name: str
    runner: Runner
    adapter: str | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        if not self.runner.tokenizer:
            raise UsageError(f"{self.name} has no tokenizer, so it cannot be measured on a text")
        return self.runner.tokenizer

    def prompt(self, tokens: list[int]) -> EncodedPrompt:
        """Return token ids as a prompt. Raise UsageError if the model lacks one of them."""
        self.runner.prompts.require_ids(tokens)
        return EncodedPrompt(tokens, adapter=self.runner.prompts.adapter(self.adapter))

    def predictions(self, tokens: list[int]) -> Iterator[Array]:
        """Yield the log probabilities that the model gives each token after the first."""
        rows = deque[Array]()  # of one step

        def keep(_: int, logits: Array) -> None:
            rows.append(logits.copy())

        request = LogitRows(self.runner.engine, self.prompt(tokens[:-1]), keep)
        with self.runner.running([request]):
            while rows or not request.done:
                if rows:
                    yield logprobs_of(rows.popleft())
                else:
                    self.runner.engine.step()
        if request.error:
            raise request.error


def logprobs_of(logits: Array) -> Array:
    """Return log probabilities in float64, since float32 cannot resolve a small KL divergence."""
    return log_softmax(logits.astype(np.float64))


def different_tokenizers(first: Contender, other: Contender, where: str = "") -> UsageError:
    return UsageError(
        f"{first.name} and {other.name} have different tokenizers{where}, so their scores cannot "
        "be compared; measure each by itself"
    )


def require_same_tokens(contenders: Sequence[Contender]) -> None:
    """Raise UsageError unless all have one vocabulary. They may differ in their added tokens."""
    first, *others = contenders
    for other in (
        other for other in others if not first.tokenizer.shares_tokens_with(other.tokenizer)
    ):
        raise different_tokenizers(first, other)
