import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmcast.runtime.blocks import BlockManager
from lmcast.runtime.scheduler import Scheduler, Sequence


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3), st.integers(0, 40)), max_size=60))
def test_each_block_is_free_or_in_one_table_and_the_lowest_go_first(operations):
    blocks, lengths = BlockManager(blocks=20, cells=4, slots=4), [0] * 4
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
            added = blocks.grow(slot, length)
            assert [blocks.tables[slot][entry] for entry in added] == free[: len(added)]
            lengths[slot] = max(lengths[slot], length)
        held = [block for table in blocks.tables for block in table]
        assert len(set(held)) == len(held) == 20 - blocks.free
        for table, old, needed in zip(blocks.tables, before, lengths, strict=True):
            assert len(table) == -(-needed // 4)
            assert table[: len(old)] == old[: len(table)]


@given(
    st.integers(1, 4),
    st.integers(1, 9),
    st.lists(
        st.tuples(st.integers(1, 20), st.integers(1, 6), st.booleans()), min_size=1, max_size=9
    ),
)
def test_every_row_runs_once_in_order_and_steps_fit_a_program(batch, chunk, requests):
    scheduler = Scheduler(BlockManager(batch * 7, 4, batch), chunk)
    plans = {Sequence([0] * prompt): (prompt + new, parks) for prompt, new, parks in requests}
    for sequence in plans:
        scheduler.add(sequence)
    finished = []
    while step := scheduler.next_step():
        assert sum(stop - sequence.computed for sequence, stop in step) <= max(batch, chunk)
        decoding = {s for s in scheduler.running if len(s.tokens) - s.computed == 1}
        assert decoding <= {sequence for sequence, _ in step}
        slots = [sequence.slot for sequence in scheduler.running + scheduler.parked]
        assert len(set(slots)) == len(slots) <= batch
        for sequence, stop in step:
            assert sequence.computed < stop <= min(len(sequence.tokens), sequence.computed + chunk)
            scheduler.blocks.grow(sequence.slot, stop)
            sequence.computed = stop
            if stop == len(sequence.tokens):
                sequence.tokens.append(0)
            if len(sequence.tokens) == plans[sequence][0]:
                scheduler.remove(sequence, park=plans[sequence][1])
                finished.append(sequence)
    assert len(finished) == len(plans)
    for sequence in plans:
        scheduler.remove(sequence)
    assert scheduler.blocks.free == batch * 7
