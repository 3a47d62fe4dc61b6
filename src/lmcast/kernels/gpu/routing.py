"""The GPU's code for the row ops that choose: a row's experts, and its greedy token."""

import operator

from lmcast.ir import experts
from lmcast.ir.greedy import Greedy
from lmcast.ir.tensor import Tensor
from lmcast.kernels.arithmetic import LOG2_E, magnitude, maximum, minimum
from lmcast.kernels.gpu.cache import magnitude_bits
from lmcast.kernels.gpu.group import WorkGroup
from lmcast.kernels.gpu.pointer import Pointer
from lmcast.kernels.gpu.strip import Strip, by_column
from lmcast.kernels.language.expression import F32, I32, I64, Expr, where

# A score counts as at least `_LOWEST`, NaN too, so the experts that are picked always exist. Below
# it come the experts of the groups that are not kept.
_LOWEST, _NOT_KEPT = -1e38, -3e38

_INFINITY_BITS = 0x7F800000


def route(s: Strip, tensor: Tensor) -> None:
    """Each work-item counts the experts that beat its own, which gives that expert's slot."""
    g, op, (operand,) = s.g, tensor.op, tensor.inputs
    assert isinstance(op, experts.Route)
    count, size = operand.width, operand.width // op.groups
    scores = g.shared("expert_scores", F32, count)
    with s.each("expert", count) as expert:
        score = g.let("score", s.row(operand)[expert])
        is_usable = (magnitude_bits(score) <= _INFINITY_BITS) & (score > _LOWEST)
        g.set(scores[expert], where(is_usable, score, _LOWEST))
    g.barrier()
    if op.kept_groups < op.groups:
        merits = g.shared("merits", F32, op.groups)
        with s.each("index", op.groups) as group:
            first, second = g.let("first", F32(_LOWEST)), g.let("second", F32(_LOWEST))
            with g.loop("i", group * size, (group + 1) * size) as i:
                g.set(second, maximum(second, minimum(first, scores[i])))
                g.set(first, maximum(first, scores[i]))
            g.set(merits[group], first + second if size > 1 else first)
        g.barrier()
        with (
            s.each("expert", count) as expert,
            g.when(_rank(g, merits, op.groups, expert // size) >= op.kept_groups),
        ):
            g.set(scores[expert], _NOT_KEPT)
        g.barrier()
    with s.each("expert", count) as expert:
        slot = _rank(g, scores, count, expert)
        with g.when(slot < op.count):
            g.set(s.row(tensor)[slot], expert.to(I32))
    g.barrier()


def _rank(g: WorkGroup, scores: Pointer, count: int, index: Expr) -> Expr:
    """Return how many scores come before the one at `index`. In a tie, the lower index does."""
    own, rank = g.let("own", scores[index]), g.let("rank", I64(0))
    g.unroll(4)
    with g.loop("i", 0, count) as i:
        other = g.let("other", scores[i])
        g.set(rank, rank + where((other > own) | other.equals(own) & (i < index), I64(1), 0))
    return rank


@by_column
def pick(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    x, chosen = map(s.row, experts.Pick.operands(tensor))
    return x[chosen[column].to(I64)]


def normalise(s: Strip, tensor: Tensor) -> None:
    g, op, x = s.g, tensor.op, s.row(*tensor.inputs)
    assert isinstance(op, experts.Normalise)
    peak = None
    if isinstance(op, experts.Softmax):
        peak = g.let("peak", x[0])
        with s.each("i", tensor.width) as i:
            g.set(peak, maximum(peak, x[i]))
        peak = g.reduce("peak", peak, maximum)

    def term(i: Expr) -> Expr:
        return x[i] if peak is None else g.builtin("exp2", F32, (x[i] - peak) * LOG2_E)

    share = s.sum_of(tensor.width, lambda i: magnitude(term(i)), g.item, g.size)
    total = g.reduce("total", share, operator.add)
    with s.each("column", tensor.width) as column:
        g.set(s.row(tensor)[column], term(column) / (total + op.eps))


@by_column
def combine(s: Strip, tensor: Tensor, column: Expr) -> Expr:
    operands, stride = experts.Combine.operands(tensor), experts.padded(tensor.width)
    results, weights = map(s.row, operands)
    slots = operands.weights.width
    return s.sum_of(slots, lambda slot: results[slot * stride + column] * weights[slot], I64(0), 1)


def greedy(s: Strip, tensor: Tensor) -> None:
    """Each work-item finds its own best. It tells NaN by its bits, which no compiler can drop."""
    g, op, (logits,) = s.g, tensor.op, tensor.inputs
    assert isinstance(op, Greedy)
    best, token = g.let("best", F32(_NOT_KEPT)), g.let("token", I64(logits.width))
    largest = g.let("largest", I32(0))
    with s.each("index", logits.width) as index:
        logit = g.let("logit", s.row(logits)[index])
        g.set(largest, maximum(largest, magnitude_bits(logit)))
        is_better = logit > best
        for excluded in op.excluded:
            is_better &= (index < excluded) | (index > excluded)
        g.set(token, where(is_better, index, token))
        g.set(best, where(is_better, logit, best))
    is_highest = best.equals(g.reduce("highest", best, maximum))
    first = g.reduce("first", where(is_highest, token, logits.width).to(I32), minimum)
    is_finite = g.reduce("largest", largest, maximum) < _INFINITY_BITS
    with g.when(g.item.equals(0)):
        g.set(s.row(tensor)[0], where(is_finite & (first < logits.width), first, -1))
