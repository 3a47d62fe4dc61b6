"""The rule for an object's members, each of which may come once, in any order.

llguidance's own rule for a JSON schema fixes the order. A model that writes the members in another
would silently lose those that it has passed. Here, a rule's parameter has a bit for each member
that has been written. For a required `a` and an optional `b`:

    one::_:  A value rest::set_bit(0)  %if bit_clear(0)
           | B value rest::set_bit(1)  %if bit_clear(1)
    rest::_: ""                        %if is_ones([0:1])
           | COMMA one::_              %if not(is_ones([0:2]))
"""

from typing import Any, Protocol

from lmcast.chat.schemas import Schema, keyword
from lmcast.runtime.grammars.lark import ANY, EMPTY, Lark, either

# The bits in a rule's parameter. Any further members may be repeated.
_TRACKED = 64

# The keywords that only llguidance's own rule enforces, and those that may bring more members.
_COUNTING = {"patternProperties", "minProperties", "maxProperties"}
_EXTENDING = {"patternProperties", "if", "dependentSchemas", "dependencies"}

# A key that some notations write without quotes.
BARE_KEY = r"[\w$@-][\w$@ .\/-]*"


class Spelling(Protocol):
    """How one notation writes members. A key's terminal has the marks on both sides of it."""

    @property
    def comma(self) -> str: ...

    def key(self, name: str) -> str: ...

    def any_key(self) -> str: ...

    def value(self, schema: Any) -> str: ...


def is_plain_object(flat: Schema) -> bool:
    """Return whether `members` enforces all that a schema asks of an object."""
    return not flat.keys() & _COUNTING and len(keyword(flat, "required", list)) <= _TRACKED


def members(lark: Lark, flat: Schema, spelling: Spelling) -> str:
    """Return the expression for the members of an object, without the brackets around them."""
    listed, comma = keyword(flat, "properties", dict), spelling.comma
    required = dict.fromkeys(n for n in keyword(flat, "required", list) if isinstance(n, str))
    extra = True if flat.keys() & _EXTENDING else flat.get("additionalProperties", not listed)
    properties = dict.fromkeys(required, extra) | listed  # the required ones get the first bits
    keys = {name: spelling.key(name) for name in properties}
    pairs = [f"{keys[n]} {spelling.value(x)}" for n, x in properties.items() if x is not False]
    pairs, repeatable = pairs[:_TRACKED], pairs[_TRACKED:]
    if extra is not False:
        unlisted = f"& ~({either(keys.values())} {ANY})" if keys else ""
        repeatable.append(f"{lark.terminal(spelling.any_key(), unlisted)} {spelling.value(extra)}")
    other = lark.rule(*repeatable) if repeatable else ""
    others = f"({comma} {other})*" if other else ""
    if not pairs:
        return f"({other} {others})?" if other else EMPTY

    needed, one, rest = min(len(required), len(pairs)), lark.reserve(), lark.reserve()
    lark.define(
        f"{one}::_",
        *(f"{p} {others} {rest}::set_bit({n}) %if bit_clear({n})" for n, p in enumerate(pairs)),
    )
    lark.define(
        f"{rest}::_",
        f"{EMPTY} %if is_ones([0:{needed}])" if needed else EMPTY,
        f"{comma} {one}::_ %if not(is_ones([0:{len(pairs)}]))",
    )
    starts = [f"{one}::0x0"]
    if other:
        starts.append(f"{other} {others} {rest}::0x0")
    if not needed:
        starts.append(EMPTY)
    return lark.rule(*starts)
