"""The form that a scan takes on one whole sequence, with its gradient."""

from dataclasses import dataclass

import numpy as np

from lmcast.formats import Array
from lmcast.ir.recurrent import Scan
from lmcast.ir.tensor import Tensor, Type
from lmcast.quantise.calibration.stateless_op import StatelessOp

# The backward pass keeps the matrices before every so many rows, and computes the others again.
_SEGMENT = 16


@dataclass(frozen=True)
class StatelessScan(StatelessOp):
    """A `Scan` of one whole sequence. Its operands are q, k, v, the decays and the strengths."""

    is_delta: bool

    def infer(self, inputs: tuple[Tensor, ...]) -> Type:
        _, _, values, _, _ = inputs
        return values.type

    def evaluate(self, inputs: list[Array]) -> Array:
        q, *updates = _with_own_keys(inputs)
        matrices, result = _zeros(inputs), np.empty(inputs[2].shape, np.float32)
        for row in range(len(q)):
            Scan(self.is_delta).update(matrices, *(x[row] for x in updates))
            result[row] = _read(matrices, q[row])
        return result

    def backward(self, inputs: list[Array], gradient: Array) -> list[Array]:
        q, *updates = _with_own_keys(inputs)
        (k, v, decays, strengths), found = updates, [np.zeros_like(x) for x in (q, *updates)]
        dq, dk, dv, d_decays, d_strengths = found

        def states(first: Array, rows: range) -> list[Array]:
            """Return the matrices before each of some rows, and after the last."""
            kept = [first]
            for row in rows:
                kept.append(kept[-1].copy())
                Scan(self.is_delta).update(kept[-1], *(x[row] for x in updates))
            return kept

        segments = [range(len(q))[start:][:_SEGMENT] for start in range(0, len(q), _SEGMENT)]
        firsts = [_zeros(inputs)]
        for rows in segments[:-1]:
            firsts.append(states(firsts[-1], rows)[-1])
        carried = _zeros(inputs)  # the gradient of the matrices
        for rows in reversed(segments):
            kept = states(firsts.pop(), rows)
            for row in reversed(rows):
                after, before, decay = kept.pop(), kept[-1], decays[row, :, None]
                dq[row] = _read(after.mT, gradient[row])
                carried += q[row, :, :, None] * gradient[row, :, None]
                new = v[row] - _read(before, k[row]) * decay if self.is_delta else v[row]
                d_added = _read(carried, k[row])
                dk[row] = _read(carried.mT, new * strengths[row, :, None])
                dv[row], d_strengths[row] = (
                    d_added * strengths[row, :, None],
                    np.vecdot(d_added, new),
                )
                if self.is_delta:
                    dk[row] -= _read(before.mT, dv[row]) * decay
                    carried -= k[row, :, :, None] * dv[row, :, None]
                d_decays[row] = np.vecdot(carried, before).sum(axis=1)
                carried *= decay[..., None]
        shared = (*inputs[0].shape[:2], -1, q.shape[2])
        return [dq.reshape(shared).sum(axis=2), dk.reshape(shared).sum(axis=2), *found[2:]]


def _with_own_keys(inputs: list[Array]) -> list[Array]:
    """Return a scan's operands with the queries and the keys repeated for each head."""
    q, k, v, *gates = inputs
    return [*(np.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k)), v, *gates]


def _zeros(inputs: list[Array]) -> Array:
    _, k, v, _, _ = inputs
    return np.zeros((v.shape[1], k.shape[2], v.shape[2]), np.float32)


def _read(matrices: Array, vectors: Array) -> Array:
    """Return the product of each head's vector and its matrix."""
    return np.asarray((vectors[:, None] @ matrices)[:, 0])
