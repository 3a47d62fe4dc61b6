"""The GPU back end: one set of loop nests, which `render` writes as CUDA, WGSL or OpenCL C.

The kernels keep within WGSL's limits. They compute on scalars, and all memory is arrays of 32-bit
words, each of which has one writer. `tables` has all that differs between the back ends, and
`rules.RULES` says how each op is computed.
"""
