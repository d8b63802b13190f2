"""The native backend: generates C++ for a whole program, builds it, and runs it without Python.

source = generate(program)
executable = NativeExecutable(source, cached(source) or build(source), frame)
"""

from abele.backends.native.compilation import (
    build,
    build_file,
    cached,
    library_begun,
    probably_cached,
    program_key,
)
from abele.backends.native.executable import NativeExecutable, Timing
from abele.backends.native.source import Source, generate
from abele.backends.native.toolchain import host_fingerprint
from abele.base.system import cores

__all__ = [
    "NativeExecutable",
    "Source",
    "Timing",
    "build",
    "build_file",
    "cached",
    "cores",
    "generate",
    "host_fingerprint",
    "library_begun",
    "probably_cached",
    "program_key",
]
