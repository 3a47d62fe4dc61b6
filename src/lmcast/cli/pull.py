"""The `lmcast pull` command, which gets a model ready to run without running it."""

from lmcast import api
from lmcast.bundle.read import open_bundle
from lmcast.cli import shared
from lmcast.units import in_units


@shared.with_compile_options
def pull(options: dict[str, object], source: shared.SourceArgument) -> None:
    """Download a model and compile it into the cache, so that it starts at once, even offline."""
    manifest = open_bundle(api.bundle_folder(source, options, progress=True)).manifest
    weights = f"{manifest.weights_label}, {in_units(manifest.sizes['weights'])} of weights"
    shared.note(f"{manifest.source.name} is ready: {weights}")
