"""Tensors whose memory is not simply their values, and what may stand beside a tensor."""

import sys

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import bfloat16
from tests.processes import run_script
from tests.tensors import (
    F,
    assert_matches,
    each_device,
    each_use,
    quiet_pytorch,
    tensor,
    torch,
    value_and_gradients,
)

from torch.distributed._functional_collectives import AsyncCollectiveTensor  # isort: skip
from torch.testing._internal.two_tensor import TwoTensor  # isort: skip

pytestmark = quiet_pytorch


def negated(x):
    """−x, by the negative bit alone."""
    return torch.complex(x, x).conj().imag


@each_device
def test_a_write_through_the_negative_bit_lands(device):
    x = tensor(5, device).detach()
    place = negated(x)
    assert ga.relu.inplace(place) is place
    assert torch.equal(place, (-x).relu())
    y, pullback = ga.gelu.vjp(place := negated(x), out=place)
    torch.testing.assert_close((y, pullback(negated(x))), (F.gelu(-x), ga.gelu.backward(-x, -x)))


@each_device
@each_use
def test_a_zero_tensor_as_dy(device, use):
    inputs = use.inputs(device)
    assert not any(dx.any() for dx in torch.autograd.grad(use.ours(*inputs).sgn().sum(), inputs))


@each_device
def test_a_zero_tensor_is_read_but_never_written(device):
    zeros = torch._efficientzerotensor(3, device=device)
    assert ga.sigmoid(zeros).tolist() == [0.5] * 3
    with pytest.raises(RuntimeError, match="immutable"):
        ga.sigmoid.inplace(zeros)


@each_device
@pytest.mark.parametrize("left", [0, 8 * 11])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[6:], lambda x: x[1::2]], ids=["whole", "tail", "stepped"]
)
def test_freed_or_shrunk_storage_is_refused(device, view, left):
    x, sound = (view(tensor(12, device).detach()) for _ in range(2))
    y = ga.gelu(x.requires_grad_())
    x.untyped_storage().resize_(left)
    for call in (
        lambda: ga.gelu(x),
        lambda: ga.gelu(sound, out=x.detach()),
        lambda: torch.vmap(ga.gelu)(x),
        lambda: y.backward(sound),
    ):
        with pytest.raises(RuntimeError, match=r"freed or shrunk|out of bounds for storage"):
            call()


@each_device
@pytest.mark.parametrize(
    "op", [ga.gelu, ga.logsumexp, lambda x: ga.cross_entropy(x, [0, 1])], ids=["map", "row", "loss"]
)
def test_a_saved_tensor_that_changed_shape_is_refused(device, op):
    x = tensor((2, 8), device)
    loss = op(x).sum()
    x.data = x.new_ones(1000, 8)
    with pytest.raises(ValueError, match="shape"):
        loss.backward()


@each_device
@each_use
def test_a_wrapper_subclass_sees_the_op(device, use):
    first, second = use.inputs(device), use.inputs(device, seed=5)
    pairs = [TwoTensor(a.detach(), b.detach()).requires_grad_() for a, b in zip(first, second, strict=True)]
    got = value_and_gradients(use.ours, *pairs)
    torch.testing.assert_close([x.a for x in got], list(value_and_gradients(use.theirs, *first)))
    torch.testing.assert_close([x.b for x in got], list(value_and_gradients(use.theirs, *second)))


@each_device
def test_other_wrappers(device):
    class Tagged(torch.Tensor):
        pass

    x = tensor(5, device)
    assert type(ga.gelu(x.as_subclass(Tagged))) is Tagged
    assert_matches(lambda x: ga.relu(x.as_subclass(Tagged)).as_subclass(torch.Tensor), torch.relu, x)
    x = x.detach()
    assert torch.equal(ga.relu(AsyncCollectiveTensor(x)), x.relu())
    assert torch.equal(torch.func.functionalize(lambda x: ga.relu.inplace(x * 1))(x), x.relu())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_wrapper_that_does_not_know_the_op_refuses():
    x = torch.ones(3)
    with pytest.raises(TypeError, match=r"gpuact\.forward"):
        ga.relu(torch.masked.masked_tensor(x, x > 0))


def test_a_default_device_does_not_move_results():
    x = torch.ones(2, 3)
    with torch.device("meta"):
        assert ga.softmax(ga.relu(x)).device == ga.prelu(x, 0.5).device == x.device


@pytest.mark.parametrize(("kind", "dtype"), [(torch.float32, ">f4"), (torch.bfloat16, bfloat16)])
def test_numpy_arrays_may_stand_beside_cpu_tensors(kind, dtype):
    gate, up = torch.ones(3, dtype=kind, requires_grad=True), np.array([1, 2, 3], dtype)[::-1]
    ga.reglu(gate, up).sum().backward()
    assert gate.grad.tolist() == [3, 2, 1]
    assert ga.cube(gate.grad, out=up) is up
    assert up.tolist() == [27, 8, 1]
    assert ga.relu.vjp(up)[1](gate.grad).tolist() == [3, 2, 1]
    assert ga.relu(up, out=gate.grad).tolist() == [27, 8, 1]


def test_nothing_is_written_if_any_place_is_refused():
    x, first = torch.ones(3), np.zeros(3, np.float32)
    for second, reason in (
        (torch.zeros(4), "shape"),
        (torch.zeros(1).expand(3), "itself"),
        (first[::-1], "overlap"),
    ):
        with pytest.raises(ValueError, match=reason):
            ga.swiglu.backward(x, x, x, out=(first, second))
    assert not first.any()


def test_a_bad_label_is_named():
    with pytest.raises(ValueError, match="labels holds 3"):
        ga.cross_entropy(tensor((2, 3), "cpu"), torch.tensor([0, 3]))


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's threads")
def test_cpu_tensors_run_on_pytorchs_threads_except_after_a_fork():
    script = """
        import os, torch, warnings
        warnings.simplefilter("ignore")
        threads = lambda: len(os.listdir("/proc/self/task"))
        x = np.linspace(-4, 4, 3 * 7 * 2**15, dtype=np.float32).reshape(21, -1)
        ga.set_num_threads(1)
        want = [op(x) for op in (ga.gelu, ga.softmax)]
        def agrees():
            return np.array_equal([op(torch.from_numpy(x)).numpy() for op in (ga.gelu, ga.softmax)], want)
        torch.set_num_threads(4)
        assert agrees()
        before = threads()
        ga.set_num_threads(2)
        assert agrees()
        print(threads() - before)
        if not os.fork():
            os._exit(not agrees())
        print(os.wait()[1])
    """
    assert run_script(script).split() == ["3", "0"]
