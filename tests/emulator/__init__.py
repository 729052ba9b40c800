"""A GPU for machines without one: the real PTX, interpreted, behind a stand-in for CuPy.

    parser, decoder               PTX text to basic blocks of closures
    opcodes                       the table of instructions...
    integers, floats, transfers   ...and what fills it
    memory                        bounds, alignment and race checks
    machine                       launches, and the scheduling of threads
    cupy                          as much of CuPy as gpuact and its tests use

It shows what a kernel computes, not how fast. It runs PTX as written, so it does not see ptxas fuse
a `mul` and an `add` that have no rounding modifier. Streams are not modelled: all work is done at once.
"""

import functools
import sys

from tests.emulator import cupy
from tests.emulator.cupy.cuda import launches

__all__ = ["install", "launches"]


@functools.cache
def install():
    """Make `import cupy` give the stand-in, and have gpuact load PTX into it instead of cubins.

    The real linker stays within reach as `inspect.unwrap(cuda_compiler.link)`.
    """
    from gpuact.kernels.cuda import compiler as cuda_compiler

    @functools.wraps(cuda_compiler.link)
    def keep_ptx(ptx, capability):
        return ptx.encode()

    cuda_compiler.link = keep_ptx
    sys.modules.update({"cupy": cupy, "cupy.cuda": cupy.cuda})
    return cupy
