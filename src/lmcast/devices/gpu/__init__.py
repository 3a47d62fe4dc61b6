"""The GPU devices: CUDA, WebGPU and OpenCL.

They share one compiler (`regions` and `program`) and one `runner`, and each has a small driver.
"""
