"""The on-disk format: a manifest, the weights, a native library and the tokenizer's files."""
