"""Drafts with a model's own head for multi-token prediction, which `nn.draft_head` describes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from lmcast.formats import Array
from lmcast.ir.entry_points import Entry, InputName, OutputName
from lmcast.ir.filler import Conditioning, StepFiller
from lmcast.runtime.engine import Drafter, Scheduled
from lmcast.runtime.executors import Executor, Outputs
from lmcast.runtime.sequence import PREFIX_BLOCK, Sequence
from lmcast.runtime.speculation import least_chance

_MOST_DRAFTS = 4

# What a run of the head costs, as a share of a step. It reads one layer and the output head.
_RUN_COST = 0.15

# The rate of acceptance is a moving average, in which each draft token has this weight.
_LEARNING_RATE = 1 / 16

# While drafts do not pay, one is still tried in one of so many steps, to learn when they do again.
_TRIAL_PERIOD = 8

_OUTPUTS = frozenset({OutputName.DRAFT_LOGITS, OutputName.DRAFT_HIDDEN})


class _Latest(NamedTuple):
    """What the head needs to go on from a sequence's last computed position."""

    hidden: Array
    conditioning: Conditioning


class HeadDrafter(Drafter):
    """Keeps the head's KV cache up to date after each step, and drafts from its last row.

    The cache lies in the sequence's own pages, so a prefix hit brings it along. Its last position
    was then computed with the token that followed in the earlier sequence, which can only make a
    draft worse.
    """

    outputs = frozenset({OutputName.LAST_LAYER})

    def __init__(self, executor: Executor, run: Callable[[Entry, int, int, Outputs], None]) -> None:
        """Use an executor's inputs and outputs. `run` runs it, with whatever wraps it by then."""
        self._executor, self._run, self._inputs = executor, run, executor.inputs(Entry.DRAFT)
        self._filler = StepFiller(executor.inputs(Entry.STEP))
        self._latest: dict[Sequence, _Latest] = {}
        self._proposed: dict[Sequence, tuple[int, int]] = {}  # its tokens then, and its drafts
        self._acceptance, self._steps = 0.9, 0

    def propose(self, most: Mapping[Sequence, int]) -> None:
        self._steps += 1
        depth, least = int(self._steps % _TRIAL_PERIOD == 0), least_chance(len(most)) + _RUN_COST
        while depth < _MOST_DRAFTS and self._acceptance ** (depth + 1) > least:
            depth += 1
        hidden = {s: self._latest[s].hidden for s in most if s in self._latest and not s.drafts}
        for count in range(depth):
            # The head's rows must stay within the pages that the sequence has.
            hidden = {
                s: row
                for s, row in hidden.items()
                if count < most[s] and count <= -s.computed % PREFIX_BLOCK
            }
            hidden = self._draft(hidden, count) if hidden else hidden
        self._proposed = {s: (len(s.tokens), len(s.drafts)) for s in most}

    def end_step(self, scheduled: list[Scheduled], rows: int) -> None:
        """Run the step's rows through the head, each with the token that follows it."""
        hidden, tokens = (
            self._executor.output(OutputName.LAST_LAYER),
            self._inputs[InputName.TOKENS],
        )
        positions, row = self._inputs[InputName.POSITIONS], 0
        for request, stop, _, _ in scheduled:
            sequence, start = request.sequence, int(positions[row])
            following = sequence.tokens[start + 1 : sequence.computed + 1]
            # An image's placeholder may lie past the embedding table.
            last_token = self._executor.manifest.vocabulary - 1
            tokens[row : row + len(following)] = np.minimum(following, last_token)
            if not request.done:
                last = hidden[row + sequence.computed - 1 - start].copy()
                self._latest[sequence] = _Latest(last, request.conditioning)
                self._learn(sequence)
            row += stop - start
        self._inputs[InputName.EMBEDDINGS][:rows] = hidden[:rows]
        self._inputs[InputName.GIVEN][:rows] = 0
        self._run(Entry.DRAFT, rows, 0, frozenset())

    def forget(self, sequence: Sequence) -> None:
        self._latest.pop(sequence, None)
        self._proposed.pop(sequence, None)

    def _draft(self, hidden: Mapping[Sequence, Array], count: int) -> dict[Sequence, Array]:
        """Add a draft token to sequences that have `count`, and return the head's hidden rows."""
        for row, (s, values) in enumerate(hidden.items()):
            token, conditioning = (s.drafts or s.tokens)[-1], self._latest[s].conditioning
            self._filler.add(
                [token], s.computed - 1 + count, s.slot or 0, 0, s.long_rope, conditioning
            )
            self._inputs[InputName.EMBEDDINGS][row] = values
        self._filler.clear()  # so that no row of the next step is left marked as an image's
        self._inputs[InputName.GIVEN][: len(hidden)] = count > 0
        self._run(Entry.DRAFT, len(hidden), len(hidden), _OUTPUTS)
        logits = self._executor.output(OutputName.DRAFT_LOGITS)
        for row, sequence in enumerate(hidden):
            sequence.drafts.append(int(logits[row].argmax()))
        results = self._executor.output(OutputName.DRAFT_HIDDEN)[: len(hidden)].copy()
        return dict(zip(hidden, results, strict=True))

    def _learn(self, sequence: Sequence) -> None:
        """Update the rate of acceptance with those of a sequence's drafts that were checked."""
        length, drafts = self._proposed.pop(sequence, (0, 0))
        accepted = len(sequence.tokens) - length - 1
        for index in range(min(drafts, accepted + 1)):
            self._acceptance += _LEARNING_RATE * ((index < accepted) - self._acceptance)
