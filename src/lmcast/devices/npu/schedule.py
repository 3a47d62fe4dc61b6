"""Orders the stream so that the DMA runs ahead, and adds only the waits that hazards need."""

from collections.abc import Iterator, Sequence

from lmcast.devices.npu import costs
from lmcast.devices.npu.isa import (
    NO_LIST,
    Engine,
    Fence,
    Instruction,
    Machine,
    Repeat,
    Span,
    Transfer,
)
from lmcast.formats import Array

# That a wait can encode. A nearer one is as safe.
_FURTHEST = 2**15 - 1

# For each engine, the others that touch a memory which it does.
_MEMORIES = [{"l2"}, {"l2", "dram"}, {"l2", "dram"}, {"l2", "l1"}, {"l2", "l1"}, {"l1"}, {"l1"}]
_RIVALS = [[o for o in Engine if o != e and _MEMORIES[e] & _MEMORIES[o]] for e in Engine]


def schedule(instructions: Sequence[Instruction]) -> list[Instruction]:
    clocks, ordered = _Clocks(), list[Instruction]()
    for first, *body in _hoisted(list(_blocks(instructions))):
        if body:
            ordered += clocks.loop(first, body)
        else:
            first.waits = clocks.add(first)
            ordered.append(first)
    return ordered


def _blocks(instructions: Sequence[Instruction]) -> Iterator[Sequence[Instruction]]:
    """Single instructions, and whole loops."""
    at = 0
    while at < len(instructions):
        fields = instructions[at].fields
        length = 1 + (fields.length if isinstance(fields, Repeat) else 0)
        yield instructions[at : at + length]
        at += length


def _hoisted(blocks: list[Sequence[Instruction]]) -> list[Sequence[Instruction]]:
    """Each fetch moves up to the last instruction that it must follow."""
    ordered: list[Sequence[Instruction]] = []
    for block in blocks:
        at, (own, *body) = len(ordered), block
        while at and not body and own.engine <= Engine.FETCH:
            earlier = ordered[at - 1]
            if any(
                e.engine == own.engine or _conflict(own, e) for e in earlier[len(earlier) > 1 :]
            ):
                break
            at -= 1
        ordered.insert(at, block)
    return ordered


def _conflict(a: Instruction, b: Instruction) -> bool:
    return (
        _overlap(a.writes, b.reads) or _overlap(a.reads, b.writes) or _overlap(a.writes, b.writes)
    )


def _overlap(some: tuple[Span, ...], others: tuple[Span, ...]) -> bool:
    for start, end in some:
        for other_start, other_end in others:
            if start < other_end and other_start < end:
                return True
    return False


class _Clocks:
    """Vector clocks: how many of every engine's instructions each one knows to be done."""

    def __init__(self) -> None:
        self._known = [(0,) * len(Engine) for _ in Engine]
        self._sent: list[list[tuple[Instruction, tuple[int, ...]]]] = [[] for _ in Engine]

    def add(self, instruction: Instruction) -> dict[Engine, int]:
        waits = self._needs(instruction)
        self._send(instruction, waits)
        return waits

    def loop(self, repeat: Instruction, body: Sequence[Instruction]) -> list[Instruction]:
        """Fences wait for what came before. In the body, that would hold up every turn."""
        fences = []
        for engine in dict.fromkeys(each.engine for each in body):
            own = [each for each in body if each.engine == engine]
            reads, writes = sum((e.reads for e in own), ()), sum((e.writes for e in own), ())
            if waits := self._needs(Instruction(engine, Fence(), reads, writes)):
                fences.append(Instruction(engine, Fence(), waits=waits))
                self._send(fences[-1], waits)
        for each in body:
            each.waits = self.add(each)
        # A second turn shows what each needs of the turn before. What follows counts on one.
        known, lengths = list(self._known), list(map(len, self._sent))
        for each in body:
            for other, distance in self._needs(each).items():
                each.waits[other] = min(distance, each.waits.get(other, distance))
            self._send(each, each.waits)
        self._known = known
        for sent, length in zip(self._sent, lengths, strict=True):
            del sent[length:]
        return [*fences, repeat, *body]

    def _needs(self, instruction: Instruction) -> dict[Engine, int]:
        known, needs = self._known[instruction.engine], dict[Engine, int]()
        for other in _RIVALS[instruction.engine]:
            sent = self._sent[other]
            for index in range(len(sent) - 1, known[other] - 1, -1):
                if _conflict(instruction, sent[index][0]):
                    needs[other] = index
                    break
        return {
            other: min(len(self._sent[other]) - 1 - index, _FURTHEST)
            for other, index in needs.items()
            if not any(o != other and self._sent[o][i][1][other] > index for o, i in needs.items())
        }

    def _send(self, instruction: Instruction, waits: dict[Engine, int]) -> None:
        engine, clock = instruction.engine, self._known[instruction.engine]
        for other, distance in waits.items():
            clock = tuple(map(max, clock, self._sent[other][-1 - distance][1]))
        clock = (*clock[:engine], len(self._sent[engine]) + 1, *clock[engine + 1 :])
        self._known[engine] = clock
        self._sent[engine].append((instruction, clock))


def estimate(machine: Machine, instructions: Sequence[Instruction], table: Array) -> int:
    """The cycles of a run, in one sweep. It leaves out how the DMA's queues hold each other up."""
    starts: list[list[int]] = [[] for _ in Engine]
    ends: list[list[int]] = [[] for _ in Engine]
    free, sent, dram = [0] * len(Engine), 0, 0
    for each, turn in _unrolled(instructions, table):
        engine, f = each.engine, each.fields
        if len(starts[engine]) >= machine.queue_depth:
            sent = max(sent, starts[engine][-machine.queue_depth] - 1)
        start = max(sent := sent + 1, free[engine])
        for other, distance in each.waits.items():
            start = max(start, ends[other][-1 - distance] if distance < len(ends[other]) else 0)
        if isinstance(f, Transfer) and f.list != NO_LIST:
            listed = table[table[f.list] + f.first + turn * f.rows :][: f.rows]
            f = f._replace(rows=int((listed >= 0).sum()))
        cycles = costs.cycles(machine, f)
        free[engine], dram = start + cycles, dram + cycles * (engine <= Engine.STORE)
        starts[engine].append(start)
        end = free[engine] + (0 if isinstance(f, Fence) else costs.latency(machine, engine))
        ends[engine].append(max(end, ends[engine][-1] if ends[engine] else 0))
    return max(dram, *(each[-1] for each in ends if each))


def _unrolled(
    instructions: Sequence[Instruction], table: Array
) -> Iterator[tuple[Instruction, int]]:
    for first, *body in _blocks(instructions):
        if isinstance(first.fields, Repeat):
            yield from ((each, turn) for turn in range(table[first.fields.entry]) for each in body)
        else:
            yield first, 0
