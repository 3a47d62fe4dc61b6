"""Writes a step's inputs for a model that pools. `native/c/filler.c` writes the same bytes."""

from collections.abc import Mapping, Sequence

import numpy as np

from lmcast.bundle.pooling import Encoder
from lmcast.formats import Array
from lmcast.ir.entry_points import InputName
from lmcast.ir.filler import Conditioning, StepFiller
from lmcast.ir.paged import BLOCK_SIZE


class TextFiller(StepFiller):
    """Builds the table of rows for an embedder or a reranker.

    An encoder's texts lie end to end, each in a slot of its own from position zero. Its keys and
    values last for one layer, so their blocks are handed out here, anew in each step.
    """

    def __init__(
        self, inputs: Mapping[str, Array], encoder: Encoder | None, picks_first: bool
    ) -> None:
        """With `picks_first`, a text's result comes from its first pooled row, and not its last."""
        super().__init__({n: rows for n, rows in inputs.items() if n != InputName.LASTS})
        self._all, self._encoder, self._picks_first = inputs, encoder, picks_first
        self._blocks = 0

    def clear(self) -> None:
        super().clear()
        self._blocks = 0

    def add(
        self,
        new_tokens: Sequence[int],
        start: int,
        slot: int,
        first_wanted: int,
        long_rope: bool,
        conditioning: Conditioning,
    ) -> None:
        super().add(new_tokens, start, slot, first_wanted, long_rope, conditioning)
        rows = slice(self.rows - len(new_tokens), self.rows)
        self._put(InputName.POOLED_FROM, rows, conditioning.pooled_from)
        if self._encoder:
            self._add_whole_text(rows, slot, self._encoder, conditioning)
            if self._picks_first and first_wanted == len(new_tokens) - 1:
                self._all[InputName.WANTED][self.wanted - 1] = rows.start + conditioning.pooled_from

    def _add_whole_text(
        self, rows: slice, slot: int, encoder: Encoder, conditioning: Conditioning
    ) -> None:
        positions = self._all[InputName.POSITIONS][rows]
        last, first_block = len(positions) - 1, self._blocks
        self._blocks += last // BLOCK_SIZE + 1
        blocks = np.arange(first_block, self._blocks)
        self._all[InputName.TABLE][slot, : len(blocks)] = blocks
        self._put(InputName.ENDS, rows, last)
        if encoder.radius is not None:
            self._put(InputName.FIRSTS, rows, np.maximum(positions - encoder.radius, 0))
            self._put(InputName.LASTS, rows, np.minimum(positions + encoder.radius, last))
        second = conditioning.second_from
        self._put(InputName.TOKEN_TYPES, rows, 0 if second is None else positions >= second)
        if (padding := encoder.padding_token) is not None:
            counts = self._all[InputName.TOKENS][rows] != padding
            positions = padding + np.cumsum(counts) * counts
        self._put(InputName.PLACES, rows, positions)

    def _put(self, name: InputName, rows: slice, values: Array | int) -> None:
        if (column := self._all.get(name)) is not None:
            column[rows] = values
