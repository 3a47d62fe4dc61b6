"""Turns a pattern into a deterministic automaton that finds the match a backtracking engine would.

A state is a list of the places in the pattern that are still in the running, best first. When one
of them reaches the end, those after it are dropped. A move is made on the next character's class,
so it can say that a match ends before that character, which is how a lookahead works.
"""

from dataclasses import dataclass, field

import numpy as np

from lmcast.formats import Array
from lmcast.native.text import NotExact
from lmcast.native.text.patterns import Ahead, Characters, Choice, Pattern, Repeat, Series
from lmcast.native.text.tables import CODE_POINTS, Classes, Step, StepKind

# A search keeps a bit for each state at each position. Real patterns have under a hundred states.
_MOST_STATES, _MOST_PLACES = 1024, 4096
_END = 0  # the place at the end of the pattern


@dataclass
class _Place:
    """A place in a pattern: a test, if it has one, and the places that follow it, best first."""

    test: Characters | Ahead | None = None
    following: list[int] = field(default_factory=list)


def searching(kind: StepKind, pattern: Pattern) -> Step:
    """Return a step with a pattern's automaton. State 0 is dead, and state 1 is the start.

    A move is twice the next state, plus one if a match ends here. The last class is the end.
    """
    places = [_Place()]
    states: list[tuple[int, ...]] = [(), (_add(places, pattern, _END),)]
    classes, examples = _classes([place.test.members for place in places if place.test])
    numbers, moves = {state: number for number, state in enumerate(states)}, []
    for state in states:
        for character in (*examples, None):
            after, has_matched = _move(places, state, character)
            if has_matched and state == states[1]:
                raise NotExact("its pattern matches the empty text")
            if numbers.setdefault(after, len(states)) == len(states):
                states.append(after)
            moves.append(2 * numbers[after] + has_matched)
        if len(states) > _MOST_STATES:
            raise NotExact(f"its pattern needs more than {_MOST_STATES} states")
    return Step(kind, limit=len(examples) + 1, classes=classes, moves=np.array(moves))


def _add(places: list[_Place], pattern: Pattern, after: int) -> int:
    """Add the places of a pattern that goes on to `after`, and return its first."""

    def new(place: _Place) -> int:
        if len(places) > _MOST_PLACES:
            raise NotExact("its pattern repeats too often to be made an automaton")
        places.append(place)
        return len(places) - 1

    match pattern:
        case Series(items):
            for item in reversed(items):
                after = _add(places, item, after)
            return after
        case Choice(items):
            return new(_Place(None, [_add(places, item, after) for item in items]))
        case Repeat(item, least, most, is_lazy):
            first = after
            for _ in range(1 if most is None else most - least):
                fork = new(_Place())
                again = _add(places, item, fork if most is None else first)
                places[fork].following, first = [after, again] if is_lazy else [again, after], fork
            return _add(places, Series((item,) * least), first)
    return new(_Place(pattern, [after]))


def _classes(sets: list[Array]) -> tuple[Classes, list[int]]:
    """Group the characters that no set tells apart, and return a character of each class too."""
    distinct = list({id(members): members for members in sets}.values())
    changes = np.zeros(CODE_POINTS - 1, bool)
    for members in distinct:
        changes |= members[1:] != members[:-1]
    firsts = np.r_[0, 1 + np.flatnonzero(changes)]
    rows = np.column_stack([firsts < 0, *(members[firsts] for members in distinct)])
    _, examples, values = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    return Classes(firsts, values.ravel()), firsts[examples].tolist()


def _move(
    places: list[_Place], state: tuple[int, ...], character: int | None
) -> tuple[tuple[int, ...], bool]:
    """Return the state after a character, or after the end, and whether a match ends before it."""
    pending, seen, after = list(reversed(state)), set[int](), dict[int, None]()
    while pending:
        if (number := pending.pop()) == _END:
            return tuple(after), True
        if number in seen:
            continue
        seen.add(number)
        test, following = places[number].test, places[number].following
        if isinstance(test, Characters):
            if character is not None and test.members[character]:
                after[following[0]] = None
        elif not test or (test.allows_end if character is None else test.members[character]):
            pending += reversed(following)
    return tuple(after), False
