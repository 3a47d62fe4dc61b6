"""The `lmcast rm` command, which removes models from the cache."""

from typing import Annotated

from typer import Argument

from lmcast.bundle.catalogue import cached_models, find_model, remove
from lmcast.cli.shared import note
from lmcast.sources.hub import download_sizes
from lmcast.units import in_units


def rm(
    names: Annotated[
        list[str], Argument(metavar="NAME...", help="Models that `lmcast list` shows.")
    ],
) -> None:
    """Remove what lmcast has made of a model. Its source and any download stay."""
    models, downloads = cached_models(), download_sizes()
    chosen = [find_model(name, models) for name in names]
    for model in (model for model in models if model in chosen):
        size, repository = model.size, model.name.partition(":")[0]
        remove(model)
        note(f"Removed {model.name}, which took {in_units(size)}.")
        if repository in downloads:
            note(
                f"Its download of {in_units(downloads[repository])} is in a cache that other "
                f"programs share. To remove that too, run: hf cache rm model/{repository}"
            )
