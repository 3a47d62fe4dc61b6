"""Opens a bundle as a source, from which another bundle can be built."""

from lmcast.bundle import configs
from lmcast.bundle.index import read_index
from lmcast.bundle.read import Bundle
from lmcast.sources.checkpoint import Checkpoint
from lmcast.sources.quantised import Quantised


def bundle_checkpoint(bundle: Bundle) -> Checkpoint:
    """Return a bundle's configs, tokenizer and quantised weights. None of its code is loaded.

    Raises UsageError if the bundle is of a kind that cannot be rebuilt.
    """
    manifest, index = bundle.manifest, read_index(bundle)
    return Checkpoint(
        name=manifest.source.name,
        revision=manifest.source.revision,
        config=configs.read_config_file(bundle, configs.MODEL_CONFIG),
        tokenizer=bundle.tokenizer(),
        end_tokens=tuple(manifest.end_tokens),
        open_tensors=lambda: None,
        suppressed_tokens=tuple(manifest.suppressed_tokens),
        processor=configs.read_config_file(bundle, configs.PROCESSOR_CONFIG),
        generation=configs.read_config_file(bundle, configs.GENERATION_CONFIG),
        config_name=configs.MODEL_CONFIG,
        pooling=manifest.pooling,
        mmproj=manifest.source.mmproj,
        quantised=Quantised(bundle.folder, index, bundle.local_paths),
    )
