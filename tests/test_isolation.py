"""A first call compiles or loads a kernel, whatever state its thread or the interpreter is in."""

import platform
import signal
import sys

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

import gpuact as ga
from tests.processes import run_python, run_script

# Where glibc's fenv_t keeps the control word, and the bits that flush subnormals and round upwards.
CONTROL_BITS = {"x86_64": (7, 0x8040 | 0x4000), "aarch64": (0, 1 << 24 | 1 << 22)}


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() not in CONTROL_BITS, reason="needs fenv_t")
def test_the_callers_floating_point_mode_changes_no_kernel_and_no_result(backend, tmp_path):
    word, bits = CONTROL_BITS[platform.machine()]
    script = f"""
import ctypes, sys, numba, numpy as np, ml_dtypes

def mode():
    environment = (ctypes.c_uint32 * 8)()
    ctypes.CDLL(None).fegetenv(environment)
    return environment

inputs = [np.array([-1, 0, tiny, 0.3], dtype) for dtype, tiny in [("f4", 1e-45), ("f8", 5e-324)]]
scale, guard = 0.3, np.float32(1e-40)
wanted, bits = mode(), int(sys.argv[1])
wanted[{word}] |= bits
ctypes.CDLL(None).fesetenv(wanted)

import gpuact as ga
from tests.backends import load_backend

backend = load_backend({backend.name!r})
ops = [
    ga.relu,
    ga.grad(ga.gelu.bind(approximate="tanh")),
    ga.softmax.bind(scale=scale),
    ga.activation(lambda x: np.log2(abs(x) + guard) + np.exp2(x)),
]
for x in inputs[: 2 if {backend.name!r} == "cpu" else 1]:
    for op in ops:
        print(backend.call(op.backward, x, np.ones_like(x)).tobytes().hex())
assert mode()[{word}] & {bits} == bits
"""
    usual, unusual = (
        run_python("-c", script, str(mode), GPUACT_CACHE_DIR=tmp_path / str(mode)) for mode in (0, bits)
    )
    assert usual.startswith(np.float32([0, 0, 1, 1]).tobytes().hex())
    if backend.name == "cpu":  # the emulator's own arithmetic follows the mode
        assert unusual == usual
    first, second = ({f.name: f.read_bytes() for f in (tmp_path / str(m)).iterdir()} for m in (0, bits))
    assert first == second


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timer signals")
def test_interrupts_while_compiling_and_loading_leave_no_trace(tmp_path):
    script = """
    import random, signal, threading

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    random.seed(0)
    x, interrupts = np.float32([-2, 2]), 0
    for op in [ga.relu, ga.relu6, ga.identity, ga.hardshrink, ga.softshrink, ga.squared_relu]:
        for delay in 1e-5 * 1.5 ** np.arange(30):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, delay * random.uniform(1, 1.5))
                y = op(x)
                armed = False
                break
            except KeyboardInterrupt:
                armed, interrupts = False, interrupts + 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(op(x)[1])
    (other := threading.Thread(target=lambda: print(ga.cube(x)[1]), daemon=True)).start()
    other.join(60)
    assert interrupts > 6
    """
    for _ in ("compiling", "loading"):
        assert run_script(script, GPUACT_CACHE_DIR=tmp_path).split() == ["2.0"] * 4 + ["1.5", "4.0", "8.0"]


def test_a_first_call_on_a_small_stack(backend, tmp_path):
    script = f"""
    import threading
    from tests.backends import load_backend

    backend, x = load_backend({backend.name!r}), np.full(1000, 9, np.float32)
    threading.stack_size(128 * 1024)
    (thread := threading.Thread(target=lambda: print(backend.call(ga.gelu, x)[-1]))).start()
    thread.join()
    print(threading.stack_size() // 1024)
    """
    assert run_script(script, GPUACT_CACHE_DIR=tmp_path).split() == ["9.0", "128"]


def test_a_first_call_by_a_thread_that_holds_numbas_lock():
    with global_compiler_lock:
        assert ga.activation(lambda x: x * x * x * x + x)(2.0) == 18


def test_first_calls_and_large_results_at_shutdown(tmp_path):
    """Exit handlers can compile. In the last destructors nothing can be imported, so only loading works."""
    script = """
    import atexit

    def work(op, x=np.full(5_000_000, 2, np.float32)):
        try:
            print(op(x)[-1], op(x[:8])[-1], op.vjp(x[:8:2])[1](x[:4])[-1])
        except RuntimeError as error:
            print(error)

    class Last:
        def __del__(self, work=work, ops=(ga.cube, ga.squared_relu)):
            for op in ops:
                work(op)

    last = Last()
    """
    options = {"GPUACT_CACHE_DIR": tmp_path, "GPUACT_NUM_THREADS": 3}
    at_exit, *_ = run_script(script + "atexit.register(work, ga.cube)", **options).splitlines()
    loaded, uncached = run_script(script, **options).splitlines()
    assert at_exit == loaded == "8.0 8.0 24.0"
    assert "shut down" in uncached
