"""Opens what is to be exported: a source, or a bundle, whose values then stay as they are."""

from collections.abc import Mapping
from pathlib import Path

from lmcast.bundle.read import looks_like_bundle, open_bundle
from lmcast.compiler.inputs import Inputs
from lmcast.compiler.options import Options, options_as_given
from lmcast.compiler.rebuild import export_options, rebuild_inputs
from lmcast.errors import UsageError
from lmcast.families.opening import open_source
from lmcast.files import expanded


def options_for(source: str, given: Mapping[str, object]) -> Options:
    """Check the compile options of an export. A bundle refuses those that would change it."""
    if looks_like_bundle(folder := expanded(source)):
        return export_options(open_bundle(folder), given)
    return options_as_given(given)


def inputs_for(source: str, options: Options, output: Path) -> Inputs:
    """Open a source or a bundle. The checksums of a bundle's weights are checked."""
    if not looks_like_bundle(folder := expanded(source)):
        inputs = Inputs.of(open_source(source, options.mmproj, options.base), options)
    elif output.resolve().is_relative_to(folder.resolve()):
        raise UsageError(f"{output} is within the bundle, and would spoil it; choose another place")
    else:
        inputs = rebuild_inputs(open_bundle(folder), options)
    if pooling := inputs.checkpoint.pooling:
        raise UsageError(f"export is for models that generate text, and this one {pooling.task}s")
    if inputs.checkpoint.quantised:
        inputs.checkpoint.quantised.check()
    return inputs
