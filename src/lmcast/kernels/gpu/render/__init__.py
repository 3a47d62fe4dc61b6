"""Renders a GPU kernel as a source file of its own, in its table's language."""

from lmcast.kernels.gpu.group import WorkGroup
from lmcast.kernels.gpu.render.cuda import CudaRenderer
from lmcast.kernels.gpu.render.opencl import OpenClRenderer
from lmcast.kernels.gpu.render.wgsl import WgslRenderer

_RENDERERS = {"cuda": CudaRenderer, "wgsl": WgslRenderer, "opencl": OpenClRenderer}


def render(kernel: WorkGroup) -> str:
    """Return the source of a kernel and of all that it calls."""
    return _RENDERERS[kernel.table.language](kernel).source()
