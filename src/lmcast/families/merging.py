"""Merges an adapter into its base model. Each matrix is merged only when its rows are read."""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from lmcast.errors import SourceError
from lmcast.families import read_config, renamed
from lmcast.families.adapters import depth_of, halved_factors, renamed_adapter
from lmcast.families.layouts import as_slice, halved, stack_of
from lmcast.families.registry import TEXT_MODELS
from lmcast.formats import Array, Stored
from lmcast.nn.config import Config
from lmcast.sources import Checkpoint
from lmcast.sources.identity import is_same_model
from lmcast.sources.lora import Adapter, Factors, TokenRows

_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def merged(base: Checkpoint, adapter: Adapter, name: str) -> Checkpoint:
    """Return a base model with the config and the tensors that merging an adapter gives it.

    Errors call the adapter `name`.
    """
    config = read_config(base)
    adapter = renamed_adapter(adapter, base, config)

    def open_tensors() -> Mapping[str, Stored] | None:
        if (tensors := base.tensors) is None:
            return None
        try:
            return _merged_tensors(base, config, adapter, tensors)
        except _Misfit as problem:
            trained_on = adapter.config.base_model_name_or_path
            is_other = bool(trained_on) and not is_same_model(base, trained_on)
            made = f"; it was trained on {trained_on}" * is_other
            raise SourceError(
                f"the adapter {name} does not fit {base.name}: {problem}{made}"
            ) from None

    added = _added_rows(adapter, config)
    if added > 0 and getattr(config, "hidden_size_per_layer_input", None):
        raise SourceError(
            f"the adapter {name} adds tokens, which a model with an embedding for each layer has "
            "no rows for; merge it with PEFT's merge_and_unload, and compile that"
        )
    fields = _with_vocabulary(base.config, config.vocab_size + added)
    return replace(base, config=fields, open_tensors=open_tensors, is_converted=False, base=base)


class _Misfit(Exception):
    """An adapter does not fit a model, for the reason in the message."""


def _added_rows(adapter: Adapter, config: Config) -> int:
    """Return by how many tokens the vocabulary was resized for training, which may be negative."""
    for name, rows in ((_HEAD, config.vocab_size), (_TABLE, config.embedding_rows)):
        if name in adapter.saved and adapter.saved[name].shape:
            return adapter.saved[name].shape[0] - rows
    trained = adapter.token_rows.get(_TABLE.removesuffix(".weight"))
    return len({id for id in trained.tokens if id >= config.embedding_rows}) if trained else 0


def _with_vocabulary(fields: Mapping[str, Any], size: int) -> dict[str, Any]:
    if isinstance(inner := fields.get("text_config"), dict):
        return {**fields, "text_config": inner | {"vocab_size": size}}
    return {**fields, "vocab_size": size}


def _merged_tensors(
    base: Checkpoint, config: Config, adapter: Adapter, tensors: Mapping[str, Stored]
) -> dict[str, Stored]:
    """Return the merged model's tensors, under the base's own names."""
    own_names = renamed(base, config, {name: name for name in tensors})
    found = {name: tensors[own] for name, own in own_names.items()}
    layout = TEXT_MODELS[config.model_type].layout
    if not any(layout.gate_and_up and layout.gate_and_up in name for name in found):
        modules = layout.cut_apart(adapter.modules, halved_factors)
        adapter = replace(adapter, modules=modules, saved=layout.cut_apart(adapter.saved, halved))
    if (
        adapter.config.has_every_layer
        and 0 < (depth := depth_of(adapter.modules)) < config.num_hidden_layers
        and not is_same_model(base, adapter.config.base_model_name_or_path)
    ):
        raise _Misfit(f"it ends after {depth} layers")

    is_tied = (_TABLE in found) != (_HEAD in found)
    if is_tied:  # each may be changed apart from the other
        adapter = _with_tied_changes(adapter)
        found[_TABLE] = found[_HEAD] = found.get(_TABLE) or found[_HEAD]
    if added := _added_rows(adapter, config):
        _resize(found, adapter, added)
    for name, tensor in adapter.saved.items():
        if tensor.shape != (shape := _existing(found, name).shape):
            raise _Misfit(f"its {name} has the shape {list(tensor.shape)}, and not {list(shape)}")
        found[name] = tensor
    for module, trained in adapter.token_rows.items():
        name = f"{module}.weight"
        found[name] = _with_rows(_existing(found, name), trained, name)
    for module, factors in adapter.modules.items():
        found[f"{module}.weight"] = _updated(_existing(found, f"{module}.weight"), factors, module)
        if factors.bias:
            found[f"{module}.bias"] = _sum(_existing(found, f"{module}.bias"), factors.bias)
    if adapter.stacks:
        _update_experts(found, config, adapter)
    if is_tied and found[_TABLE] is found[_HEAD]:
        del found[_HEAD if _TABLE in own_names else _TABLE]
    return {own_names.get(name, name): tensor for name, tensor in found.items()}


def _update_experts(found: dict[str, Stored], config: Config, adapter: Adapter) -> None:
    """Stack a model's experts as its graph takes them, and add to each expert its own update.

    An expert has adjacent rows of the first factor, and every n-th column of the second. The shape
    of their product tells which of the layer's stacks it is for.
    """
    release = [int(number) for number in re.findall(r"\d{1,9}", adapter.config.peft_version)]
    if release < [0, 19] and config.model_type != "gpt_oss":
        raise _Misfit(
            "PEFT before 0.19 held the factors of experts the other way round; merge it with the "
            "PEFT that trained it"
        )
    layout, names = TEXT_MODELS[config.model_type].layout, [n for n in found if ".experts." in n]
    found |= layout.arranged({name: found.pop(name) for name in names}, config)
    for wrapped, factors in adapter.stacks.items():
        module = wrapped.replace(".base_layer", "")
        count, width, inner = _existing(found, f"{module}.down_proj.weight").shape
        shape, (rank, spare) = (
            (factors.up.shape[0], factors.down.shape[1]),
            divmod(factors.down.shape[0], count),
        )
        parameters = {(inner, width): "up_proj", (2 * inner, width): "gate_up_proj"}
        parameters = {} if spare else parameters | {(width, inner): "down_proj"}
        if not (parameter := parameters.get(shape)):
            raise _Misfit(f"its factors for {module} fit none of the experts' matrices")
        scale = partial(np.multiply, adapter.config.scale(f"{module}.{parameter}", rank))
        is_fused = parameter == "gate_up_proj"
        for part, rows in (
            layout.halves(shape[0]) if is_fused else {parameter: range(shape[0])}
        ).items():
            name, experts = f"{module}.{part}.weight", []
            for index, matrix in enumerate(_existing(found, name).matrices()):
                down = factors.down.sliced(range(index * rank, (index + 1) * rank))
                up = _columns(factors.up, as_slice(rows), slice(index, None, count)).changed(scale)
                experts.append(_updated(matrix, Factors(down, up, False), name))
            found[name] = stack_of(experts)


def _columns(matrix: Stored, rows: slice, columns: slice) -> Stored:
    shape = np.broadcast_to(False, matrix.shape)[rows, columns].shape
    return Stored(shape, lambda part: _whole(matrix)[rows, columns][part])


def _with_tied_changes(adapter: Adapter) -> Adapter:
    """Give a tied head and table whatever changed their shared weights, and is saved only once.

    That is a resized copy, and the rows of trained tokens. LoRA's factors, and a module that was
    trained whole, change only their own module.
    """
    saved, token_rows = dict(adapter.saved), dict(adapter.token_rows)
    for one, other in ((_TABLE, _HEAD), (_HEAD, _TABLE)):
        module, other_module = (name.removesuffix(".weight") for name in (one, other))
        if one in adapter.saved and not adapter.config.was_trained_whole(module):
            saved.setdefault(other, saved[one])
        if module in token_rows and not adapter.config.was_trained_whole(other_module):
            token_rows.setdefault(other_module, token_rows[module])
    return replace(adapter, saved=saved, token_rows=token_rows)


def _resize(found: dict[str, Stored], adapter: Adapter, added: int) -> None:
    """Resize the table and the head as `transformers` does: a new row is the mean of the old."""
    resized = cache(lambda matrix: _with_mean_rows(matrix, matrix.shape[0] + added))
    for name in (_TABLE, _HEAD):
        trained = adapter.token_rows.get(name.removesuffix(".weight"))
        count, found[name] = _existing(found, name).shape[0], resized(found[name])
        new = set(range(count, count + added)).difference(trained.tokens if trained else ())
        if new and name not in adapter.saved:
            message = f"the adapter has no rows in {name} for {len(new)} of its new tokens"
            warnings.warn(f"{message}, so they get the mean of the others", stacklevel=1)


def _with_mean_rows(matrix: Stored, rows: int) -> Stored:
    count, padded = matrix.shape[0], matrix.padded(rows, matrix.shape[1])

    @cache
    def mean() -> Array:
        sums = (matrix.read(part).sum(0, dtype=np.float64) for part in matrix.slabs())
        return np.asarray(sum(sums) / count)

    def fetch(part: slice) -> Array:
        values, first = padded.read(part), max(0, count - part.indices(rows)[0])
        if first < len(values):
            values[first:] = mean()
        return values

    return Stored(padded.shape, fetch)


def _existing(tensors: Mapping[str, Stored], name: str) -> Stored:
    if name not in tensors:
        raise _Misfit(f"it changes {name}, which the model does not have")
    return tensors[name]


def _with_rows(matrix: Stored, trained: TokenRows, name: str) -> Stored:
    """Return a table or a head in which some tokens have other rows."""
    tokens, count = np.array(trained.tokens, np.int64), matrix.shape[0]
    if trained.rows.shape[1:] != matrix.shape[1:] or tokens.max(initial=0) >= count:
        raise _Misfit(f"its trained tokens do not fit {name}, which is {list(matrix.shape)}")

    def fetch(part: slice) -> Array:
        start, stop, _ = part.indices(count)
        values, inside = matrix.read(part).copy(), (start <= tokens) & (tokens < stop)
        values[tokens[inside] - start] = _whole(trained.rows)[inside]
        return values

    return Stored(matrix.shape, fetch)


def _updated(weights: Stored, factors: Factors, module: str) -> Stored:
    """Return a module's weights with LoRA's update added and, for DoRA, with their new lengths."""
    count, width = weights.shape[0] if weights.shape else 0, math.prod(weights.shape[1:])
    expected = (width, count) if factors.is_table else (count, width)
    if (found := (factors.up.shape[0], factors.down.shape[1])) != expected:
        sizes = (" × ".join(map(str, shape)) for shape in (found, expected))
        raise _Misfit("its {} is {}, and the model's is {}".format(module, *sizes))

    def summed(rows: slice) -> Array:
        down, up = _whole(factors.down), _whole(factors.up)
        update = down[:, rows].T @ up.T if factors.is_table else up[rows] @ down
        return np.asarray(weights.read(rows).reshape(update.shape) + update)

    @cache
    def column_lengths() -> Array:
        squares = (np.square(summed(rows), dtype=np.float64).sum(0) for rows in weights.slabs())
        return np.asarray(np.sqrt(sum(squares)), np.float32)

    def fetch(rows: slice) -> Array:
        values = summed(rows)
        if factors.magnitudes and factors.is_table:  # a table's outputs are its columns
            values *= _whole(factors.magnitudes) / column_lengths()
        elif factors.magnitudes:
            lengths = np.linalg.norm(values, axis=1).clip(np.finfo(np.float32).tiny)
            values = values / lengths[:, None] * _whole(factors.magnitudes)[rows, None]
        return values.reshape(-1, *weights.shape[1:])

    return Stored(weights.shape, fetch)


def _sum(first: Stored, second: Stored) -> Stored:
    return Stored(first.shape, lambda rows: first.read(rows) + second.read(rows))


@lru_cache(maxsize=16)
def _whole(tensor: Stored) -> Array:
    """Read all of one of an adapter's small tensors, which each slab of a matrix needs."""
    return tensor.read()
