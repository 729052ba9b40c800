"""A GPU for machines without one: the real PTX, interpreted, behind stand-ins for the driver and CuPy.

    parser, decoder               PTX text to basic blocks of closures
    opcodes                       the table of instructions...
    integers, floats, transfers   ...and what fills it
    memory                        bounds, alignment and race checks
    machine                       launches, and the scheduling of threads
    meters                        counts of accesses and instructions
    driver                        as much of the CUDA driver as gpuact uses
    cupy                          as much of CuPy as gpuact and its tests use

It shows what a kernel computes, not how fast. It runs PTX as written, so it does not see ptxas fuse
a `mul` and an `add` that have no rounding modifier. Streams are not modelled: all work is done at once.
"""

import contextlib
import functools
import sys
from unittest import mock

from tests.emulator import cupy, driver
from tests.emulator.meters import mode


@contextlib.contextmanager
def recording(**changes):
    """Gives the list of the launches inside, with those changes to `meters.mode`."""
    with mock.patch.dict(vars(mode), changes), mock.patch.object(driver, "launches", []) as launches:
        yield launches


@functools.cache
def install():
    """Make `import cupy` give the stand-in, and have gpuact load PTX into the emulated driver.

    The real linker stays within reach as `inspect.unwrap(cuda_compiler.link)`.
    """
    from gpuact.kernels.cuda import compiler as cuda_compiler
    from gpuact.kernels.cuda import driver as cuda_driver

    @functools.wraps(cuda_compiler.link)
    def keep_ptx(ptx, capability):
        return ptx.encode()

    cuda_compiler.link, cuda_driver.api = keep_ptx, driver
    sys.modules.update({"cupy": cupy, "cupy.cuda": cupy.cuda})
    return cupy
