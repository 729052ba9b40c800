"""Recorded graphs: `torch.compile`, export, `make_fx` and `jit.trace`; and meta and fake tensors."""

import contextlib
import io

import numpy as np
import pytest
from scipy import special

import gpuact as ga
from gpuact.kernels.graph.values import UFUNCS
from tests.op_table import ROWS
from tests.processes import run_script
from tests.tensors import (
    USES,
    F,
    Wrapped,
    assert_same_bits,
    each_device,
    each_use,
    quiet_pytorch,
    snake,
    telu,
    tensor,
    torch,
    value_and_gradients,
)

from torch._dynamo.testing import CompileCounterWithBackend  # isort: skip
from torch._subclasses import FakeTensorMode  # isort: skip
from torch.fx.experimental.proxy_tensor import make_fx  # isort: skip
from torch.utils._python_dispatch import TorchDispatchMode  # isort: skip

from gpuact.interop.torch.text import task_of, text_of  # isort: skip

pytestmark = quiet_pytorch


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


class Calls(TorchDispatchMode):
    """Collects the calls of gpuact's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        if operator.namespace == "gpuact":
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


@each_device
@each_use
def test_opcheck(device, use):
    with Calls() as seen:
        value_and_gradients(use.ours, *use.inputs(device))
    assert len(seen.calls) == 2
    for (operator, (text, tensors, *rest)), is_forward in zip(seen.calls, (True, False), strict=True):
        tensors = [x.detach().requires_grad_(is_forward and x.requires_grad) for x in tensors]
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        torch.library.opcheck(operator, (text, tensors, *rest), test_utils=checks)


@each_device
@each_use
def test_compiles_once_for_all_sizes_and_gives_the_same_bits(device, use):
    backend = CompileCounterWithBackend("aot_eager")
    function = compiled(lambda *inputs: use.ours(*inputs), backend=backend, dynamic=True)
    for more in (4, 8):
        shapes = [[n + more * (n > 1) for n in shape] for shape in use.shapes]
        assert_same_bits(function, use.ours, *use._replace(shapes=shapes).inputs(device))
    assert backend.frame_count == 1


@each_device
def test_inductor_trains(device):
    def network(x, alpha, labels):
        hidden = snake(ga.relu(x.transpose(0, 1)), alpha)
        return ga.cross_entropy(ga.log_softmax(hidden), labels)

    labels = torch.tensor([0, 1, 2, 1], device=device)
    ours = compiled(network, backend="inductor")
    inputs = tensor((3, 4), device), tensor(3, device, seed=1)
    assert_same_bits(lambda *xs: ours(*xs, labels), lambda *xs: network(*xs, labels), *inputs)


@each_device
def test_in_place_and_explicit_methods_compile(device):
    def methods(x):
        y, out = ga.relu.inplace(2 * x) + ga.gelu.inplace(2 * x), torch.empty_like(x)
        x = x.detach()
        ga.gelu.backward(x, ga.tanh.backward_from_output(x, x), out=out)
        return y + out + ga.cross_entropy.value_and_grad(x, [0, 1, 2])[1] + snake(x, 0.25)

    assert_same_bits(compiled(methods), methods, tensor((3, 4), device))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_eager_call_has_its_backward_under_compiled_autograd():
    x = tensor(5, "cpu")
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        ga.relu(ga.gelu(x)).sum().backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(F.gelu(x).relu().sum(), x))


def test_vjp_runs_outside_the_graph():
    x = tensor(5, "cpu").detach()
    y, pullback = compiled(lambda x: ga.relu.vjp(2 * x), fullgraph=False)(x)
    torch.testing.assert_close((y, pullback(x)), (2 * x.relu(), x.relu()))


def test_compiled_code_takes_numpy_scalars_as_parameters():
    def attention(x, scale):
        return ga.softmax(x, scale=scale) + ga.softmax(x, scale=1 / np.sqrt(x.shape[-1]))

    function, x = compiled(attention), tensor((3, 4), "cpu")
    for scale in np.float64([0.5, 3]):
        assert torch.equal(function(x, scale), attention(x, scale))


def test_compiled_code_tells_ops_and_parameters_apart():
    function, x = compiled(lambda op, alpha, x: op(x, alpha=alpha), dynamic=True), tensor(5, "cpu")
    for op, alpha in (ga.elu, 0.5), (ga.celu, 0.5), (ga.celu, 2.0):
        assert torch.equal(function(op, alpha, x), op(x, alpha=alpha))


@pytest.mark.parametrize(
    "transform", [lambda f: f, lambda f: torch.vmap(torch.func.grad(f))], ids=["call", "grad"]
)
def test_a_compiled_formula_sees_its_constants_change(transform):
    constants = {"gain": 3.0}
    op = ga.activation(lambda x: constants["gain"] * np.sin(x))
    function, x = transform(lambda x: op(x)), tensor(5, "cpu")
    ours = compiled(function)
    for constants["gain"] in (3.0, 1.0, -7.0):
        assert torch.equal(ours(x), function(x))


def test_sizes_that_depend_on_data_compile():
    def loss(x, labels):
        kept = labels >= 0
        return ga.cross_entropy(ga.relu(ga.swiglu(x[kept], x[kept])), labels[kept])

    labels = torch.tensor([0, -1, 2, 3])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_bits(
            lambda x: compiled(loss)(x, labels), lambda x: loss(x, labels), tensor((4, 5), "cpu")
        )


def test_compiling_may_be_the_first_use():
    script = """
        import warnings; warnings.simplefilter("ignore")
        import torch
        x = torch.linspace(-2, 2, 5)
        y = torch.compile(lambda x: ga.gelu(x, approximate="tanh"), backend="eager", fullgraph=True)(x)
        print(torch.allclose(y, torch.nn.functional.gelu(x, approximate="tanh")))
    """
    assert run_script(script) == "True"


RECORDERS = {
    "export": lambda f, inputs: torch.export.export(Wrapped(f), inputs).module(),
    "make_fx": lambda f, inputs: make_fx(lambda *xs: f(*xs))(*inputs),
    "jit.trace": lambda f, inputs: torch.jit.trace(Wrapped(f), inputs, check_trace=False),
}


@each_device
@each_use
@pytest.mark.parametrize("recorder", RECORDERS)
def test_recorded_graphs_compute_and_train(device, use, recorder):
    graph = RECORDERS[recorder](use.ours, use.inputs(device))
    assert_same_bits(graph, use.ours, *use.inputs(device, seed=5))


@each_device
def test_a_recorded_mask_serves_any_strides(device):
    def gradient(x, dy):
        return torch.autograd.grad(ga.relu(x), x, dy)[0]

    x, dy = tensor((5, 5), device), tensor((5, 5), device, seed=1).detach()
    graph = make_fx(gradient)(x, dy)
    assert torch.equal(graph(x.T.detach(), dy), torch.where(x.T > 0, dy, 0))


def test_a_saved_program_trains_in_another_process(tmp_path):
    class Everything(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inputs = torch.nn.ParameterList(x for use in USES for x in use.inputs("cpu"))

        def forward(self, batch):
            inputs = iter(self.inputs)
            total = sum(use.ours(*[next(inputs) for _ in use.shapes]).sin().sum() for use in USES)
            return total + ga.prelu(batch, self.inputs[0][0]).sum()

    model, any_batch = Everything(), [{0: torch.export.Dim("batch")}]
    program = torch.export.export(model, (torch.zeros(2, 4).double(),), dynamic_shapes=any_batch)
    torch.export.save(program, tmp_path / "model.pt2")
    run_script(f"""
        import warnings; warnings.simplefilter("ignore")
        import torch, gpuact.nn
        model = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
        model(-torch.ones(4, 4).double()).backward()
        torch.save({{name: p.grad for name, p in model.named_parameters()}}, {str(tmp_path / "gradients")!r})
    """)
    model(-torch.ones(4, 4).double()).backward()
    want = {name: p.grad for name, p in model.named_parameters()}
    torch.testing.assert_close(torch.load(tmp_path / "gradients"), want)


def test_a_built_in_op_is_recorded_by_its_public_name():
    x = tensor(3, "cpu").detach()
    with Calls() as seen:
        ga.geglu(x, x, approximate="tanh")
    text = '{"op":"geglu","params":{"activation":{"op":"gelu","params":{"approximate":"tanh"}}}}'
    assert seen.calls[0][1][0] == text
    torch.testing.assert_close(torch.ops.gpuact.forward(text, [x, x]), F.gelu(x, approximate="tanh") * x)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"Broadcast"', '"Path"'),
        ('"multiply",null', '"library","getpid"'),
        ('"multiply"', '"take"'),
        ("[2.5]", "[]"),
    ],
)
def test_a_recorded_formula_is_only_arithmetic(old, new):
    x = tensor(3, "cpu").detach()
    with Calls() as seen:
        ga.activation(lambda x: 2.5 * x)(x)
    text = seen.calls[0][1][0]
    assert old in text
    with pytest.raises(ValueError, match="not an op"):
        torch.ops.gpuact.forward(text.replace(old, new), [x])


def test_every_formula_survives_as_text():
    def formula_of(name):
        ufunc = getattr(np, name, None) or getattr(special, name)
        is_logical = name.startswith(("bitwise", "invert"))
        return ga.activation(lambda x: ufunc(*(x > k if is_logical else x + k for k in range(ufunc.nin))))

    ops = [*map(formula_of, UFUNCS), *(row.op for row in ROWS)]
    ops += [ga.get(name) for name in ("gelu_10", "laplace", "sqrtsoftplus")]
    tasks = [form.task() for op in ops for form in (op, ga.grad(op), ga.grad(ga.grad(op)))]
    for op in [*ops, ga.softmax]:
        with contextlib.suppress(ValueError):
            tasks.append(op.task_from_output)
    for task in [*tasks, ga.dense.bind(activation=telu).task(), ga.glu.bind(activation=telu).task()]:
        again = task_of(text_of(task))
        assert (again.rule, again.numbers.tolist()) == (task.rule, task.numbers.tolist())


@each_use
def test_meta_and_fake_tensors(use):
    def layouts(*inputs):
        return [(x.shape, x.stride(), x.dtype) for x in value_and_gradients(use.ours, *inputs)]

    want = layouts(*use.inputs("cpu"))
    assert layouts(*use.inputs("meta")) == want
    with FakeTensorMode():
        assert layouts(*use.inputs("cpu")) == want


def test_fake_tensors_get_the_same_checks():
    with pytest.raises(ValueError, match="must be equal"):
        ga.swiglu(tensor(3, "meta"), tensor(4, "meta"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_export_is_an_error_not_a_constant():
    with pytest.raises(torch.onnx.errors.UnsupportedOperatorError, match="unrecognized namespace"):
        torch.onnx.export(Wrapped(ga.gelu), (torch.ones(3),), io.BytesIO(), dynamo=False)
