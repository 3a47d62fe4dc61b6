"""Quantise a GGUF with llama.cpp's defaults. The arguments are SOURCE, OUTPUT and a file type."""

import ctypes
import os
import sys

import llama_cpp as llama  # type: ignore[import-not-found]

if __name__ == "__main__":
    source, output, weights = sys.argv[1:]
    llama.llama_backend_init()
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{weights}")
    paths = os.fsencode(source), os.fsencode(output)
    sys.exit(llama.llama_model_quantize(*paths, ctypes.byref(options)))
