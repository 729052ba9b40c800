"""The CPU backend's threads: how many there are, and that they get on with everything else."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuact as ga
from gpuact.kernels.cpu.quota import cpu_quota
from tests.arrays import assert_identical, normal, normals
from tests.processes import run_script

LARGE = (1031, 1033)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture(autouse=True)
def several_threads():
    before = ga.get_num_threads()
    ga.set_num_threads(3)
    yield
    ga.set_num_threads(before)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda x, dy: ga.gelu(x), id="gelu"),
        pytest.param(lambda x, dy: ga.gelu.backward(x[:, 1:], dy[::-1, :-1]), id="strided"),
        pytest.param(lambda x, dy: ga.relu.vjp(x)[1](dy), id="mask"),
        pytest.param(lambda x, dy: ga.bias_act.backward(x, x[0], dy, activation=ga.gelu), id="dbias"),
        pytest.param(lambda x, dy: ga.prelu.backward(x, x[:, 0], dy, axis=0), id="dweight"),
        pytest.param(lambda x, dy: ga.prelu.backward(x, x[0, :1], dy), id="one dweight"),
        pytest.param(lambda x, dy: ga.softmax.backward(x, dy), id="softmax rows"),
        pytest.param(lambda x, dy: ga.softmax(x, axis=0), id="softmax columns"),
        pytest.param(lambda x, dy: ga.softmax(x.ravel()), id="one softmax row"),
    ],
)
def test_any_thread_count_gives_the_same_bits(call):
    x, dy = normals(LARGE, LARGE)
    want = call(x, dy)
    for count in (1, 2, 7):
        ga.set_num_threads(count)
        assert ga.get_num_threads() == count
        assert_identical(call(x, dy), want)


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError)])
def test_a_senseless_count_is_refused(count, error):
    with pytest.raises(error):
        ga.set_num_threads(count)
    assert ga.get_num_threads() == 3


def test_many_python_threads_beside_blas_and_a_changing_count():
    x, w = normal(LARGE), normal((200, 200))

    def work(index):
        y = ga.leaky_relu(x, negative_slope=index + 1)
        return np.array_equal(y, np.where(x > 0, x, (index + 1) * x))

    def disturb(index):
        ga.set_num_threads(1 + index % 4)
        return np.allclose(ga.relu(w @ w), np.maximum(w @ w, 0), atol=1e-2)

    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(job, index) for index in range(16) for job in (work, disturb)]
    assert all(job.result() for job in jobs)


def test_many_python_threads_compile_one_kernel(backend):
    @ga.activation
    def affine(x):
        return 3 * x + 1

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda value: backend.call(affine, np.float32([value])).item(), range(4))
    assert list(results) == [1, 4, 7, 10]


@pytest.mark.parametrize(
    ("ours", "openmp", "want"),
    [(5, 3, "5"), (None, 3, "3"), (None, "4,2", "4")],
    ids=["ours", "openmp", "nested"],
)
def test_the_environment_sets_the_default(ours, openmp, want):
    assert run_script("print(ga.get_num_threads())", GPUACT_NUM_THREADS=ours, OMP_NUM_THREADS=openmp) == want


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_is_the_cpus_that_the_process_may_use():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert run_script("print(ga.get_num_threads())", GPUACT_NUM_THREADS=None, OMP_NUM_THREADS=None) == "1"
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("groups", "files", "want"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/mounted-as-the-top",
            {"cpu,cpuacct/cpu.cfs_quota_us": "20000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
    ],
)
def test_a_containers_quota_is_found(groups, files, want, tmp_path):
    assert cpu_quota(tmp_path) == math.inf
    texts = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == want


def test_the_quota_limits_the_default():
    script = """
    import importlib
    from gpuact.kernels.cpu import quota, threads

    quota.cpu_quota = lambda: 1
    print(importlib.reload(threads).get_num_threads())
    """
    assert run_script(script, GPUACT_NUM_THREADS=None, OMP_NUM_THREADS=None) == "1"


FORK = """
    import os, signal, threading, warnings
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)

    def in_a_child(check):
        if not (child := os.fork()):
            signal.alarm(60)  # a child that hangs must not outlive the test
            os._exit(0 if check() else 1)
        return os.waitpid(child, 0)[1]
"""


@needs_fork
def test_a_forked_child_runs_large_arrays():
    script = """
    x = np.linspace(-9, 9, 2_000_000, dtype=np.float32)
    y = ga.gelu(x)
    print(in_a_child(lambda: np.array_equal(ga.gelu(x), y)), np.array_equal(ga.gelu(x), y))
    """
    assert run_script(FORK + script, GPUACT_NUM_THREADS=3) == "0 True"


@needs_fork
def test_forking_while_another_thread_compiles(tmp_path):
    """The child would inherit any lock that the thread holds. That is a race, so it gets several chances."""
    script = """
    from numba.core import event

    class Signal(event.Listener):
        def on_start(self, _):
            compiling.set()

        def on_end(self, _):
            pass

    compiling = threading.Event()
    event.register("numba:run_pass", Signal())
    for op in [ga.gelu, ga.relu, ga.tanh, ga.elu, ga.mish, ga.silu, ga.sigmoid, ga.softplus]:
        compiling.clear()
        (compiler := threading.Thread(target=op, args=[1.0])).start()
        assert compiling.wait(60)
        assert in_a_child(lambda: ga.cube(2.0) == 8) == 0
        compiler.join()
    print("no child hung")
    """
    assert run_script(FORK + script, GPUACT_CACHE_DIR=tmp_path) == "no child hung"


@needs_fork
def test_forking_while_another_thread_binds_parameters():
    script = """
    import itertools
    x = np.float32([-2, 1])
    ga.leaky_relu(x)
    done = threading.Event()
    slopes = itertools.takewhile(lambda _: not done.is_set(), itertools.count(step=1e-7))
    threading.Thread(target=lambda: [ga.leaky_relu(x, negative_slope=k).size for k in slopes]).start()
    print(sum(in_a_child(lambda: ga.leaky_relu(x, negative_slope=0.25)[0] == -0.5) for _ in range(20)))
    done.set()
    """
    assert run_script(FORK + script) == "0"


def test_calls_during_interpreter_exit():
    script = """
    import atexit, threading

    def work():
        print(np.all(ga.relu(np.ones(2_000_000, np.float32)) == 1))

    atexit.register(work)
    work()
    threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
    """
    assert run_script(script, GPUACT_NUM_THREADS=3).split() == ["True"] * 3
