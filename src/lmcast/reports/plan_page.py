"""Renders a plan as one self-contained HTML page. This lays out the drawings for `plan.html`."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmcast.bundle.advice import DoesNotFit
from lmcast.bundle.manifest import LaunchEntry, Manifest, OpEntry
from lmcast.reports.pages import render_page
from lmcast.reports.plan import Report
from lmcast.units import in_units

# A node's size, and the steps between nodes, in pixels.
NODE_WIDTH, NODE_HEIGHT = 216, 40
COLUMN, ROW, MARGIN = 232, 58, 14


@dataclass(frozen=True)
class Node:
    """An op in the drawing of a layer. `x` is its centre, and `y` its top."""

    op: OpEntry
    note: str  # the weights or the state that the op reads, or else its type
    x: float
    y: float
    uses_state: bool


@dataclass(frozen=True)
class Box:
    """The shaded box around the ops of one launch."""

    index: int
    launch: LaunchEntry
    y: float
    height: float


@dataclass(frozen=True)
class Drawing:
    """The graph of one layer, laid out in pixels."""

    width: float
    height: float
    boxes: list[Box]
    nodes: list[Node]
    edges: list[str]  # SVG paths


def plan_page(report: Report, refusal: DoesNotFit | None = None) -> str:
    """Return a report as HTML, with the reason and the remedies if it does not fit `--memory`."""
    manifest = report.manifest
    return render_page(
        "plan.html",
        runs=_runs,
        report=report,
        refusal=refusal,
        manifest=manifest,
        layers=[(kind, _draw(manifest, kind.launches)) for kind in report.layer_kinds],
        node_width=NODE_WIDTH,
        node_height=NODE_HEIGHT,
    )


def _draw(manifest: Manifest, indices: range) -> Drawing:
    """Lay launches out down the page. In each, an op lies a row below the last that feeds it."""
    rows: list[list[OpEntry]] = []
    boxes: list[Box] = []
    for index in indices:
        launch, top, depths = manifest.launches[index], len(rows), dict[str, int]()
        for op in launch.ops:
            depths[op.output] = 1 + max(depths.get(name, -1) for name in op.inputs)
            if top + depths[op.output] == len(rows):
                rows.append([])
            rows[top + depths[op.output]].append(op)
        y: float = top * ROW + len(boxes) * 2 * MARGIN
        boxes.append(Box(index, launch, y + 2, (len(rows) - top) * ROW + MARGIN))

    width = max(2, *map(len, rows)) * COLUMN + 6 * MARGIN
    nodes: dict[str, Node] = {}
    edges, states = [], {name for state in manifest.state for name in state.tensors}
    for level, row in enumerate(rows):
        box = next(n for n, b in enumerate(boxes) if row[0] in b.launch.ops)
        y = level * ROW + box * 2 * MARGIN + 1.6 * MARGIN
        row.sort(key=lambda op: next((nodes[n].x for n in op.inputs if n in nodes), 0))
        for place, op in enumerate(row):
            x = width / 2 + (place - (len(row) - 1) / 2) * COLUMN
            node = Node(op, _note(manifest, op), x, y, not states.isdisjoint(op.inputs))
            edges += [_edge(nodes[name], node, width) for name in op.inputs if name in nodes]
            nodes[op.output] = node
    return Drawing(width, boxes[-1].y + boxes[-1].height + 2, boxes, list(nodes.values()), edges)


def _note(manifest: Manifest, op: OpEntry) -> str:
    for name in op.inputs:
        tensor = manifest.tensors.get(name)
        if tensor and tensor.buffer != "inputs" and len(tensor.shape) > 1:
            short = name.replace(".weight", "").rpartition(".")[2].partition("[")[0]
            return f"{short}: {tensor.format.removesuffix('-transposed')}, {in_units(tensor.size)}"
    return op.type


def _edge(source: Node, target: Node, width: float) -> str:
    """Return an edge's SVG path: straight down to the next row, or else round the nearer side."""
    if target.y - source.y < 2 * ROW:
        top, middle = source.y + NODE_HEIGHT, (source.y + NODE_HEIGHT + target.y) / 2
        return f"M{source.x} {top}C{source.x} {middle} {target.x} {middle} {target.x} {target.y}"
    sign = -1 if source.x < width / 2 else 1
    lane = MARGIN if target.y - source.y > 4 * ROW else 2 * MARGIN
    side, below = width / 2 + sign * (width / 2 - lane), source.y + (NODE_HEIGHT + ROW) / 2
    end = f"V{target.y + NODE_HEIGHT / 2}H{target.x + sign * NODE_WIDTH / 2}"
    return f"M{source.x} {source.y + NODE_HEIGHT}V{below}H{side}{end}"


def _runs(numbers: Sequence[int]) -> str:
    """Write numbers as ranges, so that 0, 1, 2, 5 becomes "0–2, 5"."""
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(f"{a}–{b}" if b > a else str(a) for a, b in zip(starts, ends, strict=True))
