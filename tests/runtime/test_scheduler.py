"""The scheduler on a simulated model, whose state records what was written to it."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmcast.bundle.manifest import StateEntry
from lmcast.formats import F16
from lmcast.nn.state import AddressInputs, Limits
from lmcast.runtime.managers import open_manager
from lmcast.runtime.scheduler import Scheduler, StepLimits
from lmcast.runtime.sequence import NEVER, ImageRange, Sequence

CONTEXT, IMAGE = 200, 12


@dataclass
class SimulatedModel:
    """A scheduler over state that holds a hash of each position's past in place of its values."""

    slots: int
    chunk: int
    pages: int = 1000
    window: int | None = None
    taps: int | None = None
    is_recurrent: bool = False
    has_points: bool = True
    switch: int | None = None
    kept: int = 10**6
    rows: int = 0  # how many rows have run
    memory: dict = field(default_factory=dict)

    def __post_init__(self):
        self.capacity = max(self.chunk, IMAGE + self.slots - 1)
        sizes = CONTEXT, self.slots, self.capacity, self.pages
        at = AddressInputs(Limits(F16, *sizes, resume_points=self.has_points))
        tables = [at.pages().op]
        tables += [at.ring("window", self.window, 32).op] if self.window else []
        tables += [at.ring("convolution", self.taps, 1).op] if self.taps else []
        tables += [at.of_recurrent[2].op] if self.is_recurrent else []
        self.tables = [np.zeros(op.type.shape, np.int32) for op in tables]
        self.states = [
            StateEntry(
                kind=op.kind,
                table=op.name,
                blocks=op.blocks,
                block_size=op.block_size,
                window=op.window,
                tensors=[],
            )
            for op in tables
        ]
        managers = [
            open_manager(*pair, self.kept) for pair in zip(self.states, self.tables, strict=True)
        ]
        limits = StepLimits(self.slots, self.chunk, self.capacity, CONTEXT, self.switch)
        self.scheduler = Scheduler(managers, limits)

    def run(self, step):
        """Write every row's state, and then check that each reads its own sequence's past."""
        assert sum(stop - sequence.start for sequence, stop in step) <= self.capacity
        written = {}
        for is_write in (True, False):
            for sequence, stop in step:
                assert sequence.start < stop and sequence.boundary_before(stop) == stop
                past = hash((sequence.salt, sequence.adapter, sequence.long_rope))
                values = []
                for at, token in enumerate((sequence.tokens + sequence.drafts)[:stop]):
                    images = tuple(
                        image for image in sequence.image_ranges if image.start <= at < image.stop
                    )
                    values.append(past := hash((past, token, images)))
                for kind, (state, table) in enumerate(zip(self.states, self.tables, strict=True)):
                    if state.kind == "recurrent":
                        if is_write:
                            self._scan(sequence, table[sequence.slot], values, written)
                        continue
                    first = max(0, sequence.start + 1 - (state.window or CONTEXT))
                    for at in range(sequence.start if is_write else first, stop):
                        index, offset = divmod(at, state.block_size)
                        place = kind, table[sequence.slot, index % table.shape[1]], offset
                        if is_write:
                            self.memory[place] = values[at]
                        assert self.memory[place] == values[at]
        for sequence, stop in step:
            self.rows += stop - sequence.start
            sequence.ran(stop)

    def _scan(self, sequence, row, values, written):
        """Check the recurrent state that a sequence reads, and write its new one."""
        read, write, first_draft = row
        assert write not in written and written.get(read, "read") == "read"
        written |= {read: "read", write: "written"}
        if sequence.start:
            assert self.memory["recurrent", read, 0] == values[sequence.start - 1]
        if (end := min(first_draft, len(values))) > sequence.start:
            self.memory["recurrent", write, 0] = values[end - 1]

    def finish(self, lengths, drafts=(), failing=()):
        """Run each sequence to its length, and return them in the order in which they ended.

        The steps whose numbers are in `failing` change the state, but give no results.
        """
        scheduler, ended, drafts = self.scheduler, [], list(drafts)
        for sequence in lengths:
            scheduler.add(sequence)
        for number, step in enumerate(iter(scheduler.next_step, [])):
            decoding = {s for s in scheduler.running if len(s.tokens) - s.computed == 1}
            assert decoding <= {sequence for sequence, _ in step}
            before = [(sequence, sequence.computed) for sequence, _ in step]
            self.run(step)
            if number in failing:
                for sequence, computed in before:
                    sequence.computed, sequence.settled = computed, NEVER
                continue
            for sequence in (s for s, stop in step if stop >= len(s.tokens)):
                held = sequence.drafts[: sequence.computed - len(sequence.tokens)]
                sequence.tokens += [0] * ([*held, 1].index(1) + 1)
                sequence.drafts, sequence.computed = [], len(sequence.tokens) - 1
                if len(sequence.tokens) >= lengths[sequence]:
                    scheduler.remove(sequence)
                    ended.append(sequence)
            if all(len(s.tokens) - s.computed == 1 for s in scheduler.running):
                for sequence in scheduler.running[: len(drafts)]:
                    sequence.drafts = drafts.pop()[: scheduler.most_drafts(sequence)]
        assert len(ended) == len(lengths)
        return ended


models = st.builds(
    SimulatedModel,
    slots=st.integers(1, 4),
    chunk=st.integers(1, 70),
    pages=st.sampled_from([CONTEXT, 256, 1000]),
    window=st.none() | st.integers(1, 80),
    taps=st.none() | st.integers(1, 5),
    is_recurrent=st.booleans(),
    has_points=st.booleans(),
    switch=st.none() | st.integers(1, 150),
    kept=st.sampled_from([1, 64, 10**6]),
)


@st.composite
def requests(draw):
    """Draw a prompt with a shared start, and its own tokens, image, adapter or salt."""
    shared, suffix = draw(st.sampled_from([0, 32, 70, 130])), draw(st.integers(1, 30))
    tokens = [0] * shared + [draw(st.integers(0, 2))] * suffix
    starts = draw(st.sets(st.sampled_from([0, 25, 37, 90])))
    images = tuple(
        ImageRange(start, start + IMAGE, draw(st.sampled_from([b"a", b"b"])), is_bidirectional=True)
        for start in sorted(starts)
        if start + IMAGE < len(tokens)
    )
    salt = draw(st.sampled_from([b"", b"", b"other"]))
    points = tuple(
        n for n in sorted(draw(st.sets(st.sampled_from([32, 64, 128])))) if n < len(tokens)
    )
    sequence = Sequence(tokens, images, draw(st.integers(0, 1)), salt, points)
    return sequence, min(CONTEXT, len(tokens) + draw(st.integers(1, 70)))


@settings(max_examples=150)
@given(
    models,
    st.lists(requests(), min_size=1, max_size=7),
    st.lists(st.lists(st.integers(0, 1), max_size=15), max_size=40),
    st.sets(st.integers(0, 60), max_size=3),
)
def test_every_sequence_finishes_on_its_own_state_and_no_block_leaks(
    model, requests, drafts, failing
):
    model.finish(dict(requests), drafts, failing)
    while model.scheduler.points.evict():
        pass
    assert all(manager.use.used == 0 for manager in model.scheduler.managers)


EVERY_KIND = pytest.mark.parametrize("kind", [{"window": 20}, {"taps": 4}, {"is_recurrent": True}])


@EVERY_KIND
def test_one_slot_keeps_the_system_prompt_and_the_last_turn_through_long_answers(kind):
    model = SimulatedModel(slots=1, chunk=8, **kind)
    for turn in range(1, 4):
        prompt = Sequence([1] * 32 + [2] * (32 * turn + 3), resume_points=(32, 32 + 32 * turn))
        model.finish({prompt: CONTEXT})
        assert prompt.reused == (32 * turn if turn > 1 else 0)
    model.finish({(other := Sequence([1] * 32 + [3] * 5, resume_points=(32,))): 40})
    assert other.reused == 32


@pytest.mark.parametrize("answer", [1, 35])
@pytest.mark.parametrize("slots", [1, 2, 8])
def test_a_full_batch_of_conversations_keeps_each_ones_latest_turn(slots, answer):
    """Each has its own system prompt, and its pages match a block further than its turn's point."""
    model = SimulatedModel(slots, chunk=16, pages=slots * 256, is_recurrent=True)
    for end in (96, 128, 160):
        prompts = [
            Sequence([n + 1] * (end + 1), resume_points=(32, end - 32)) for n in range(slots)
        ]
        model.finish(dict.fromkeys(prompts, end + 1 + answer))
        assert [prompt.reused >= end - 64 for prompt in prompts] == [end > 96] * slots


def test_recurrent_state_resumes_near_the_end_of_an_answer_that_is_sent_back():
    model = SimulatedModel(slots=1, chunk=16, is_recurrent=True)
    model.finish({(first := Sequence([1] * 40)): 140})
    model.finish({(second := Sequence([*first.tokens, 2, 2])): 145})
    assert second.reused == 128


def test_a_branch_that_missed_recurrent_state_becomes_a_resume_point():
    model = SimulatedModel(slots=1, chunk=50, is_recurrent=True)
    prompts = [Sequence([1] * 70 + [token] * 70) for token in (2, 3, 4)]
    for prompt in prompts:
        model.finish({prompt: 141})
    assert [prompt.reused for prompt in prompts] == [0, 0, 64]


def test_prompts_that_arrive_together_compute_their_prefix_once():
    model = SimulatedModel(slots=4, chunk=32, window=40, taps=3)
    model.finish({Sequence([0] * 160 + [token] * 5): 166 for token in range(1, 5)})
    assert model.rows == 160 + 4 * 5


def test_prompts_with_different_salts_share_no_kind_of_state_even_while_they_run():
    model = SimulatedModel(slots=4, chunk=32, window=40, taps=3)
    sequences = [Sequence([0] * 165, salt=bytes([salt])) for salt in range(4)]
    model.finish(dict.fromkeys(sequences, 166))
    assert model.rows == 4 * 165


def test_convolution_state_is_still_cached_after_a_long_answer():
    model = SimulatedModel(slots=2, chunk=16, taps=3)
    model.finish({Sequence([1] * 70): 190})
    model.finish({(second := Sequence([1] * 66 + [2])): 68})
    assert second.reused == 64


def test_a_preempted_prompt_does_not_count_its_own_blocks_as_cache_hits():
    model = SimulatedModel(slots=2, chunk=1, pages=256)
    older, younger = Sequence([1] * 30), Sequence([2] * 150)
    model.finish({older: 130, younger: 151})
    assert model.rows > 129 + 150  # so the younger one was preempted
    assert younger.reused == 0


def test_a_short_prompt_does_not_wait_for_a_long_one():
    long, short = Sequence([1] * 190), Sequence([2] * 5)
    assert SimulatedModel(slots=2, chunk=8).finish({long: 191, short: 15}) == [short, long]


def test_the_cache_touches_no_more_memory_than_it_is_allowed():
    model = SimulatedModel(slots=1, chunk=64, kept=96)
    model.finish({Sequence([token] * 64): 65 for token in range(12)})
    assert max(block for _, block, _ in model.memory) < (96 + 64) // 32 + 1
