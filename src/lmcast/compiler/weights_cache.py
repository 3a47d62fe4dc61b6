"""Keeps one copy of each model's quantised weights in the cache, for all that is built from them.

The key names nothing that only building reads, and no release of lmcast. So weights are quantised
again only for another model, other formats, another calibration or another `INDEX_VERSION`.
"""

import contextlib
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import msgspec

from lmcast.bundle.index import INDEX_FILE, INDEX_VERSION, Index
from lmcast.bundle.manifest import WEIGHTS_FILE
from lmcast.cache import WEIGHTS, entry_name, key_of, note_use
from lmcast.compiler.inputs import Inputs
from lmcast.compiler.lowering import float_model
from lmcast.compiler.options import Options
from lmcast.compiler.pipeline import checked_plan, quantise_into
from lmcast.errors import BundleError, UsageError
from lmcast.files import checksum_of, private_cache_folder, read_text, writing
from lmcast.outputs.drafts import drafting, sync
from lmcast.outputs.privacy import restrict
from lmcast.quantise.calibration.text import Sampler
from lmcast.quantise.default_formats import has_compact_int4
from lmcast.quantise.rotation import wants_rotation
from lmcast.sources.quantised import Quantised

_INDEX_CHECKSUM = f"{INDEX_FILE}.xxh3"


def with_cached_weights(inputs: Inputs, options: Options, show: bool, sample: Sampler) -> Inputs:
    """Return the inputs with the cache's weights, which are quantised first if it has none."""
    checkpoint = inputs.checkpoint
    name = entry_name(checkpoint.name, _key(inputs, options))
    with writing(Path(name)):
        folder = private_cache_folder(WEIGHTS) / name
    note_use(folder, checkpoint.name)
    if not (quantised := _opened(folder)):
        checked_plan(checkpoint, options)
        with writing(folder):
            _store(inputs, folder, options, show, sample)
        quantised = Quantised(folder, _read_index(folder))
    return replace(inputs, checkpoint=checkpoint.with_quantised(quantised))


def _key(inputs: Inputs, options: Options) -> str:
    """Return a key of all that decides the weights. A default format counts as the one it means."""
    checkpoint = inputs.checkpoint
    with warnings.catch_warnings(action="ignore"):  # the build gives the same ones
        model = float_model(replace(checkpoint, open_tensors=lambda: None), options)
    count, pools = model.parameters.total, checkpoint.pooling is not None
    settings = options.resolve(model.limits, count, checkpoint.is_converted, pools)
    text, arithmetic = options.calibrate, options.arithmetic
    stated = arithmetic.weights, arithmetic.is_static and arithmetic.activations
    return key_of(
        INDEX_VERSION,
        (checkpoint.name, inputs.fingerprint, options.lora_base, bool(model.vision)),
        (settings.quant, has_compact_int4(settings), options.group),
        wants_rotation(model.config, settings),
        (options.size, list(options.formats.items())),
        read_text(text, UsageError) if isinstance(text, Path) else text,
        *([*stated, options.quant, options.activations] if any(stated) else ()),
    )


def _opened(folder: Path) -> Quantised | None:
    """Return the weights in a folder of the cache. If they are damaged, remove them."""
    if not folder.exists():
        return None
    with contextlib.suppress(OSError, ValueError, BundleError):
        if checksum_of(folder / INDEX_FILE) == (folder / _INDEX_CHECKSUM).read_text():
            (quantised := Quantised(folder, _read_index(folder))).check()
            return quantised
    shutil.rmtree(folder, ignore_errors=True)
    return None


def _read_index(folder: Path) -> Index:
    return msgspec.json.decode((folder / INDEX_FILE).read_bytes(), type=Index)


def _store(inputs: Inputs, folder: Path, options: Options, show: bool, sample: Sampler) -> None:
    """Quantise a model into a folder, which appears whole or not at all."""
    with drafting(folder.parent) as draft:
        quantise_into(inputs, draft, options, show, sample)
        (draft / _INDEX_CHECKSUM).write_text(checksum_of(draft / INDEX_FILE))
        restrict(draft / WEIGHTS_FILE, inputs.local_paths)
        for path in (*draft.iterdir(), draft):
            sync(path)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # otherwise another process has just stored the same weights
                raise
