"""Runs programs on a CUDA device, with Inductor's Triton kernels and CUDA graphs."""

from abele.backends.gpu.chooser import GpuChooser
from abele.backends.gpu.frame import GpuFrame

__all__ = ["GpuChooser", "GpuFrame"]
