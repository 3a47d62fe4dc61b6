"""Turns a checkpoint into graphs of plain ops, by way of its model family.

A family is one module here, and one line in `registry.py`. The module exports a `TextModel` or a
`VisionModel`, which `model.py` defines. docs/contributing/adding-a-family.md explains how to add
one.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import ValidationError

from lmcast.bundle.manifest import Parameters
from lmcast.errors import SourceError, UsageError, explain
from lmcast.families import multimodal
from lmcast.families.multimodal import Item
from lmcast.families.registry import TEXT_MODELS, VISION_MODELS
from lmcast.formats import F16, I8, Stored
from lmcast.images.tiler import Tiler
from lmcast.ir.entry_points import Entry, OutputName
from lmcast.ir.graph import Graph
from lmcast.nn import draft_head
from lmcast.nn.config import Config
from lmcast.nn.network import PLAIN_IMAGE_ROWS, Network
from lmcast.nn.originals import Original
from lmcast.nn.pooling import SCORE
from lmcast.nn.state import Limits
from lmcast.nn.tower import Tower
from lmcast.nn.vision_config import VisionConfig
from lmcast.nn.weights import Weights
from lmcast.sources import Checkpoint

# The fields in which configs count their experts.
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")

# Training for rewards adds these beside the output head, and they have no effect on it.
_REWARD_HEADS = ("v_head.", "score.")
_HEADS = ("lm_head", "dense.", draft_head.PREFIX, *_REWARD_HEADS)

# This bounds a tower's scratch memory, which is a few rows of its width for each patch.
_MOST_PATCHES = 1 << 16


@dataclass(frozen=True)
class Vision:
    """The validated settings of a checkpoint's image tower and of its image processor."""

    config: VisionConfig
    tiler: Tiler


def read_config(checkpoint: Checkpoint) -> Config:
    """Return the validated config of the checkpoint's text model, or raise SourceError."""
    with _errors_in(checkpoint.config_name):
        config = _text_config(checkpoint.config)
    if config.encoder and not checkpoint.pooling:
        raise SourceError(
            f"{checkpoint.name} is an encoder, and nothing says how it pools a text; lmcast needs "
            "the modules.json that sentence-transformers saves, a GGUF file's pooling_type, or a "
            "classifier with one label"
        )
    if checkpoint.pooling and checkpoint.pooling.mode == "cls" and not config.encoder:
        raise SourceError(f"{checkpoint.name} pools its first token, which sees no other")
    return config


def own_context(checkpoint: Checkpoint, config: Config) -> int:
    """Return the longest sequence that a model is meant for."""
    trained = config.most_positions or config.rope_parameters.context
    return min(trained, (checkpoint.pooling and checkpoint.pooling.longest) or trained)


def _text_config(fields: Mapping[str, Any]) -> Config:
    name = fields.get("model_type")
    known = sorted([*TEXT_MODELS, *VISION_MODELS])
    if name not in known:
        found = f"the model family {name!r} is not supported" if name else "model_type is missing"
        raise ValueError(f"{found}; lmcast compiles: {', '.join(known)}")
    if name in VISION_MODELS:
        return _text_config(multimodal.text_config(VISION_MODELS[name], fields))
    config = TEXT_MODELS[name].config.model_validate(fields)
    if not config.routing:
        _refuse_experts(fields)
    return config


def has_tower(fields: Mapping[str, Any]) -> bool:
    """Return whether a model's config describes an image tower that lmcast can compile."""
    model = VISION_MODELS.get(str(fields.get("model_type")))
    return bool(model and model.tower and fields.get("vision_config") is not None)


def read_vision(checkpoint: Checkpoint, tower_tokens: int | None = None) -> Vision | None:
    """Return the settings of the checkpoint's image tower, or None if it has none to compile.

    `tower_tokens` is the most results for one image, in a tower that takes images of any size.
    """
    fields, tokenizer = checkpoint.config, checkpoint.tokenizer
    if fields.get("vision_config") is None or fields["model_type"] not in VISION_MODELS:
        return None
    if checkpoint.pooling or not (tower := VISION_MODELS[fields["model_type"]].tower):
        warnings.warn(f"only the text model of {fields['model_type']} is used", stacklevel=1)
        return None

    def token_text(id: int) -> str:
        if (text := tokenizer.token(id) if tokenizer else "") is None:
            raise SourceError(f"config.json names the token {id}, which the tokenizer lacks")
        return text

    with _errors_in(checkpoint.config_name):
        config = tower.config.model_validate(fields)
    token_text(config.image_token_id)  # it must exist
    with _errors_in("the image processor's config"):
        # Older checkpoints keep the processor's settings in config.json.
        tiler = config.tiler(checkpoint.processor or fields, token_text)
        if tiler.capacity[0] > _MOST_PATCHES:
            raise ValueError(f"a tile has more than {_MOST_PATCHES:,} patches")
    if tower_tokens:
        tiler = tiler.with_tower_tokens(tower_tokens)
        if tiler.capacity[0] > _MOST_PATCHES:
            raise UsageError(
                f"--tower-tokens {tower_tokens} takes more than the {_MOST_PATCHES:,} patches "
                "that a tower can have"
            )
    return Vision(config, tiler)


def named_tensors(checkpoint: Checkpoint, config: Config) -> Mapping[str, Stored] | None:
    """Return the checkpoint's tensors as its family's graphs take them, if it has weights.

    Those of a draft head are left out.
    """
    return checkpoint.tensors and _arranged(checkpoint, config, of_draft_head=False)


def _arranged(checkpoint: Checkpoint, config: Config, of_draft_head: bool) -> dict[str, Stored]:
    """Return the tensors of the draft head, or else all the others, as the graphs take them."""
    model, tensors = TEXT_MODELS[config.model_type], checkpoint.tensors or {}
    named = {
        model.draft_name(config, n): t for n, t in renamed(checkpoint, config, tensors).items()
    }
    part = {n: t for n, t in named.items() if n.startswith(draft_head.PREFIX) == of_draft_head}
    if checkpoint.pooling and checkpoint.pooling.answers and not of_draft_head:
        part = _with_answer_rows(part, checkpoint.pooling.answers)
    return model.layout.arranged(part, config)


def _with_answer_rows(tensors: dict[str, Stored], answers: list[int]) -> dict[str, Stored]:
    """Add the output head's rows for a reranker's answers, unless the tensors have only those."""
    head = tensors.get("lm_head.weight") or tensors.get("model.embed_tokens.weight")
    if SCORE in tensors or not head:
        return tensors
    if not all(0 <= id < head.shape[0] for id in answers):
        raise SourceError(f"the reranker's answers, {answers}, are not all in its vocabulary")
    return tensors | {SCORE: Stored.joined([head.sliced(range(id, id + 1)) for id in answers])}


def renamed(checkpoint: Checkpoint, config: Config, items: Mapping[str, Item]) -> dict[str, Item]:
    """Rename a checkpoint's tensors or modules to the names that its family's graphs use."""
    model = VISION_MODELS.get(checkpoint.config["model_type"])
    layout = TEXT_MODELS[config.model_type].layout
    found = multimodal.unnested(items, model.towers) if model else items
    if any(name.startswith("layers.") for name in found):  # it was saved without its head
        found = {("" if n.startswith(_HEADS) else "model.") + n: item for n, item in found.items()}
    return layout.renamed(found)


class Built(NamedTuple):
    """The float graph of each of a model's entry points, and the parameters in them."""

    graphs: dict[Entry, Graph]
    parameters: Parameters
    originals: Mapping[str, Original]  # by the name of each of the checkpoint's tensors


def build_graphs(
    checkpoint: Checkpoint, config: Config, vision: Vision | None, limits: Limits
) -> Built:
    """Build the graphs of a model.

    Raises SourceError if a tensor is missing, is left over or has another shape.
    """
    finished = checkpoint.quantised.constants if checkpoint.quantised else ()
    tensors = named_tensors(checkpoint, config)
    # A draft head changes no answer, so one that is malformed is left out and is no error.
    with contextlib.suppress(SourceError):
        tensors = tensors and {**tensors, **_arranged(checkpoint, config, of_draft_head=True)}
    weights = Weights(tensors, finished)
    weights.check_layer_count(config.num_hidden_layers)
    image_rows = vision.config.image_rows if vision else PLAIN_IMAGE_ROWS
    net = Network(weights, limits, image_rows, checkpoint.pooling)
    output = OutputName.POOLED if checkpoint.pooling else OutputName.LOGITS
    graphs = {Entry.STEP: Graph({output: TEXT_MODELS[config.model_type].build(net, config)})}
    active = weights.parameters.active  # a token of text goes through no tower
    if vision:
        if (
            vision.config.uses_cross_attention
            and vision.config.image_token_id >= config.embedding_rows
        ):
            raise SourceError("in config.json, the image's token is not in the embedding table")
        # A tower's keys and values last for one layer, so int8 would save nothing.
        tower = Tower(weights, F16 if limits.kv == I8 else limits.kv, vision.tiler.capacity[0])
        results = vision.config.tower(tower, vision.tiler, config.hidden_size)
        graphs[Entry.TOWER] = Graph({Entry.TOWER.tensor_name(OutputName.RESULTS): results})
    if net.image_caches:
        graphs[Entry.CROSS] = Graph(net.image_caches)
    if model := VISION_MODELS.get(checkpoint.config["model_type"]):
        left_out = model.unused_modules + (() if vision else model.image_modules)
        weights.ignore(*(f"{module}." for module in left_out))
    parameters = weights.parameters.changed(active=active)
    if net.build_draft_head and limits.draft_head:
        with contextlib.suppress(SourceError):
            graphs[Entry.DRAFT] = net.build_draft_head()
    weights.ignore(draft_head.PREFIX, *_REWARD_HEADS)
    weights.ignore(*(f"{head}." for head in TEXT_MODELS[config.model_type].task_heads))
    weights.check_all_used()
    return Built(graphs, parameters, weights.originals)


@contextlib.contextmanager
def _errors_in(file: str) -> Iterator[None]:
    """Turn a failed validation into a SourceError that names the file."""
    try:
        yield
    except ValidationError as cause:
        raise SourceError(f"in {file}, {explain(cause)}") from cause
    except ValueError as cause:
        raise SourceError(f"in {file}, {cause}") from cause


def _refuse_experts(fields: Mapping[str, Any]) -> None:
    """Raise ValueError if the config of a dense family describes experts."""
    counts = {name: fields[name] for name in _EXPERT_COUNTS if isinstance(fields.get(name), int)}
    evidence = {name: count for name, count in counts.items() if count > 1}
    if fields.get("enable_moe_block") is not None:  # a switch overrides the counts
        evidence = {"enable_moe_block": "true"} if fields["enable_moe_block"] else {}
    for name, value in evidence.items():
        raise ValueError(
            f"{name} is {value}, as in a mixture-of-experts model, but the family "
            f"{fields['model_type']} has no experts"
        )
