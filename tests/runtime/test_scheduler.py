import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmcast.runtime.blocks import BlockManager
from lmcast.runtime.scheduler import Retention, Ring, Scheduler, Sequence, Span


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3), st.integers(0, 40)), max_size=60))
def test_each_block_is_free_or_in_one_table_and_the_lowest_go_first(operations):
    shared = np.zeros((4, 10), np.int32)
    blocks, lengths = BlockManager(20, 4, shared.data), [0] * 4
    for grows, slot, length in operations:
        before = [list(table) for table in blocks.tables]
        free = sorted(set(range(20)).difference(*before))
        if not grows:
            blocks.shrink(slot, length)
            lengths[slot] = min(lengths[slot], length)
        elif -(-length // 4) - len(before[slot]) > len(free):
            with pytest.raises(MemoryError):
                blocks.grow(slot, length)
            assert blocks.tables == before
        else:
            blocks.grow(slot, length)
            added = blocks.tables[slot][len(before[slot]) :]
            assert added == free[: len(added)]
            lengths[slot] = max(lengths[slot], length)
        assert shared[slot, : len(blocks.tables[slot])].tolist() == blocks.tables[slot]
        held = [block for table in blocks.tables for block in table]
        assert len(set(held)) == len(held) == 20 - blocks.free
        for table, old, needed in zip(blocks.tables, before, lengths, strict=True):
            assert len(table) == -(-needed // 4)
            assert table[: len(old)] == old[: len(table)]


@given(
    st.integers(1, 4),
    st.integers(1, 9),
    st.integers(7, 28),
    st.lists(
        st.tuples(st.integers(1, 20), st.integers(1, 6), st.booleans()), min_size=1, max_size=9
    ),
)
def test_every_sequence_finishes_and_steps_fit_a_program_and_the_pool(batch, chunk, pool, requests):
    blocks = BlockManager(pool, 4, np.zeros((batch, 7), np.int32).data)
    scheduler = Scheduler(blocks, chunk, max(batch, chunk), Retention())
    plans = {Sequence(): (prompt + new, parks) for prompt, new, parks in requests}
    for sequence, (prompt, _, _) in zip(plans, requests, strict=True):
        scheduler.add(sequence, [0] * prompt)
    rows = 0
    finished = []
    while step := scheduler.next_step():
        assert sum(stop - sequence.computed for sequence, stop in step) <= max(batch, chunk)
        decoding = {s for s in scheduler.running if len(s.tokens) - s.computed == 1}
        assert decoding <= {sequence for sequence, _ in step}
        slots = [sequence.slot for sequence in scheduler.running + scheduler.parked]
        assert len(set(slots)) == len(slots) <= batch
        for sequence, stop in step:
            assert sequence.computed < stop <= min(len(sequence.tokens), sequence.computed + chunk)
            assert len(blocks.tables[sequence.slot]) * 4 >= stop
            rows += stop - sequence.computed
            sequence.computed = stop
            if stop == len(sequence.tokens):
                sequence.tokens.append(0)
            if len(sequence.tokens) == plans[sequence][0]:
                scheduler.remove(sequence, park=plans[sequence][1])
                finished.append(sequence)
    assert len(finished) == len(plans)
    if pool >= batch * 7:
        assert rows == sum(length - 1 for length, _ in plans.values())  # none ran twice
    for sequence in plans:
        scheduler.remove(sequence)
    assert scheduler.blocks.free == pool


@given(
    st.integers(1, 6),
    st.integers(1, 5),
    st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12)), min_size=1, max_size=8),
)
def test_a_row_never_reads_a_cell_that_its_ring_has_lost(reach, chunk, turns):
    ring = [None] * (reach - 1 + chunk)
    blocks = BlockManager(1, 100, np.zeros((1, 1), np.int32).data)
    scheduler, sequence = (
        Scheduler(blocks, chunk, chunk, Retention((Ring(len(ring), reach),))),
        Sequence(),
    )
    for turn, (keep, new) in enumerate(turns):
        scheduler.add(sequence, sequence.tokens[:keep] + [turn] * new)
        while sequence.computed < len(sequence.tokens):
            ((_, stop),) = scheduler.next_step()
            for position in range(sequence.computed, stop):
                ring[position % len(ring)] = sequence.tokens[: position + 1]
            for position in range(max(0, sequence.computed + 1 - reach), stop):
                assert ring[position % len(ring)] == sequence.tokens[: position + 1]
            sequence.computed = stop
        scheduler.remove(sequence, park=True)


@given(
    st.integers(1, 3),
    st.integers(1, 9),
    st.lists(
        st.lists(st.tuples(st.integers(0, 9), st.integers(1, 12)), max_size=3),
        min_size=1,
        max_size=5,
    ),
)
def test_rows_that_see_each_other_share_a_step(batch, chunk, prompts):
    capacity = max(chunk, 12 + batch - 1)
    blocks = BlockManager(batch, 100, np.zeros((batch, 1), np.int32).data)
    scheduler = Scheduler(blocks, chunk, capacity, Retention())
    for parts in prompts:
        end, spans = 0, []
        for text, image in parts:
            spans.append(Span(end + text, end := end + text + image, 0, is_whole=True))
        scheduler.add(Sequence(), [0] * (end + 1), tuple(spans))
    while step := scheduler.next_step():
        assert sum(stop - sequence.computed for sequence, stop in step) <= capacity
        for sequence, stop in step:
            assert sequence.computed < stop
            assert not any(span.start < stop < span.stop for span in sequence.spans)
            sequence.computed = stop
            if stop == len(sequence.tokens):
                scheduler.remove(sequence)
    assert not scheduler.running and not scheduler.waiting
