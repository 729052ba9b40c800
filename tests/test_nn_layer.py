"""`gpuact.nn.Activation`."""

import copy
import pickle

import numpy as np
import pytest

import gpuact as ga
from tests.modules import assert_alike, torch

# isort: split
from gpuact.nn import Activation

nn = torch.nn


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@ga.activation
def snake(x, alpha, *, gain=1.0):
    return x + gain * np.sin(alpha * x) ** 2 / alpha


@pytest.mark.parametrize(
    "layer",
    [
        Activation("gelu_new"),
        Activation("gelu", approximate="tanh"),
        Activation(ga.gelu.bind(approximate="tanh")),
    ],
)
def test_a_layer_is_made_from_an_op_or_a_name(layer, device):
    assert repr(layer) == "Activation(gelu(approximate='tanh'))"
    assert not layer.state_dict()
    assert_alike(nn.Sequential(layer), nn.GELU("tanh"), torch.randn(3, 5, device=device))


def test_further_inputs_become_parameters(device):
    layer = Activation(snake, alpha=torch.rand(4, 1) + 0.5, gain=2.0).to(device)
    assert list(layer.state_dict()) == ["alpha"]
    x, alpha = torch.randn(2, 4, 7, device=device), layer.alpha
    y, expected = layer(x), x + 2 * torch.sin(alpha * x) ** 2 / alpha
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(
        torch.autograd.grad(y.sum(), alpha), torch.autograd.grad(expected.sum(), alpha)
    )
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin.alpha is not alpha
        assert torch.equal(twin(x), y)


def test_a_number_or_a_tensor_is_copied_and_a_parameter_is_shared():
    start = torch.ones(3)
    first = Activation(snake, alpha=start)
    assert first.alpha.data_ptr() != start.data_ptr()
    assert Activation(snake, alpha=first.alpha).alpha is first.alpha
    torch.testing.assert_close(Activation(snake, alpha=2).alpha, torch.tensor(2.0))


def test_inputs_that_are_not_learned_are_passed():
    gate, up = torch.randn(2, 3, 5)
    torch.testing.assert_close(Activation("swiglu")(gate, up), nn.functional.silu(gate) * up)
    with pytest.raises(TypeError, match=r"takes \(gate, up\), but was given 1"):
        Activation("swiglu")(gate)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="is not an op"):
        Activation(torch.tanh)
    with pytest.raises(ValueError, match="did you mean 'gelu'"):
        Activation("gellu")
    with pytest.raises(TypeError, match=r"beta is a tensor, but snake can learn only \['alpha'\]"):
        Activation(snake, beta=torch.ones(1))
    with pytest.raises(TypeError, match="slope"):
        Activation("gelu", slope=1.0)


def test_an_optional_input_may_be_left_out():
    layer = Activation("dense", w=torch.tensor([[1.0, -1.0]]), activation="relu")
    assert layer(torch.tensor([[2.0]])).tolist() == [[2, 0]]
    assert layer(torch.tensor([[2.0]]), torch.tensor([0.0, 5.0])).tolist() == [[2, 3]]
