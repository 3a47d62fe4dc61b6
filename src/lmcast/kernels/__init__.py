"""The kernel generators, which write source code for each region of a graph.

- `language` is the small typed language in which kernels are written.
- `cpu` has the CPU's loop nests, the instruction sets and the C renderer.
- `gpu` has the GPUs' loop nests, their tables, and the renderers for CUDA, WGSL and OpenCL.

The modules beside them hold what both back ends share: arithmetic, the pointwise ops, and the
addressing and unpacking of stored formats.
"""
