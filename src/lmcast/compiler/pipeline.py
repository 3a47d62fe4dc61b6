"""The top level of a compile, which runs its stages in order.

It plans the model (`lowering`, `arrange` and `planning`), measures and calibrates the weights if
that is asked for, compiles the kernels, packs the weights, and publishes the bundle. With weights
that are quantised already it only builds the programs, and links or copies the weights.
"""

import contextlib
import hashlib
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from lmcast.bundle import configs
from lmcast.bundle import manifest as entries
from lmcast.bundle.index import INDEX_FILE
from lmcast.bundle.origin import Origin, remember
from lmcast.bundle.read import open_bundle
from lmcast.bundle.write import describe as describe_file
from lmcast.bundle.write import holds_recipe, publishing
from lmcast.compiler.budget import plan_within_memory
from lmcast.compiler.describe import describe
from lmcast.compiler.device_files import write_device_files
from lmcast.compiler.inputs import Inputs
from lmcast.compiler.libraries import Libraries
from lmcast.compiler.lowering import UNTUNED, Tuning, lower
from lmcast.compiler.native_data import Data
from lmcast.compiler.options import Options
from lmcast.compiler.parts import checked_stage, chosen_parts, output_folder, write_parts
from lmcast.compiler.planning import Planned
from lmcast.compiler.rebuild import build_options
from lmcast.compiler.samples import check_sample_prompt, with_samples
from lmcast.compiler.standalone import write_standalone
from lmcast.compiler.standalone_text import TextTables
from lmcast.compiler.weight_files import Linked, has_index, link_weights, write_index, write_weights
from lmcast.devices.library.segments import RunsFromC
from lmcast.devices.registry import device_errors
from lmcast.errors import LmcastError, UsageError
from lmcast.files import read_text, writing
from lmcast.ir.entry_points import Entry
from lmcast.native.text import NotExact
from lmcast.progress import Workers
from lmcast.quantise.calibration import Tuner, open_tuner
from lmcast.quantise.calibration.text import BATCH, FileText, GeneratedText, Sampler
from lmcast.quantise.recipe import recipe_text
from lmcast.quantise.weight_formats import require_rounding, size_candidates
from lmcast.sources import Checkpoint
from lmcast.units import in_units


def compile_bundle(
    inputs: Inputs,
    destination: Path,
    options: Options,
    show: bool,
    sample: Sampler,
    force: bool = False,
) -> None:
    """Compile a checkpoint into a bundle, or into the loose files that the options ask for.

    `show` turns progress on, and `sample` generates text for calibration. `force` lets loose files
    replace edited ones. A bundle never replaces anything but a bundle.
    """
    checkpoint, workers = inputs.checkpoint, options.workers(show)
    planned, stage = checked_plan(checkpoint, options)
    _warn_unless_it_fits(planned)
    if options.executable:
        _require_chat(checkpoint, planned, options)
    if checkpoint.quantised:
        checkpoint.quantised.check()
    with (
        writing(destination),
        tuned(checkpoint, planned, options, workers, sample) as (planned, tuning),
    ):
        planned = with_samples(checkpoint, planned, options.sample_prompt)
        if not options.makes_bundle:
            with output_folder(destination, inputs, planned, force).writing() as draft:
                write_parts(planned, chosen_parts(planned, options.only), stage, draft, workers)
                inputs.require_unchanged()
            return
        with publishing(destination, options.recipe, inputs.local_paths) as folder:
            _write_recipe(checkpoint, options, planned, tuning, destination, folder)
            planned, linked = link_weights(planned, checkpoint.quantised, folder)
            size = sum(rank.sizes["weights"] for rank in (planned, *planned.others))
            size -= sum(file.entry.size for file in linked.values())
            _require_room(folder, size, destination)
            manifest = _write_bundle(checkpoint, planned, options, folder, workers, linked)
            inputs.require_unchanged()
    origin = inputs.origin or Origin(checkpoint.name, checkpoint.mmproj, base=options.base)
    adapters = origin.adapters | {name: str(path) for name, path in options.lora.items()}
    remember(destination, manifest, origin.changed(device=options.device, adapters=adapters))


def quantise_into(
    inputs: Inputs, folder: Path, options: Options, show: bool, sample: Sampler
) -> None:
    """Write only the weights and their index into an empty folder, laid out for the CPU."""
    checkpoint, workers = inputs.checkpoint, options.workers(show)
    options = options.for_weights_alone()
    planned = plan_within_memory(checkpoint, options)
    with tuned(checkpoint, planned, options, workers, sample) as (planned, tuning):
        _write_recipe(checkpoint, options, planned, tuning, folder, folder)
        _require_room(folder, planned.sizes["weights"], folder.parent.parent)
        write_weights(planned.plan, path := folder / entries.WEIGHTS_FILE, workers)
        source = _source(checkpoint, describe(checkpoint, planned), options)
        write_index(planned, source, {}, {path.name: describe_file(path)}, {}, folder)
        inputs.require_unchanged()


def checked_plan(checkpoint: Checkpoint, options: Options) -> tuple[Planned, str]:
    """Return a plan and the stage to stop after, or refuse the options before any slow work."""
    planned = plan_within_memory(checkpoint, options)
    stage = checked_stage(planned, options.stop_after)
    chosen_parts(planned, options.only)
    check_sample_prompt(checkpoint, planned, options.sample_prompt)
    if (
        (device := planned.lowered.device)
        and options.makes_bundle
        and not device.compiles_without_hardware
    ):
        with device_errors(device.name, "find its hardware"):
            device.hardware()
    return planned, stage


@contextlib.contextmanager
def tuned(
    checkpoint: Checkpoint, planned: Planned, options: Options, workers: Workers, sample: Sampler
) -> Iterator[tuple[Planned, Tuning]]:
    """Yield the plan and the tuning that `--size` and `--calibrate` lead to.

    The calibrated weights last only as long as the block.
    """
    tuning = UNTUNED
    if checkpoint.quantised:
        yield planned, tuning
        return
    if options.calibrate and not options.arithmetic.is_static:
        whole = lower(checkpoint, options) if planned.others else planned.lowered
        require_rounding(whole.graphs[Entry.STEP], whole.formats)
    with contextlib.ExitStack() as stack:
        if options.size or options.calibrate:
            tuner = stack.enter_context(tuner_for(checkpoint, options.calibrate, workers, sample))
            if options.size:
                candidates = size_candidates(options.group, options.arithmetic)
                tuning = Tuning(tuner.costs(candidates, bool(options.calibrate)))
            if options.calibrate:
                formats = lower(checkpoint, options, tuning).formats
                calibrating = tuner.calibrated(formats, options.arithmetic)
                tuning = Tuning(tuning.costs, *stack.enter_context(calibrating))
            planned = plan_within_memory(checkpoint, options, tuning)
        yield planned, tuning


def tuner_for(
    checkpoint: Checkpoint, text: Path | bool, workers: Workers, sample: Sampler
) -> contextlib.AbstractContextManager[Tuner]:
    """Open a tuner on a file's text or, without one, on text that the model writes in int8."""
    if isinstance(text, Path):
        return open_tuner(checkpoint, FileText.read(text, checkpoint), workers)

    def compile_draft(folder: Path, context: int) -> None:
        options = Options(quant="int8", context=context, batch=BATCH, images=0, jobs=workers.jobs)
        with warnings.catch_warnings(action="ignore"):
            compile_bundle(Inputs(checkpoint, {}), folder, options, workers.show, sample)

    return open_tuner(checkpoint, GeneratedText(checkpoint, compile_draft, sample), workers)


def _write_bundle(
    checkpoint: Checkpoint,
    planned: Planned,
    options: Options,
    folder: Path,
    workers: Workers,
    linked: Linked,
) -> entries.Manifest:
    """Write one rank's files into a folder, with any other ranks' in subfolders.

    The `linked` files are in the folder already.
    """
    libraries = Libraries.of(planned.plan, options, workers)  # so that C errors come early
    if entries.WEIGHTS_FILE not in linked:
        write_weights(planned.plan, folder / entries.WEIGHTS_FILE, workers)
    identities = []
    for other in planned.others:
        (subfolder := folder / entries.rank_folder(other.lowered.rank)).mkdir()
        _write_bundle(checkpoint, other, options, subfolder, workers, {})
        identities.append(open_bundle(subfolder).identity)
    manifest = describe(checkpoint, planned, identities)
    arrangement, device = planned.arrangement, planned.lowered.device
    segments = {arrangement.segment_names[key]: s for key, s in arrangement.segments.items()}
    if planned.layout:
        shared = linked[entries.DEVICE_WEIGHTS].entry if entries.DEVICE_WEIGHTS in linked else None
        write_device_files(planned.layout, segments, folder, workers, shared)
    in_c = device if isinstance(device, RunsFromC) else None
    described = {name: in_c.described(s) for name, s in segments.items() if in_c}
    weights = (folder / name for name in (entries.WEIGHTS_FILE, entries.DEVICE_WEIGHTS))
    known = {path.name: describe_file(path) for path in weights if path.is_file()}
    standalone = write_standalone(
        manifest.changed(files=known), checkpoint.tokenizer, described, folder
    )
    written = libraries.write(standalone, in_c, folder)
    if planned.lowered.rank == 0:
        _write_tokenizer(checkpoint, folder)
        _write_configs(checkpoint, folder)
    paths = filter(Path.is_file, sorted(folder.iterdir()))
    files = {path.name: known.get(path.name) or describe_file(path) for path in paths}
    source = _source(checkpoint, manifest, options)
    if has_index(planned):
        write_index(planned, source, build_options(options), files, linked, folder)
        files[INDEX_FILE] = describe_file(folder / INDEX_FILE)
    manifest = manifest.changed(source=source, libraries=written, files=files)
    (folder / entries.MANIFEST_FILE).write_text(manifest.to_json())
    return manifest


def _source(checkpoint: Checkpoint, manifest: entries.Manifest, options: Options) -> entries.Source:
    """Return the record of what the weights were made from, which a rebuild keeps."""
    if checkpoint.quantised:
        return checkpoint.quantised.index.source
    calibration = None
    if isinstance(options.calibrate, Path):
        calibration = hashlib.sha256(read_text(options.calibrate, UsageError).encode()).hexdigest()
    return manifest.source.changed(
        digests=checkpoint.digests, calibration=calibration, quantised_by=manifest.producer
    )


def _write_recipe(
    checkpoint: Checkpoint,
    options: Options,
    planned: Planned,
    tuning: Tuning,
    destination: Path,
    folder: Path,
) -> None:
    """Write the recipe that `--size` led to, or else keep the one that goes with the weights."""
    path, finished = folder / entries.RECIPE_FILE, checkpoint.quantised
    if finished:
        if (finished.folder / path.name).is_file():
            shutil.copyfile(finished.folder / path.name, path)
    elif options.size:
        path.write_text(_recipe(options, planned, tuning, destination), encoding="utf-8")
    elif holds_recipe(destination, options.recipe):
        shutil.copy(destination / path.name, folder)


def _recipe(options: Options, planned: Planned, tuning: Tuning, bundle: Path) -> str:
    """Return a recipe that reproduces the weights: it lists the formats that `--size` chose."""
    chosen = options.model_dump(include={"activations", "calibrate"}, exclude_defaults=True)
    if isinstance(options.calibrate, Path):  # a whole path would tell others about this machine
        chosen["calibrate"] = os.path.relpath(options.calibrate.resolve(), bundle.resolve())
    names = {matrix: format.name for matrix, format in planned.lowered.formats.items()}
    known = {m: costs[names[m]] for m, costs in tuning.costs.items() if names[m] in costs}
    return recipe_text(chosen | ({} if options.images else {"images": 0}), names, known)


def _require_chat(checkpoint: Checkpoint, planned: Planned, options: Options) -> None:
    """Raise UsageError, before any slow work, if the program of `--executable` could not chat."""
    manifest, refusal = describe(checkpoint, planned), "--executable builds a program that chats"
    if not options.makes_bundle or "windows" in options.systems:
        raise UsageError(f"{refusal} with a whole bundle, on Linux or macOS")
    if not manifest.runs_from_c:
        raise UsageError(f"{refusal} without Python, which these shards or this device need")
    try:
        TextTables(manifest, checkpoint.tokenizer, Data()).require_chat()
    except NotExact as cause:
        raise UsageError(f"{refusal}, but {cause}") from cause


def _warn_unless_it_fits(planned: Planned) -> None:
    """Warn if a rank needs more memory than its device is said to have."""
    device, layouts = planned.lowered.device, (r.layout for r in (planned, *planned.others))
    needed = max((sum(layout.sizes.values()) for layout in layouts if layout), default=0)
    if device and (room := device.stated_memory()) and needed > room:
        message = f"the model needs {in_units(needed)} on {device.name}, which has {in_units(room)}"
        warnings.warn(message, stacklevel=1)


def _require_room(folder: Path, size: int, destination: Path) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise LmcastError(
            f"the disk is too full for {destination}: its weights need {size:,} bytes of space "
            f"and {free:,} are free; free some, or choose another output folder"
        )


def _write_configs(checkpoint: Checkpoint, folder: Path) -> None:
    configs.write_config(folder, configs.MODEL_CONFIG, checkpoint.config)
    if checkpoint.processor:
        configs.write_config(folder, configs.PROCESSOR_CONFIG, checkpoint.processor)
    tokens = {
        "eos_token_id": checkpoint.end_tokens,
        "suppress_tokens": checkpoint.suppressed_tokens,
    }
    known = {name: ids for name, ids in tokens.items() if ids}
    configs.write_config(folder, configs.GENERATION_CONFIG, {**known, **checkpoint.generation})


def _write_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    if not (tokenizer := checkpoint.tokenizer):
        is_file = Path(checkpoint.name).is_file()
        lacks = "vocabulary" if is_file else "tokenizer.json"
        message = f"{checkpoint.name} has no {lacks}, so the bundle takes only token ids"
        if not is_file:
            message += "; the tokenizer's `save_pretrained` in transformers writes one"
        warnings.warn(message, stacklevel=1)
        return
    (folder / entries.TOKENIZER_FILE).write_bytes(tokenizer.compacted().encode())
    configs.write_tokenizer_config(folder, tokenizer)
    if tokenizer.template:
        (folder / entries.TEMPLATE_FILE).write_bytes(tokenizer.template.source.encode())
        if not checkpoint.pooling and (fault := tokenizer.template.fault()):
            message = f"{checkpoint.name} may not be able to chat, because {fault}"
            warnings.warn(message, stacklevel=1)
