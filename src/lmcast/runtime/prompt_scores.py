"""The log probabilities of a prompt's own tokens, which prompts with one prefix share."""

from collections import OrderedDict
from typing import TypeAlias

from lmcast.formats import Array
from lmcast.runtime.sampling import Logprob, log_softmax, logprob_of
from lmcast.runtime.sequence import PREFIX_BLOCK, Sequence

# The most log probabilities that are kept, each of the likeliest tokens counted too: about 30 MB.
_MOST_KEPT = 1 << 18

# A prefix-cache block's key, the token after that block, and how many likeliest tokens are listed.
_Key: TypeAlias = tuple[bytes, int, int]


class ScoreCache:
    """The scores that the rows of each prefix-cache block gave, for the blocks last used."""

    def __init__(self) -> None:
        self._blocks, self._count = OrderedDict[_Key, list[Logprob]](), 0

    def find(self, key: _Key) -> list[Logprob] | None:
        if key in self._blocks:
            self._blocks.move_to_end(key)
        return self._blocks.get(key)

    def keep(self, key: _Key, scores: list[Logprob]) -> None:
        self._count += 0 if key in self._blocks else _count_of(key)
        self._blocks[key] = scores
        while self._count > _MOST_KEPT:
            self._count -= _count_of(self._blocks.popitem(last=False)[0])


def _count_of(key: _Key) -> int:
    return PREFIX_BLOCK * (1 + key[2])


class PromptScores:
    """Gathers the `Logprob` of each of a prompt's tokens but the first.

    The sequence's rows get logits only from the first position whose score is still missing. So
    wherever the cache has the scores, the sequence can also skip ahead in the prefix cache.
    """

    def __init__(self, length: int, top: int, cache: ScoreCache | None) -> None:
        self._length, self._top, self._cache = length, top, cache
        self.found: list[Logprob] = []

    def add(self, sequence: Sequence, logits: Array) -> None:
        """Score the next token, from the logits of the row before it."""
        token = sequence.tokens[len(self.found) + 1]
        self.found.append(logprob_of(log_softmax(logits), token, self._top))
        sequence.wanted_from = stop = len(self.found)
        if self._cache and stop % PREFIX_BLOCK == 0:
            self._cache.keep(self._key(sequence, stop), self.found[-PREFIX_BLOCK:])

    def catch_up(self, sequence: Sequence) -> None:
        """Take the next scores from the cache, as far as it has them."""
        first_stop = len(self.found) - len(self.found) % PREFIX_BLOCK + PREFIX_BLOCK
        for stop in range(first_stop, self._length, PREFIX_BLOCK):
            if not (self._cache and (block := self._cache.find(self._key(sequence, stop)))):
                return
            self.found += block[len(self.found) % PREFIX_BLOCK :]
            sequence.wanted_from = stop

    def _key(self, sequence: Sequence, stop: int) -> _Key:
        return sequence.keys(stop)[-1], sequence.tokens[stop], self._top
