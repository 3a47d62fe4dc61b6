"""Quantise a GGUF with llama.cpp's defaults.

The arguments are SOURCE, OUTPUT, a file type and perhaps an importance matrix, as a NumPy archive.
"""

import ctypes
import os
import sys

import llama_cpp as llama  # type: ignore[import-not-found]
import numpy as np

if __name__ == "__main__":
    source, output, weights, *guide = sys.argv[1:]
    llama.llama_backend_init()
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{weights}")
    if guide:
        squares = dict(np.load(guide[0]))
        entries = [
            (name.encode(), np.ctypeslib.as_ctypes(x), x.size) for name, x in squares.items()
        ]
        options.imatrix = (llama.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    paths = os.fsencode(source), os.fsencode(output)
    sys.exit(llama.llama_model_quantize(*paths, ctypes.byref(options)))
