"""The kernel language, its C renderer, the instruction tables, and the kernels."""
