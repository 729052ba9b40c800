"""The backend for CUDA tensors. With no GPU, the emulator runs its kernels on CPU tensors' memory."""

from unittest import mock

import pytest

import gpuact as ga
from gpuact.runtime import planning
from gpuact.runtime.task import Task
from tests.backends import has_gpu, needs_gpu
from tests.tensors import USES, assert_matches, tensor, torch

STREAM = 0x5EED


@pytest.fixture
def launches(cuda, monkeypatch):
    if has_gpu():
        pytest.skip("the other tests run on real CUDA tensors")
    from gpuact.interop.torch import direct
    from gpuact.interop.torch.cuda import CudaTensors
    from tests import emulator
    from tests.emulator.memory import Allocation

    allocations, backend = {}, CudaTensors(torch.device("cpu", 1))

    def address(x):
        storage = x.untyped_storage()
        if storage.data_ptr() not in allocations:
            allocation = allocations[storage.data_ptr()] = Allocation(storage.nbytes(), device_id=1)
            allocation.data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        return allocations[storage.data_ptr()].ptr + x.storage_offset() * x.itemsize

    monkeypatch.setattr(torch.Tensor, "data_ptr", address)
    monkeypatch.setattr(torch.Tensor, "device", backend.device)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM + index, raising=False)
    monkeypatch.setattr(direct, "backend_on", lambda device: backend)
    with emulator.recording() as launches:
        yield launches


@pytest.mark.parametrize(
    "use", [use for use in USES if use.name in ("swiglu", "bias_mask", "masked_softmax", "loss")], ids=str
)
def test_trains_on_the_stream_of_the_tensors_device(launches, use):
    for _ in range(2):  # the second call may take the shortcut
        assert_matches(use.ours, use.theirs, *use.inputs("cpu", torch.float32))
    assert len(launches) >= 4
    assert {launch.stream for launch in launches} == {STREAM + 1}


def test_a_new_length_of_sequence_is_neither_planned_nor_sent_the_long_way(launches):
    def train(length):
        x, labels = tensor((length, 24), "cpu", torch.float32), torch.arange(length)
        assert_matches(
            lambda x: ga.cross_entropy(ga.softmax(ga.relu(x)), labels),
            lambda x: torch.nn.functional.cross_entropy(x.relu().softmax(-1), labels),
            x,
        )

    train(18)
    with (
        mock.patch.object(planning, "plan_call", side_effect=AssertionError),
        mock.patch.object(Task, "run", side_effect=AssertionError),
    ):
        train(19)


def test_equal_layouts_at_any_alignment(launches):
    x = tensor((4, 16), "cpu", torch.float32).detach()
    for start in range(2):
        part = x[:, start : start + 8]
        want = part.relu()
        assert torch.equal(ga.relu.inplace(part), want)
    assert len(launches) == 2


def test_a_bad_label_gives_nan_since_nothing_may_wait_for_the_gpu(launches):
    x = tensor((2, 3), "cpu", torch.float32)
    assert ga.cross_entropy(x, [0, 3], reduction="none").isnan().tolist() == [False, True]


needs_cuda_tensors = pytest.mark.skipif(
    not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch"
)


@needs_gpu
@needs_cuda_tensors
def test_runs_on_the_current_stream():
    """On any other stream, the op would read x before the slow work that fills it has finished."""
    x = torch.zeros(1 << 20, device="cuda")
    ga.relu(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert (ga.relu(x.fill_(2)) == 2).all()


@needs_gpu
@needs_cuda_tensors
def test_a_cuda_graph_replays():
    x, graph = torch.zeros(4, 8, device="cuda"), torch.cuda.CUDAGraph()
    ga.softmax(ga.relu(x))
    with torch.cuda.graph(graph):
        y = ga.softmax(ga.relu(x))
    x.copy_(tensor((4, 8), "cuda").detach())
    graph.replay()
    torch.testing.assert_close(y, x.relu().softmax(-1))
