"""PyTorch tensors: derivatives of every order and in both modes, and `torch.func`."""

import math

import pytest

import gpuact as ga
from tests.op_table import ROWS
from tests.tensors import F, assert_matches, each_device, each_use, quiet_pytorch, snake, tensor, torch

func, forward_ad = torch.func, torch.autograd.forward_ad

pytestmark = [each_device, quiet_pytorch]


def assert_alike(transform, use, *inputs):
    torch.testing.assert_close(transform(use.ours)(*inputs), transform(use.theirs)(*inputs))


@pytest.mark.parametrize("row", [row for row in ROWS if not row.bound or "approximate" in row.bound], ids=str)
def test_activations_pass_gradcheck_twice(device, row):
    x = (3 * tensor(6, device)).detach().requires_grad_()
    assert torch.autograd.gradcheck(row.op, x)
    assert torch.autograd.gradgradcheck(row.op, x)


@each_use
def test_gradcheck_twice_in_both_modes(device, use):
    inputs = use.inputs(device)
    assert_matches(use.ours, use.theirs, *inputs)
    assert torch.autograd.gradcheck(
        use.ours, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(use.ours, inputs, check_fwd_over_rev=True, fast_mode=True)


@each_use
def test_vmap(device, use):
    inputs = use.inputs(device)
    for k, x in enumerate(inputs):
        axes = tuple(1 if other == k else None for other in range(len(inputs)))
        batch = torch.stack([x, 1 - x], 1)
        assert_matches(
            *(torch.vmap(f, axes) for f in (use.ours, use.theirs)), *inputs[:k], batch, *inputs[k + 1 :]
        )


@each_use
def test_transforms_nest(device, use):
    inputs, every = [x.detach() for x in use.inputs(device)], tuple(range(len(use.shapes)))

    def scalar(f):
        return lambda *xs: f(*xs).sin().sum()

    assert_alike(lambda f: func.jacrev(f, every), use, *inputs)
    assert_alike(lambda f: func.hessian(scalar(f), every), use, *inputs)
    assert_alike(lambda f: func.jacfwd(func.jacfwd(scalar(f))), use, *inputs)
    assert_alike(
        lambda f: torch.vmap(func.grad(scalar(f), every)), use, *(torch.stack([x, -x]) for x in inputs)
    )


@pytest.mark.parametrize(
    ("ours", "theirs"), [(ga.tanh, torch.tanh), (ga.logsumexp, lambda x: x.logsumexp(-1))], ids=["map", "row"]
)
def test_fourth_derivative(device, ours, theirs):
    def fourth(f, x):
        y = f(x)
        for _ in range(4):
            (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y

    torch.testing.assert_close(*(fourth(f, tensor(3, device)) for f in (ours, theirs)))


def test_second_derivative_where_the_first_is_zero(device):
    x = torch.zeros((), dtype=torch.float64, device=device)
    assert func.grad(func.grad(lambda x: snake(x, 1.0) - x))(x).item() == pytest.approx(1.5)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "elu"])
def test_backward_from_output_can_be_differentiated(device, name):
    op = ga.get(name)
    y = op(tensor(5, device)).detach().requires_grad_()
    assert torch.autograd.gradcheck(op.backward_from_output, (y, tensor(5, device, seed=1)))


ROW_OPS = {
    "softmax": lambda x: ga.softmax(x)[0],
    "log_softmax": lambda x: ga.log_softmax(x)[0],
    "logsumexp": ga.logsumexp,
    "cross_entropy": lambda x: ga.cross_entropy(x, 0),
}


@pytest.mark.parametrize("name", ROW_OPS)
@pytest.mark.parametrize(
    "row", [[20, 0, -1], [1e8, 1e8, -math.inf], [-math.inf] * 3, [1, math.nan, 2]], ids=str
)
def test_a_differentiable_gradient_is_as_good_as_the_kernels(device, name, row):
    x = torch.tensor(row, dtype=torch.float32, device=device, requires_grad=True)
    (want,) = torch.autograd.grad(ROW_OPS[name](x), x)
    torch.testing.assert_close(func.grad(ROW_OPS[name])(x), want, rtol=1e-5, atol=0, equal_nan=True)


def test_what_is_left_out_has_no_derivative_even_if_nan(device):
    x = torch.tensor([[0.5, 1.0, -1.0], [math.nan] * 3], device=device)
    kept, labels = ~x.isnan(), torch.tensor([0, -100], device=device)
    for f in (lambda x: ga.softmax(x, where=kept).square().sum(), lambda x: ga.cross_entropy(x, labels)):
        for hessian in func.hessian(f)(x), func.jacrev(func.grad(f))(x):
            assert hessian[0, :, 0].all()
            assert not hessian[1].any()
            assert not hessian[:, :, 1].any()


def test_16_bits_beside_float32_keep_their_dtypes(device):
    inputs = tensor((64, 4), device, torch.bfloat16), tensor(4, device, torch.float32, seed=1)
    loss = ga.bias_act(*inputs, activation="gelu").sum()
    got, want = (torch.autograd.grad(loss, inputs, create_graph=c, retain_graph=True) for c in (True, False))
    torch.testing.assert_close(got, want, rtol=1e-2, atol=0)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(ga.gelu, F.gelu), (ga.softmax, lambda x: x.softmax(0))], ids=["map", "row"]
)
def test_second_derivative_after_inplace(device, ours, theirs):
    def gradient(f):
        return lambda x: torch.autograd.grad(f(2 * x).square().sum(), x, create_graph=True)[0]

    assert_matches(gradient(ours.inplace), gradient(theirs), tensor(5, device))


EXPLICIT = {
    "backward": lambda x: ga.gelu.backward(x, torch.ones_like(x)),
    "pullback": lambda x: ga.gelu.vjp(x)[1](torch.ones_like(x)),
    "pullback of softmax": lambda x: ga.softmax.vjp(x)[1](torch.ones_like(x)),
    "value_and_grad": lambda x: ga.cross_entropy.value_and_grad(x, 1)[0],
    "backward_from_output": lambda x: ga.softmax.backward_from_output(x, x),
}


@pytest.mark.parametrize("name", EXPLICIT)
def test_differentiating_an_explicit_method_is_an_error_not_zero(device, name):
    x = tensor(3, device)
    loss = (EXPLICIT[name](x) + x).sum()
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        loss.backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="cannot be differentiated"):
        EXPLICIT[name](forward_ad.make_dual(x.detach(), x.detach()))
