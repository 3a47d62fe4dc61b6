"""A sequence as the scheduler sees it, and the keys under which its state is cached."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

# The prefix cache works in blocks of this many tokens. Every kind of state's block size divides it.
PREFIX_BLOCK = 32

# A position that no sequence reaches.
NEVER = sys.maxsize


@dataclass(frozen=True)
class ImageRange:
    """Positions whose state depends on an image, or on other given embeddings, with its digest."""

    start: int
    stop: int
    digest: bytes
    is_bidirectional: bool = False  # its rows see each other, and so must run in one step


@dataclass(eq=False)
class Sequence:
    """The tokens of one request, and how far the model has run on them.

    Take 10 tokens and 3 drafts, of which a step accepts 2 and then draws one more. Afterwards there
    are 13 tokens, and 12 are `computed`. Recurrent state has `settled` at 10, so the next step has
    its `start` there, and only 10 positions are `committed`. Without such state, both are 12.
    """

    tokens: list[int]
    image_ranges: tuple[ImageRange, ...] = ()
    adapter: int = 0  # counted from 1, or 0 for none
    salt: bytes = b""  # cached state is shared only between sequences with the same salt
    resume_points: tuple[int, ...] = ()  # the lengths at which later prompts may branch, ascending
    wanted_from: int = NEVER  # the rows from here on get results, as the last token's always does
    # Raises `wanted_from` past the rows whose results have become known in another way.
    catch_up: Callable[["Sequence"], None] | None = None
    drafts: list[int] = field(default_factory=list)  # run after the tokens, and may be rejected
    computed: int = 0  # how many of the tokens and draft tokens the state holds
    is_recurrent: bool = False  # whether it has recurrent state, which takes in no draft token
    settled: int = 0  # how many tokens such state holds; `NEVER` while a step is changing it
    latest_point: bytes = b""  # the key of the resume point that moves on with it
    reused: int = 0  # how many of the prompt's tokens came from the prefix cache
    furthest: int = 0  # the most it had computed before a restart; regaining those is no cache hit
    long_rope: bool = False  # whether the state was computed with LongRoPE's long factors
    slot: int | None = None
    is_fresh: bool = True  # whether it has yet to run a step in its slot
    allocated: int = 0  # how many positions it has the blocks for
    cached_blocks: int = 0  # how many of its prefix-cache blocks the cache has been offered
    _keys: dict[bool, list[bytes]] = field(default_factory=dict)  # by `long_rope`

    @property
    def length(self) -> int:
        """The number of its tokens and draft tokens."""
        return len(self.tokens) + len(self.drafts)

    @property
    def first_wanted(self) -> int:
        """The first position whose row gets results."""
        return min(self.wanted_from, len(self.tokens) - 1)

    @property
    def start(self) -> int:
        """The position of its next step's first row.

        With recurrent state, that step runs the draft tokens that were accepted once more.
        """
        return min(self.computed, self.settled) if self.is_recurrent else self.computed

    @property
    def committed(self) -> int:
        """The number of positions that will not run again, and so are final."""
        return min(self.start, len(self.tokens))

    def ran(self, stop: int) -> None:
        """Note that a step has computed its rows up to `stop`."""
        self.computed, self.settled = stop, min(stop, len(self.tokens))

    def restart(self) -> None:
        """Note that none of its state is held any more, so that it runs from its first token."""
        self.furthest = max(self.furthest, self.computed)
        self.computed = self.settled = self.cached_blocks = self.allocated = 0

    def pending(self, stop: int) -> list[int]:
        """Return the tokens and draft tokens of its next step, which ends before `stop`."""
        start, known = self.start, len(self.tokens)
        tokens = self.tokens[start:stop]
        if stop > known:
            tokens += self.drafts[max(0, start - known) : stop - known]
        return tokens

    def boundary_before(self, position: int) -> int:
        """Return the nearest position at or before this one that splits no bidirectional image."""
        images = (image for image in self.image_ranges if image.is_bidirectional)
        return next(
            (image.start for image in images if image.start < position < image.stop), position
        )

    def keys(self, length: int) -> list[bytes]:
        """Return a key for each whole prefix-cache block within a length.

        It is a hash of all that shapes the state up to the end of that block.
        """
        keys = self._keys.setdefault(self.long_rope, [])
        for start in range(len(keys) * PREFIX_BLOCK, length - PREFIX_BLOCK + 1, PREFIX_BLOCK):
            stop = start + PREFIX_BLOCK
            before = keys[-1] if keys else (self.salt, self.adapter, self.long_rope)
            images = [
                image for image in self.image_ranges if image.start < stop and start < image.stop
            ]
            content = repr((before, self.tokens[start:stop], images))
            keys.append(hashlib.sha256(content.encode()).digest())
        return keys[: length // PREFIX_BLOCK]
