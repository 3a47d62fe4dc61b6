"""A sequence as the scheduler sees it, and the keys under which its state is cached."""

import hashlib
import sys
from dataclasses import dataclass, field

# A cached prefix is a multiple of this many positions. Every kind of block divides it.
GRAIN = 32

NEVER = sys.maxsize


@dataclass(frozen=True)
class Span:
    """Positions whose state depends on more than their tokens, such as an image's."""

    start: int
    stop: int
    digest: bytes
    is_whole: bool = False  # whether its rows see each other, and so must share a step


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    spans: tuple[Span, ...] = ()
    adapter: int = 0  # 0 is none
    salt: bytes = b""  # it shares cached state only with sequences that have the same
    unscored: int = NEVER  # rows from here on want logits, as the last token's always does
    guesses: list[int] = field(default_factory=list)  # run after the tokens, but may be taken back
    computed: int = 0  # how many of the tokens and guesses the state holds
    reused: int = 0  # how many of the prompt's came from the cache
    regime: int = 0  # under which the state was computed
    slot: int | None = None
    is_fresh: bool = True  # until it has run in its slot
    room: int = 0  # it has the blocks for this many positions
    cached: int = 0  # the grains that the cache has been told of
    _keys: tuple[int, list[bytes]] = (-1, [])

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.guesses)

    @property
    def first_wanted(self) -> int:
        return min(self.unscored, len(self.tokens) - 1)

    @property
    def settled(self) -> int:
        """The computed positions that can no longer be taken back."""
        return min(self.computed, len(self.tokens))

    def outside_spans(self, cut: int) -> int:
        """The nearest place at or before `cut` that parts no whole span."""
        return next((s.start for s in self.spans if s.is_whole and s.start < cut < s.stop), cut)

    def keys(self, length: int) -> list[bytes]:
        """For each whole grain within `length`, a name for all that shapes the state up to it."""
        if self._keys[0] != self.regime:
            self._keys = self.regime, []
        keys = self._keys[1]
        for start in range(len(keys) * GRAIN, length - GRAIN + 1, GRAIN):
            before = keys[-1] if keys else (self.salt, self.adapter, self.regime)
            spans = [s for s in self.spans if s.start < start + GRAIN and start < s.stop]
            content = repr((before, self.tokens[start : start + GRAIN], spans))
            keys.append(hashlib.sha256(content.encode()).digest())
        return keys[: length // GRAIN]
