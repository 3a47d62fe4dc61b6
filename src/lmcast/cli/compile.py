"""The `lmcast compile` command, which turns a checkpoint into a bundle."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lmcast import api
from lmcast.bundle.manifest import RECIPE_FILE
from lmcast.bundle.read import looks_like_bundle, open_bundle
from lmcast.cli.shared import Only, SamplePrompt, note, with_compile_options
from lmcast.files import expanded


@with_compile_options
def compile(
    options: dict[str, object],
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="A Hugging Face id, a model folder or a GGUF file. Or a bundle, which is rebuilt "
            "with the same weights, and keeps the options that are not given.",
        ),
    ],
    output: Annotated[
        Path, Option("-o", "--output", metavar="BUNDLE", help="The folder to write the bundle to.")
    ],
    executable: Annotated[
        bool,
        Option("--executable", help="Also write `chat`, a program that chats without Python."),
    ] = False,
    only: Only = None,
    stop_after: Annotated[
        str | None,
        Option(
            metavar="STAGE",
            help="Stop after this stage, such as graph, and write its files instead of a bundle.",
        ),
    ] = None,
    sample_prompt: SamplePrompt = None,
    force: Annotated[
        bool,
        Option(
            "--force", help="With --only or --stop-after, overwrite files even if they were edited."
        ),
    ] = False,
) -> None:
    """Compile a checkpoint into a bundle, or rebuild a bundle with other options."""
    start, folder = time.perf_counter(), expanded(output).resolve()
    options |= {"only": only, "stop_after": stop_after, "sample_prompt": sample_prompt}
    options |= {"executable": True} if executable else {}
    api.compile(source, folder, progress=True, force=force, **options)
    if not looks_like_bundle(folder):
        note(f"Wrote the programs' files to {output} in {time.perf_counter() - start:.1f} s")
        return
    manifest = open_bundle(folder).manifest
    targets = manifest.targets + ([manifest.device.spec] if manifest.device else [])
    on_rank = f" on the first of {manifest.settings.shards} ranks" * bool(manifest.shard)
    note(
        f"Wrote {output} in {time.perf_counter() - start:.1f} s: {manifest.weights_label}, "
        f"{manifest.sizes['weights'] / 1e6:.1f} MB of weights{on_rank}, for {', '.join(targets)}"
    )
    if RECIPE_FILE in manifest.files:
        note(f"The chosen formats are in {output / RECIPE_FILE}; reuse them with --recipe")
