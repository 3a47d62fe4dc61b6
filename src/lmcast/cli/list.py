"""The `lmcast list` command, which shows the models in the cache."""

import json
from datetime import datetime

from lmcast.bundle.catalogue import cached_models, size_of
from lmcast.cli.shared import Json, note
from lmcast.files import cache_folder
from lmcast.sources.hub import download_sizes
from lmcast.units import in_units


def list(as_json: Json = False) -> None:
    """List the models in the cache, with their sizes and when each was last used."""
    downloads, models = download_sizes(), cached_models()
    rows = [
        (
            model.name,
            model.size,
            downloads.get(model.name.partition(":")[0], 0),
            datetime.fromtimestamp(model.last_use).astimezone(),
        )
        for model in models
    ]
    if as_json:
        entries = (
            {"name": name, "size": size, "download": download, "last_used": time.isoformat()}
            for name, size, download, time in rows
        )
        print(json.dumps({"models": [*entries]}, indent=2))
        return
    if not rows:
        note(f"There is no model in {cache_folder()}; `lmcast pull` or `lmcast run` adds one.")
        return
    width = max(len("Model"), *(len(model.name) for model in models))
    print(f"{'Model':{width}}  {'Size':>9}  {'Download':>9}  Last used")
    for name, size, download, time in rows:
        sizes = f"{in_units(size):>9}  {in_units(download) if download else '':>9}"
        print(f"{name:{width}}  {sizes}  {time:%Y-%m-%d %H:%M}")
    note(
        f"With its compiled kernels, {cache_folder()} takes {in_units(size_of([cache_folder()]))}."
    )
