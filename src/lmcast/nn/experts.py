"""The mixture-of-experts layer: a router, and the MLPs among which it chooses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lmcast.ir.experts import Combine, ExpertMatmul, Normalise, Pick, Route, Sigmoid, Softmax
from lmcast.ir.ops import Add, Matmul, Mul, Scale
from lmcast.ir.tensor import Op, Tensor
from lmcast.nn.config import ACTIVATIONS, Activation
from lmcast.nn.decoder import Block
from lmcast.nn.layers import Layers
from lmcast.nn.routing import Routing

# Takes the result of each projection of an MLP's input, and gives the down projection's input.
Gating = Callable[..., Tensor]


class Choice(NamedTuple):
    """The experts of each row, and the weights of their results. Both are [rows, slots]."""

    routing: Routing
    experts: Tensor
    weights: Tensor


def route(
    net: Layers,
    name: str,
    x: Tensor,
    routing: Routing,
    bias: bool = False,
    correction: str | None = None,
) -> Choice:
    """Choose each row's experts with the router of this name.

    `correction` names a vector that is added to sigmoid scores for the choice alone.
    """
    logits = Matmul()(x, net.weights.router(f"{name}.weight", routing.count, x.width))
    logits = Add()(logits, net.weights.take(f"{name}.bias", routing.count)) if bias else logits
    best = Route(routing.active, routing.groups, routing.kept_groups)
    if routing.scores == "sigmoid":
        scores = Sigmoid()(logits)
        shift = net.weights.take(correction, routing.count) if correction else None
        weights = Pick()(scores, experts := best(Add()(scores, shift) if shift else scores))
        weights = Normalise(routing.epsilon)(weights) if routing.normalises else weights
    elif routing.normalises:  # which is the softmax of the chosen logits alone
        weights = Softmax()(Pick()(logits, experts := best(logits)))
    else:
        weights = Pick()(Softmax()(logits), experts := best(logits))
    return Choice(
        routing, experts, weights if routing.scale == 1 else Scale(routing.scale)(weights)
    )


def gated_by(activation: Op) -> Gating:
    """Return the usual gating: activation(gate) × up."""
    return lambda gate, up: Mul()(activation(gate), up)


def run_experts(
    net: Layers,
    name: str,
    x: Tensor,
    choice: Choice,
    width: int,
    gating: Gating,
    bias: bool = False,
    inputs: Sequence[str] = ("gate_proj", "up_proj"),
) -> Tensor:
    """Return the weighted sum of the chosen experts, which are MLPs of this width.

    `inputs` names the projections whose results `gating` takes. An MLP without a gate has one.
    Their tensors are `name.gate_proj.weight` and so on, as `families.layouts` arranges them.
    """
    count, active = choice.routing.count, choice.routing.active

    def project(part: str, h: Tensor, rows: int, columns: int, depth: int) -> Tensor:
        stack = net.weights.stack(f"{name}.{part}.weight", (count, rows, columns), depth, active)
        biases = (
            net.weights.stacked_bias(f"{name}.{part}.bias", count, rows, active) if bias else None
        )
        return ExpertMatmul(count, count).apply((h, stack, choice.experts, biases))

    h = gating(*(project(part, x, width, x.width, x.width) for part in inputs))
    results = project("down_proj", h, x.width, width, h.width // active)
    return Combine(x.width)(results, choice.weights)


def experts_block(
    net: Layers,
    routing: Routing,
    width: int,
    activation: Activation,
    module: str = "mlp",
    router: str = "gate",
    correction: str | None = None,
) -> Block:
    """Return a block whose router, experts and correction of the scores are in one module."""

    def block(index: int, layer: str, x: Tensor) -> Tensor:
        name, gating = f"{layer}.{module}", gated_by(ACTIVATIONS[activation])
        shift = correction and f"{name}.{correction}"
        choice = route(net, f"{name}.{router}", x, routing, correction=shift)
        return run_experts(net, f"{name}.experts", x, choice, width, gating)

    return block
