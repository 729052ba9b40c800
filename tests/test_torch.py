"""PyTorch tensors: values and gradients against PyTorch's own, and the rules of autograd."""

from unittest import mock

import numpy as np
import pytest

import gpuact as ga
from gpuact.runtime.routine import Routine
from gpuact.runtime.task import Task
from tests import fused_table, tensors
from tests.arrays import assert_close, assert_identical, bfloat16, cast, each_dtype, normal, wide
from tests.backends import load_backend
from tests.op_table import ROWS
from tests.tensors import F, assert_matches, each_device, torch

from torch.utils.checkpoint import checkpoint  # isort: skip

pytestmark = each_device


@pytest.fixture
def tensor(device):
    return lambda shape, *arguments, **options: tensors.tensor(shape, device, *arguments, **options)


def to_numpy(tensor):
    host = tensor.detach().cpu()
    return cast(host.float().numpy(), bfloat16) if host.dtype == torch.bfloat16 else host.numpy()


def torch_activation(op):
    function = getattr(F, op.name.replace("log_", "log"))
    return function if op == ga.get(op.name) else lambda x: function(x, **op.params)


def along(vector, x, axis):
    if vector.ndim != 1:
        return vector
    return vector.reshape([len(vector) if other == axis % x.ndim else 1 for other in range(x.ndim)])


FUSED = {
    "bias_act": lambda x, bias, activation, axis: torch_activation(activation)(x + along(bias, x, axis)),
    "prelu": lambda x, weight, axis=-1: torch.where(x > 0, x, along(weight, x, axis) * x),
    "gated": lambda gate, up, activation: torch_activation(activation)(gate) * up,
    "glu": lambda x, axis=-1: F.glu(x, axis),
    "dense": lambda x, w, b, activation: torch_activation(activation)(x @ w + b),
}


# leaky_relu's gradient at 0 follows ND4J.
@pytest.mark.parametrize(
    "row",
    [r for r in ROWS if not r.bound and r.name != "leaky_relu" and hasattr(F, r.name.replace("log_", "log"))],
    ids=str,
)
def test_activations_match_pytorch_even_at_kinks(device, row):
    x = torch.tensor([*wide(normal(100)), *row.kinks], device=device, requires_grad=True)
    assert_matches(row.op, torch_activation(row.op), x)


@pytest.mark.parametrize("case", fused_table.CASES, ids=str)
def test_fused_ops_match_autograd(device, case):
    inputs = [torch.tensor(array, device=device, requires_grad=True) for array in case.inputs(np.float64)]
    assert_matches(case.op, FUSED[case.reference.__name__], *inputs, **case.params)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_matches_autograd(tensor, name, axis):
    assert_matches(ga.get(name).bind(axis=axis), getattr(F, name), tensor((3, 5, 33)), dim=axis)


@each_dtype
def test_gives_the_bits_that_arrays_give(device, tensor, dtype):
    x = tensor((5, 33), getattr(torch, dtype.__name__))
    y = ga.gelu(x)
    y.sum().backward()  # its dy is broadcast
    assert (y.dtype, y.device) == (x.dtype, x.device)
    backend, array = load_backend(device), to_numpy(x)
    assert_identical(to_numpy(y), backend.call(ga.gelu, array))
    assert_identical(to_numpy(x.grad), backend.call(ga.gelu.backward, array, np.ones_like(array)))


def test_float32_bias_beside_bfloat16_x(tensor):
    x, bias = tensor((5, 33), torch.bfloat16), tensor(33, torch.float32, seed=1)
    ga.bias_act(x, bias, activation=ga.gelu).sum().backward()
    _, pullback = fused_table.bias_act(wide(to_numpy(x)), wide(to_numpy(bias)), activation=ga.gelu)
    dx, dbias = pullback(1)
    assert_close(to_numpy(x.grad), dx, bfloat16)
    assert_close(to_numpy(bias.grad), dbias, np.float32)


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x.T, id="transposed"),
        pytest.param(lambda x: x[1:, ::2], id="stepped"),
        pytest.param(lambda x: x[:1].expand(4, -1), id="expanded"),
        pytest.param(lambda x: x[1, 1], id="0-d"),
        pytest.param(lambda x: x[:0], id="empty"),
        pytest.param(lambda x: torch.complex(x, x).conj().imag, id="lazily negated"),
    ],
)
def test_views(tensor, view):
    assert_matches(lambda x: ga.gelu(view(x)), lambda x: F.gelu(view(x)), tensor((6, 10)))


def test_swiglu_drops_into_a_model(tensor):
    def block(swiglu):
        return lambda x, w, down: swiglu(*(x @ w).chunk(2, dim=-1)) @ down

    inputs = tensor((4, 3)), torch.nn.Parameter(tensor((3, 10), seed=1)), tensor((5, 3), seed=2)
    assert_matches(block(ga.swiglu), block(lambda gate, up: F.silu(gate) * up), *inputs)


def test_only_some_inputs_need_a_gradient(tensor):
    gate = tensor(9).detach()
    assert_matches(lambda up: ga.swiglu(gate, up), lambda up: F.silu(gate) * up, tensor(9, seed=1))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_built_where_none_is_wanted(tensor, mode):
    x = tensor(9)
    with mode():
        y = ga.relu.inplace(ga.gelu(x))
    assert not y.requires_grad
    torch.testing.assert_close(y, F.gelu(x).relu())


def test_explicit_backward_and_out(tensor):
    x, dy = tensor(9).detach(), tensor(9, seed=1).detach()
    want = torch.where(x > 0, dy, 0)
    y, pullback = ga.relu.vjp(x)
    for dx in (ga.relu.backward(x, dy), ga.relu.backward_from_output(y, dy), pullback(dy)):
        torch.testing.assert_close(dx, want)
    address = dy.data_ptr()
    assert ga.relu.backward(x, dy, out=dy) is dy
    assert dy.data_ptr() == address
    torch.testing.assert_close(dy, want)


@pytest.mark.parametrize("name", ["relu", "gelu", "softmax"])
@pytest.mark.parametrize("part", [slice(None), slice(2, 7)], ids=["whole", "view"])
def test_in_place_joins_autograd(tensor, name, part):
    def in_place(x):
        h = 2 * x
        ga.get(name).inplace(h if part == slice(None) else h[part])
        return h

    def out_of_place(x):
        h = 2 * x
        h[part] = ga.get(name)(2 * x[part])
        return h

    assert_matches(in_place, out_of_place, tensor(9))


def test_in_place_on_a_leaf_is_refused_before_it_is_written(tensor):
    x = tensor(9)
    for leaf_or_view in (x, x[2:]):
        with pytest.raises(RuntimeError, match="leaf"):
            ga.relu.inplace(leaf_or_view)
    torch.testing.assert_close(x, tensor(9))


@pytest.mark.parametrize(
    "overwrite",
    [
        pytest.param(lambda y: ga.relu6.inplace(y), id="inplace"),
        pytest.param(lambda y: ga.relu6.inplace(y.detach()), id="detached"),
        pytest.param(lambda y: ga.relu6(y.detach(), out=y.detach()), id="out"),
        pytest.param(lambda y: ga.relu6.backward_inplace(y.detach(), y.detach()), id="backward_inplace"),
    ],
)
def test_autograd_notices_that_we_overwrote_its_saved_tensor(tensor, overwrite):
    y = tensor(9).exp()
    loss = y.sum()
    overwrite(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(("op", "saved"), [(ga.gelu, "x"), (ga.softmax, "y")], ids=str)
def test_autograd_notices_that_our_saved_tensor_was_overwritten(tensor, op, saved):
    x = 2 * tensor(9)
    y = op(x)
    {"x": x, "y": y}[saved].mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_retained_graph_runs_twice(tensor):
    x = tensor(9)
    loss = ga.relu(ga.gelu(x)).sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


def test_out_does_not_silently_cut_the_graph(tensor):
    with pytest.raises((RuntimeError, TypeError, ValueError), match="out"):
        ga.gelu(tensor(9), out=tensor(9).detach())


def test_bad_tensors_are_refused(tensor):
    x = tensor(9).detach()
    with pytest.raises(TypeError, match="int64"):
        ga.gelu(x.long())
    with pytest.raises(TypeError, match="float32"):
        ga.swiglu(x, x.float())
    with pytest.raises(ValueError, match="out"):
        ga.gelu(x, out=x[:1].expand(9))


def test_an_input_as_out_is_not_broadcast_over(tensor):
    x = tensor((2, 3)).detach().requires_grad_() * 1
    with pytest.raises(ValueError, match="out has shape"):
        ga.relu_layer(x, tensor((3, 1)), out=x)


def test_inputs_can_still_be_resized(device):
    x = torch.ones(2, device=device)
    ga.relu(x)
    assert x.resize_(100).shape == (100,)


def test_an_inference_tensor_is_not_written_afterwards(device):
    with torch.inference_mode():
        x = -torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="inference"):
        ga.relu.inplace(x)
    assert x.tolist() == [-1, -1]


@pytest.mark.parametrize("op", [ga.relu, ga.softmax], ids=str)
def test_in_place_copies_nothing_where_the_input_is_not_kept(tensor, op):
    hidden = F.linear(tensor((2, 3, 4)), tensor((64, 4)), tensor(64))  # a view, as a layer's result often is
    op.inplace(hidden.clone())
    with torch.profiler.profile(profile_memory=True) as profile:
        op.inplace(hidden)
    allocated = (max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events())
    assert max(allocated) <= hidden.nbytes // 32


def test_in_place_on_one_of_several_views_is_refused_before_it_is_written(tensor):
    hidden = tensor(8) * 1
    with pytest.raises(RuntimeError, match="multiple views"):
        ga.relu.inplace(hidden.chunk(2)[0])
    torch.testing.assert_close(hidden, tensor(8))


def test_the_gradient_of_the_loss_can_overwrite_the_logits(device, tensor):
    logits, labels = tensor((3, 5)), torch.tensor([0, 4, -100], device=device)
    want = F.cross_entropy(logits, labels)
    place = logits.detach().clone()
    loss, gradient = ga.cross_entropy.value_and_grad(place, labels, out=place)
    assert gradient is place
    torch.testing.assert_close((loss, gradient), (want, *torch.autograd.grad(want, logits)))


@pytest.mark.parametrize("has_bias", [False, True])
def test_explicit_methods_of_dense(tensor, has_bias):
    inputs = [tensor((2, 3, 4)), tensor((5, 4), seed=1).T, tensor(5, seed=2)][: 2 + has_bias]
    y = ga.relu_layer(*inputs)
    want = (*torch.autograd.grad(y, inputs, y), None)[:3]
    with torch.no_grad():
        torch.testing.assert_close(ga.relu_layer.backward(*(*inputs, None)[:3], y), want)
        torch.testing.assert_close(ga.relu_layer.vjp(*inputs)[1](y), want)


def test_numbers_and_lists_join_the_tensors_beside_them(tensor):
    x = tensor((2, 3), torch.bfloat16)
    tensors.assert_same_bits(
        lambda x: ga.prelu(x, [1, 2, 3]), lambda x: ga.prelu(x, x.new_tensor([1, 2, 3])), x
    )
    tensors.assert_same_bits(lambda x: ga.prelu(x, 0.25), lambda x: ga.prelu(x, x.new_tensor(0.25)), x)


def test_results_lie_as_their_inputs_do(tensor):
    x = tensor((2, 3, 4, 5)).contiguous(memory_format=torch.channels_last)
    for op in ga.relu, ga.gelu, ga.softmax:
        y = op(x)
        assert y.stride() == torch.autograd.grad(y, x, y)[0].stride() == x.stride()


def test_autocast(device, tensor):
    x, w, b = (tensor(shape, torch.float32, seed) for seed, shape in enumerate([(3, 4), (4, 5), 5]))
    with torch.autocast(device, torch.bfloat16):
        got, want = (
            tensors.value_and_gradients(layer, x, w, b)
            for layer in (ga.relu_layer, lambda x, w, b: F.linear(x, w.T, b).relu())
        )
        assert ga.relu_layer(x.bfloat16(), w).dtype == torch.bfloat16
        assert (ga.gelu(x).dtype, ga.softmax(x.bfloat16()).dtype) == (torch.float32, torch.bfloat16)
    torch.testing.assert_close(got, want, rtol=2e-2, atol=1e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(tensor, reentrant):
    def block(x):
        return ga.softmax(ga.relu(ga.gelu(x)))[0]

    first, second = tensor(9), tensor(9)
    checkpoint(block, first, use_reentrant=reentrant).backward()
    block(second).backward()
    assert torch.equal(first.grad, second.grad)


def test_the_profiler_shows_the_name(tensor):
    x = tensor(9)
    ga.mish(x).backward(x)
    with torch.profiler.profile() as profile:
        ga.mish(x).backward(x)
    assert {"gpuact::mish", "gpuact::mish_backward"} <= {event.name for event in profile.events()}


def test_a_warm_call_on_packed_tensors_takes_the_shortcut(tensor):
    x = torch.nn.Parameter(tensor(9))
    ga.swiglu(x, x).backward(x)
    # On a GPU, the shortcut leads to the routine's scripts.
    with mock.patch.object(Task if x.is_cuda else Routine, "run", side_effect=AssertionError):
        assert_matches(ga.swiglu, lambda gate, up: F.silu(gate) * up, tensor((2, 7)), tensor((2, 7), seed=1))
        ga.swiglu(x, x)
        gate, up = (tensor((2, 3, 4), seed=seed).permute(2, 0, 1) for seed in range(2))
        torch.testing.assert_close(ga.swiglu(gate, up), F.silu(gate) * up)
    torch.testing.assert_close(ga.swiglu(gate, up.contiguous()), F.silu(gate) * up)


@pytest.mark.filterwarnings("ignore:.*(beta|prototype|invariant)")
def test_tensors_that_are_not_dense_are_refused(tensor):
    x = tensor((2, 3)).detach()
    for other in x.to_sparse(), torch.nested.as_nested_tensor(list(x), layout=torch.jagged):
        with pytest.raises(TypeError, match="dense"):
            ga.gelu(other)
    with pytest.raises(TypeError, match="one device"):
        ga.swiglu(x, x.to("meta"))
