"""What only CUDA arrays have: devices, streams, graphs and other libraries' interfaces."""

import contextlib
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import gpuact as ga
from tests import emulator
from tests.arrays import (
    as_tuple,
    assert_close,
    assert_identical,
    each_half_dtype,
    normal,
    there_and_back,
    wide,
)
from tests.backends import load_cupy, needs_emulator, needs_gpu
from tests.op_table import ROWS
from tests.processes import run_script

SHAPE = (40, 40)


# Between them these launch every kind of kernel, some several in a row with scratch memory.
CALLS = {
    "contiguous": ga.gelu,
    "strided": lambda x: ga.swiglu(x[:, :8], x[:, -8:]),
    "mask": lambda x: there_and_back(ga.relu, x),
    "sums": lambda x: ga.bias_act.backward(x, x[-1], x, activation="gelu"),
    "rows": lambda x: there_and_back(ga.softmax, x),
    "columns": ga.softmax.bind(axis=0),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
each_call_and_dense = pytest.mark.parametrize(
    "call", [*CALLS.values(), lambda x: there_and_back(ga.relu_layer, x, x, x[0])], ids=[*CALLS, "dense"]
)


@pytest.fixture
def cupy(cuda):
    return cuda.xp


@pytest.fixture
def second_gpu(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    return cupy.cuda.Device(1)


@pytest.fixture
def launches():
    with emulator.recording() as launches:
        yield launches


def by_interface(array, **changes):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, owner=array)


def by_dlpack(array):
    producer = load_cupy().cuda.get_current_stream()

    def export(**options):
        # CuPy takes the stream that is current at the export for the one that produced the array.
        with producer:
            return array.__dlpack__(**options)

    return SimpleNamespace(__dlpack__=export, __dlpack_device__=array.__dlpack_device__)


each_protocol = pytest.mark.parametrize("foreign", [by_interface, by_dlpack])


# Devices


@each_call_and_dense
def test_runs_on_the_arrays_own_device(cuda, cupy, second_gpu, call):
    with second_gpu:
        x = cuda.put(normal(SHAPE))
    results = call(x)
    assert cupy.cuda.runtime.getDevice() == 0
    assert {result.device.id for result in as_tuple(results)} == {1}
    assert_identical(cuda.get(results), cuda.call(call, normal(SHAPE)))


def test_a_list_joins_the_array_beside_it(cuda, second_gpu):
    with second_gpu:
        x = cuda.put(np.float32([-1, 2]))
    assert_identical(cuda.get(ga.relu.backward(x, [3, 4])), np.float32([0, 4]))


@pytest.mark.parametrize(
    ("name", "call"), [("dy", ga.gelu.backward_inplace), ("out", lambda x, other: ga.gelu(x, out=other))]
)
def test_two_gpus_are_refused(cuda, second_gpu, name, call):
    with second_gpu:
        other = cuda.put(normal(5))
    with pytest.raises(ValueError, match=f"{name} is on GPU 1 .* GPU 0"):
        call(cuda.put(normal(5)), other)
    assert_identical(cuda.get(other), normal(5))


@needs_emulator
@each_half_dtype
def test_a_gpu_without_packed_conversions_agrees(dtype):
    """sm_75 has its own conversions, comparisons and copies, which an emulated H100 never runs."""
    script = f"""
    from tests.arrays import assert_close, normal
    from tests.backends import load_backend
    from tests.emulator import driver
    cuda, dtype = load_backend("cuda"), np.dtype({np.dtype(dtype).name!r})
    driver.capability = 7, 5
    x = normal((3, 2056)).astype(dtype)
    for op in ga.gelu, ga.softmax:
        assert_close(cuda.call(op, x), op(x), dtype.type)
    x[1, 99] = np.nan
    assert np.isnan(cuda.call(ga.softmax, x)).sum(axis=1).tolist() == [0, 2056, 0]
    print(*cuda.call(ga.hardtanh, np.resize([np.nan, -np.inf], 8192).astype(dtype))[:2])
    """
    assert [repr(float(word)) for word in run_script(script).split()] == ["nan", "-1.0"]


# Other libraries' arrays


@each_protocol
def test_a_foreign_array_gives_a_cupy_array(cuda, foreign):
    x = cuda.put(normal(SHAPE))[1::2, 3:].T
    assert_identical(cuda.get(ga.gelu(foreign(x))), cuda.get(ga.gelu(x)))


@each_protocol
def test_a_foreign_array_is_written_in_place(cuda, foreign):
    x = cuda.put(normal(SHAPE))
    given = foreign(x)
    assert ga.gelu.inplace(given) is given
    assert_identical(cuda.get(x), cuda.call(ga.gelu, normal(SHAPE)))


@each_protocol
def test_a_foreign_array_runs_on_its_own_device(cuda, second_gpu, foreign):
    with second_gpu:
        x = foreign(cuda.put(normal(5)))
    assert ga.gelu(x).device.id == 1


@each_protocol
def test_a_foreign_array_does_not_mix_with_host_arrays(cuda, foreign):
    with pytest.raises(TypeError, match="dy is in host memory"):
        ga.gelu.backward(foreign(cuda.put(normal(5))), normal(5))


def test_dlpacks_read_only_flag_is_heeded(cuda):
    frozen = np.frombuffer(bytes(20), np.float32)  # it lends its capsule, which is never opened
    out = SimpleNamespace(
        __dlpack_device__=cuda.put(normal(5)).__dlpack_device__,
        __dlpack__=lambda stream, **options: frozen.__dlpack__(**options),
    )
    with pytest.raises(ValueError, match="out is read-only"):
        ga.gelu(cuda.put(normal(5)), out=out)


def test_a_read_only_foreign_array_is_not_written(cuda):
    x = cuda.put(normal(5))
    with pytest.raises(ValueError, match="read-only"):
        ga.gelu.inplace(by_interface(x, data=(x.data.ptr, True)))
    assert_identical(cuda.get(x), normal(5))


@needs_emulator
def test_a_wait_for_the_producers_stream_is_queued(cuda, cupy):
    with mock.patch.object(cupy.cuda.Stream, "wait_event") as wait_event:
        ga.gelu(by_interface(cuda.put(normal(5)), stream=0xABC))
    assert [call.args[0].stream_ptr for call in wait_event.mock_calls] == [0xABC]


# Memory


@each_call_and_dense
def test_unaligned_memory(cuda, cupy, call):
    x = normal(SHAPE)
    storage = cuda.put(np.frombuffer(b"\0" + x.tobytes(), np.uint8))
    unaligned = cupy.ndarray(x.shape, x.dtype, storage.data + 1)
    for got, want in zip(as_tuple(cuda.get(call(unaligned))), as_tuple(cuda.call(call, x)), strict=True):
        assert_close(got, want, np.float32)


@needs_emulator
@each_call
def test_launches_go_to_the_current_stream(cuda, cupy, launches, call):
    with cupy.cuda.Stream(0xABC):
        call(cuda.put(normal(SHAPE)))
    assert {launch.stream for launch in launches} == {0xABC}


@needs_emulator
@each_call
def test_empty_arrays_launch_nothing(cupy, launches, call):
    """The driver refuses a grid of no blocks."""
    call(cupy.empty((3, 0), np.float32))
    assert launches == []


@needs_gpu
@pytest.mark.parametrize(
    "call",
    [ga.gelu, lambda x: ga.gelu(x[:, 1:]), lambda x: CALLS["mask"](x)[1], ga.softmax],
    ids=["contiguous", "strided", "mask", "rows"],
)
def test_more_elements_than_32_bits_can_count(cuda, cupy, call):
    rows, columns = 2**19 + 2**10, 2**12
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    free_bytes, _ = cupy.cuda.runtime.memGetInfo()
    if free_bytes < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    marked = [0, 2**18 - 1, 2**18, 2**19 - 1, 2**19, rows - 1]
    values = normal((len(marked), columns), np.float16)
    x = cupy.zeros((rows, columns), np.float16)
    x[marked] = cuda.put(values)
    got = cuda.get(call(x)[marked])
    del x
    pool.free_all_blocks()
    assert_identical(got, cuda.call(call, values))


# Streams


@contextlib.contextmanager
def held(stream):
    """Keep `stream` from starting its work. Work on any other stream overtakes it, and so reads old data."""
    release = threading.Event()
    stream.launch_host_func(release.wait, 20)
    try:
        yield
        assert not stream.done, "the host waited for the stream"
        time.sleep(0.2)
    finally:
        release.set()
        stream.synchronize()


@pytest.fixture
def stream(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream


@needs_gpu
@each_call_and_dense
def test_runs_on_the_current_stream_without_waiting(cuda, cupy, stream, call):
    values, x = cuda.put(normal(SHAPE)), cupy.zeros(SHAPE, np.float32)
    want = cuda.get(call(values))
    with held(stream):
        x.data.copy_from_device_async(values.data, x.nbytes)
        got = call(x)
    assert_identical(cuda.get(got), want)


@needs_gpu
@each_protocol
def test_waits_for_the_producers_stream(cuda, cupy, stream, foreign):
    values, x = cuda.put(normal(SHAPE)), cupy.zeros(SHAPE, np.float32)
    want, y = cuda.get(ga.gelu(values)), cupy.empty(SHAPE, np.float32)
    producer = cupy.cuda.Stream(non_blocking=True)
    with held(producer):
        with producer:
            x.data.copy_from_device_async(values.data, x.nbytes)
            given = foreign(x)
        ga.gelu(given, out=y)
    assert_identical(cuda.get(y), want)


@needs_gpu
@each_call
def test_graph_capture_after_one_warm_up(cuda, cupy, stream, call):
    x = cupy.zeros(SHAPE, np.float32)
    call(x)
    stream.begin_capture()
    try:
        got = call(x)
    finally:
        graph = stream.end_capture()
    x.set(normal(SHAPE))
    graph.launch(stream)
    assert_identical(cuda.get(got), cuda.call(call, normal(SHAPE)))


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


@needs_gpu
def test_tensors_go_there_and_back_on_torchs_stream(torch):
    from gpuact.runtime.cuda import foreign_stream

    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(ga.gelu(x), x, x.detach())[0]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        values = torch.tensor(normal(SHAPE), device="cuda")
        x = torch.zeros_like(values)
        want = gradient(values).cpu()
        with held(foreign_stream(stream.cuda_stream)):
            got = gradient(x.copy_(values))
    assert torch.equal(got.cpu(), want)


@needs_gpu
def test_tensors_leave_cupys_stream_as_it_was(cupy, torch):
    stream = cupy.cuda.Stream().use()
    try:
        ga.gelu(torch.zeros(5, device="cuda"))
        assert cupy.cuda.get_current_stream() == stream
    finally:
        cupy.cuda.Stream.null.use()


# The emulator against the real thing


def on_every_input(backend, dtype):
    """For each row of the op table, its values and its gradients at all 16-bit inputs."""
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    return wide(
        [[backend.call(row.op, x), backend.call(row.op.backward, x, np.ones_like(x))] for row in ROWS]
    )


@needs_gpu
@each_half_dtype
def test_the_gpu_agrees_with_the_emulator(cuda, dtype, tmp_path):
    path = tmp_path / "emulated.npy"
    run_script(f"""
        from tests import backends, emulator, test_cuda_backend
        backend = backends.Backend("cuda", emulator.install())
        np.save({str(path)!r}, test_cuda_backend.on_every_input(backend, {dtype.__name__!r}))
    """)
    emulated, real = np.load(path), on_every_input(cuda, dtype)
    for row, got, want in zip(ROWS, real, emulated, strict=True):
        # The two approximate differently in the last bits of float32, which now and then decides a rounding.
        assert np.isclose(got, want, rtol=0, atol=0, equal_nan=True).mean() > 0.99, str(row)
        assert_close(got.astype(dtype), want, dtype, scale=1)
