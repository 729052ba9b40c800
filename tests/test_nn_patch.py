"""`gpuact.nn.patch` on modules written here: what it proves, what it leaves, and what it must not disturb."""

import copy
import doctest
import functools
import inspect
import io
import math
import pickle

import pytest

from tests.modules import assert_alike, nodes_before, saved_bytes, torch, twins

# isort: split
from gpuact.nn import Activation, patch, unpatch

nn, F = torch.nn, torch.nn.functional

WIDTH, HIDDEN = 6, 8
SCALE = 2.0
LOG = []


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class MLP(nn.Module):
    """Layers for any of the forwards below, under names that no pattern could rely on."""

    def __init__(self, act=None):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN)
        self.ab, self.c = nn.Linear(WIDTH, 2 * HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.narrow, self.norm, self.drop = nn.Linear(WIDTH, 1), nn.LayerNorm(HIDDEN), nn.Dropout(0.5)
        self.act, self.half_width, self.scale = act or nn.SiLU(), HIDDEN, 0.5

    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x))

    collect = staticmethod(list.append)


def with_forward(forward):
    return type("Variant", (MLP,), {"forward": forward})()


def inputs(device="cpu", dtype=torch.float32):
    return 3 * torch.randn(2, 5, WIDTH, device=device, dtype=dtype)


def is_fused(module, x):
    return "MulBackward0" not in nodes_before(module(x))


def each(forwards):
    return pytest.mark.parametrize("name", forwards)


# Activations

KINKS = [0.0, 0.5, 1.0, 2.0, 3.0, 6.0, 10.0, 20.0, 21.0, 0.3, 40.0]


class Swish(nn.Module):
    def forward(self, value):
        return value.sigmoid().mul(value)


class WrittenOutGelu(nn.Module):
    def forward(self, x):
        return x / 2 + x / 2 * torch.erf(x * math.sqrt(0.5))


@pytest.mark.parametrize(
    "stock",
    [
        *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.ELU(0.7), nn.CELU(2.0), nn.SELU()),
        *(nn.LeakyReLU(0.2), nn.ReLU6(), nn.Hardtanh(-2.0, 3.0), nn.Hardswish(), nn.Hardshrink()),
        *(nn.Softshrink(1.0), nn.Softsign(), nn.LogSigmoid(), nn.Softplus(), nn.Softplus(2.0, 1.0)),
        *(nn.GLU(0), Swish(), WrittenOutGelu()),
    ],
    ids=repr,
)
def test_an_activation_keeps_its_values_and_its_gradients_at_kinks(stock, device):
    stock, patched, report = twins(stock)
    x = torch.tensor(KINKS, dtype=torch.float64, device=device)
    x = torch.stack([x, -x]).requires_grad_()
    assert report.replaced == [""]
    assert nodes_before(patched(x)) != nodes_before(stock(x))
    assert_alike(patched, stock, x, rtol=1e-12, atol=1e-13)
    assert saved_bytes(lambda: patched(x)) <= saved_bytes(lambda: stock(x))


class ScaledGelu(nn.GELU):
    def forward(self, x):
        return 2 * super().forward(x)


class NearlyQuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.7 * x)


class DetachedSwish(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x.detach())


class OverwritingSwish(nn.Module):
    def forward(self, x):
        y = F.silu(x + 0)
        x.mul_(2)
        return y


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (nn.ReLU(), "less memory"),
        (nn.Tanh(), "less memory"),
        (nn.Sigmoid(), "less memory"),
        (nn.SiLU(inplace=True), "in place"),
        (nn.RReLU(), "training mode"),
        (nn.PReLU(), "prelu"),
        (ScaledGelu(), "super"),
        (NearlyQuickGelu(), "no activation"),
        (DetachedSwish(), "detach"),
        (OverwritingSwish(), "mul_"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_activations_are_left_with_a_reason(module, reason):
    report = patch(module)
    assert not report.replaced
    assert reason in report.left[""]


def test_tensors_that_gpuact_does_not_serve_take_the_stock_route():
    class Tagged(torch.Tensor):
        pass

    stock, patched, _ = twins(nn.ReLU6())
    integers = torch.arange(-3, 9)
    assert torch.equal(patched(integers), stock(integers))
    assert type(patched(torch.ones(3).as_subclass(Tagged))) is Tagged
    assert patched(torch.ones(3, device="meta")).is_meta


def test_the_result_has_the_stock_layout(device):
    stock, patched, _ = twins(nn.GELU())
    x = torch.randn(2, 3, 4, 5, device=device)
    for view in (x.to(memory_format=torch.channels_last), x.transpose(0, 2), x[..., ::2]):
        assert patched(view).stride() == stock(view).stride()


class Squared(nn.Module):
    def forward(self, x):
        return F.relu(x) ** 2


def test_autocast_gives_the_stock_dtype(device):
    stock, patched, report = twins(nn.ModuleList([nn.Softplus(), Squared(), nn.GELU()]))
    x = inputs(device, torch.bfloat16)
    assert len(report.replaced) == 3
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close([layer(x) for layer in patched], [layer(x) for layer in stock])


# Gates


def swish(x):
    return x * torch.sigmoid(x)


def chunked(self, x):
    gate, up = self.ab(x).chunk(2, dim=-1)
    return self.c(up * self.act(gate))


def split_with_the_gate_second(self, x):
    parts = torch.split(self.ab(x), self.half_width, -1)
    return self.c(self.act(parts[1]) * parts[0])


def sliced(self, x):
    both = self.ab(x)
    half = both.shape[-1] // 2
    return self.act(both[..., :half]) * both[..., half:]


def among_other_work(self, x, *, shift=1.0):
    batch, length, _ = x.shape
    rows = x.reshape(batch * length, -1) + shift
    y = F.dropout(self.c(self.act(self.a(rows)) * self.b(rows)), 0.5, self.training)
    y += rows
    return y.view(x.shape)


GATED = {
    "plain": MLP.forward,
    "up first": lambda self, x: self.c(self.b(x) * self.act(self.a(x))),
    "function": lambda self, x: self.c(torch.mul(F.gelu(self.a(x), approximate="tanh"), self.b(x))),
    "methods": lambda self, x: self.c(self.a(x).relu().mul(self.b(x))),
    "helper": lambda self, x: self.c(swish(self.a(x)) * self.b(x)),
    "leaky": lambda self, x: self.c(F.leaky_relu(self.a(x), self.scale) * self.b(x)),
    "bare weights": lambda self, x: (
        (self.act(F.linear(x, self.a.weight)) * (x @ self.b.weight.T)) @ self.c.weight.T
    ),
    "chunk": chunked,
    "split": split_with_the_gate_second,
    "slices": sliced,
    "among other work": among_other_work,
}


@each(GATED)
def test_a_gate_is_fused(name, device):
    stock, patched, report = twins(with_forward(GATED[name]).to(device))
    x = inputs(device)
    assert "" in report.replaced
    assert name == "among other work" or is_fused(patched, x)
    assert not {"SiluBackward0", "SplitBackward0", "SliceBackward0"} & set(nodes_before(patched(x)))
    assert_alike(patched, stock, x)
    assert_alike(patched.eval(), stock.eval(), x)
    assert saved_bytes(lambda: patched(x)) <= saved_bytes(lambda: stock(x))


def when_training(self, x):
    gate = self.act(self.a(x))
    if self.training:
        gate = self.drop(gate)
    return self.c(gate * self.b(x))


def without_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.c(self.act(self.a(x)) * self.b(x))


def remembering(self, x):
    self.last = x.detach()
    return self.c(self.act(self.a(x)) * self.b(x))


def logging(self, x):
    LOG.append(x.shape)
    return self.c(self.act(self.a(x)) * self.b(x))


def collecting(self, x):
    parts = []
    self.collect(parts, self.c(self.act(self.a(x)) * self.b(x)))
    return torch.cat(parts)


def used_again(self, x):
    gate = self.act(self.a(x))
    return self.c(gate * self.b(x)) + gate.sum()


def zeroed_meanwhile(self, x):
    gate = self.a(x)
    activated = gate.sigmoid()
    gate.zero_()
    return self.c(activated * self.b(x))


LOOK_ALIKES = {
    "clamped gate": (lambda self, x: self.c(self.act(self.a(x).clamp(max=1)) * self.b(x)), "no activation"),
    "clamped up": (lambda self, x: self.c(self.act(self.a(x)) * self.b(x).clamp(-1, 1)), "plain projection"),
    "scaled gate": (lambda self, x: self.c(self.act(self.a(x) * self.scale) * self.b(x)), "no activation"),
    "shifted up": (lambda self, x: self.c(self.act(self.a(x)) * (self.b(x) + 1)), "plain projection"),
    "no activation": (lambda self, x: self.act(self.c(self.a(x) * self.b(x))), "plain projection"),
    "widened": (lambda self, x: self.c(self.act(self.a(x).float()) * self.b(x)), "tensor's float"),
    "dropped gate": (lambda self, x: self.c(self.drop(self.act(self.a(x))) * self.b(x)), "training mode"),
    "normed product": (lambda self, x: self.c(self.norm(self.act(self.a(x)) * self.b(x))), "straight to"),
    "in place": (lambda self, x: self.c(F.silu(self.a(x), inplace=True) * self.b(x)), "in place"),
    "global": (lambda self, x: self.c(F.elu(self.a(x), SCALE) * self.b(x)), "variable SCALE"),
    "branch": (when_training, "branch"),
    "with": (without_autocast, "with or try"),
    "assignment": (remembering, "assigns"),
    "side effect": (logging, "variable LOG"),
    "shared list": (collecting, "list or a dict"),
    "used again": (used_again, "used again"),
    "zeroed meanwhile": (zeroed_meanwhile, "other work"),
}


@each(LOOK_ALIKES)
def test_a_look_alike_is_left_with_a_reason(name):
    forward, reason = LOOK_ALIKES[name]
    LOG.clear()
    stock, patched, report = twins(with_forward(forward))
    assert reason in report.left[""]
    assert vars(patched).keys() == vars(stock).keys()
    assert not LOG
    assert_alike(patched, stock, inputs())


def uneven_ends(self, x):
    gate, up, _ = self.ab(x).split([4, 4, 8], -1)
    return self.act(gate) * up


UNSUITED = {
    "broadcast": lambda self, x: self.c(self.act(self.narrow(x)) * self.b(x)),
    "not halves": uneven_ends,
    "overlapping": lambda self, x: self.act((both := self.ab(x))[..., :10]) * both[..., 6:],
}


@each(UNSUITED)
def test_shapes_that_cannot_be_fused_take_the_stock_route(name):
    stock, patched, report = twins(with_forward(UNSUITED[name]))
    assert "" in report.replaced
    assert_alike(patched, stock, inputs())


def test_mixed_dtypes_are_promoted_as_before():
    stock = MLP().double()
    stock.a.register_forward_hook(lambda module, args, output: output.float())
    stock, patched, _ = twins(stock)
    assert_alike(patched, stock, inputs(dtype=torch.float64), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("trained", ["a", "b", "c"])
def test_frozen_projections_cost_no_more_memory(trained):
    stock = MLP().requires_grad_(False)
    getattr(stock, trained).requires_grad_()
    stock, patched, _ = twins(stock)
    x = inputs()
    assert saved_bytes(lambda: patched(x)) <= saved_bytes(lambda: stock(x))


# After patching


def double_the_output(module):
    return module.register_forward_hook(lambda module, args, output: 2 * output)


CHANGES = {
    "attribute": lambda mlp: setattr(mlp.act, "alpha", 3.0),
    "activation": lambda mlp: setattr(mlp, "act", nn.Tanh()),
    "projection": lambda mlp: setattr(mlp, "b", nn.Sequential(mlp.b, nn.Tanh())),
    "forward": lambda mlp: setattr(mlp.act, "forward", torch.sin),
    "hook": lambda mlp: double_the_output(mlp.act),
    "pre-hook": lambda mlp: mlp.act.register_forward_pre_hook(lambda module, args: args[0] + 1),
    "backward hook": lambda mlp: mlp.act.register_full_backward_hook(lambda module, dx, dy: (2 * dx[0],)),
    "hook on a projection": lambda mlp: double_the_output(mlp.a),
    "hook on the whole": double_the_output,
}


@each(CHANGES)
@pytest.mark.parametrize("is_patched_first", [True, False])
def test_a_change_to_the_model_takes_effect(name, is_patched_first):
    stock = MLP(nn.ELU())
    patched = copy.deepcopy(stock)
    CHANGES[name](stock)
    for action in (patch, CHANGES[name])[:: 1 if is_patched_first else -1]:
        action(patched)
    assert_alike(patched, stock, inputs())


def test_a_change_to_a_class_takes_effect(monkeypatch):
    stock, patched, _ = twins(MLP(Swish()))
    monkeypatch.setattr(Swish, "forward", lambda self, x: x.cos())
    assert_alike(patched, stock, inputs())


def test_fusing_pauses_while_a_hook_watches_the_activation():
    _, patched, _ = twins(MLP())
    called = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        patched(inputs())
    assert called == [patched.a, patched.act, patched.b, patched.c, patched]
    assert is_fused(patched, inputs())


def test_a_forward_on_the_instance_stays():
    mlp = MLP()
    mlp.forward = torch.sin
    assert patch(mlp).left == {"": "its forward has been replaced"}
    unpatch(mlp)
    assert mlp.forward is torch.sin


def test_calls_keep_their_signature():
    stock, patched, _ = twins(with_forward(among_other_work).eval())
    x = inputs()
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    assert "SiluBackward0" not in nodes_before(patched(x=x))
    torch.testing.assert_close((patched(x=x), patched(x, shift=3.0)), (stock(x), stock(x, shift=3.0)))
    with pytest.raises(TypeError, match="unexpected keyword argument 'y'"):
        patched(y=x)


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_patched_and_has_its_own_weights(duplicate):
    stock, patched, _ = twins(MLP(nn.LeakyReLU()))
    twin = duplicate(patched)
    patched.act.negative_slope = 0.5
    nn.init.zeros_(patched.c.weight)
    assert is_fused(twin, inputs())
    assert_alike(twin, stock, inputs())


def test_a_replica_for_data_parallel_uses_its_own_layers():
    stock, patched, _ = twins(MLP())
    replica = patched._replicate_for_data_parallel()
    replica.c = stock.c = nn.Linear(HIDDEN, 3)
    x = inputs()
    assert is_fused(replica, x)
    torch.testing.assert_close(replica(x), stock(x))


def test_patching_twice_changes_nothing_and_unpatch_restores_everything():
    model = nn.Sequential(MLP(), MLP(), nn.ReLU())
    before, keys = [set(vars(module)) for module in model.modules()], list(model.state_dict())
    assert patch(model).replaced == ["0", "0.act", "1", "1.act"]
    assert list(model.state_dict()) == keys
    assert type(model[0]) is MLP
    assert not is_fused(MLP(), inputs())
    assert patch(model).replaced == []
    assert is_fused(model, inputs())
    unpatch(model)
    assert [set(vars(module)) for module in model.modules()] == before
    assert b"gpuact" not in pickle.dumps(model)


def test_unpatch_reaches_under_a_later_wrapper():
    _, patched, _ = twins(MLP())
    patched.forward = wrapper = functools.partial(lambda inner, x: inner(x), patched.forward)
    assert is_fused(patched, inputs())
    unpatch(patched)
    assert patched.forward is wrapper
    assert not is_fused(patched, inputs())


def test_patch_runs_none_of_the_model():
    calls = []

    class Watched(MLP):
        @property
        def watched(self):
            calls.append("property")
            return self.act

        def forward(self, x):
            return self.c(self.watched(self.a(x)) * self.b(x)) + torch.rand(1)

    model, state = Watched(), torch.get_rng_state()
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: calls.append("hook")):
        assert "" not in patch(model).replaced
    assert not calls
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_scripted_traced_and_lazy_modules_survive():
    lazy = MLP()
    lazy.a = nn.LazyLinear(HIDDEN)
    model = nn.Sequential(torch.jit.script(MLP(nn.GELU())), torch.fx.symbolic_trace(MLP()), lazy)
    assert patch(model).replaced == ["1.act", "2.act"]
    assert model(inputs()).shape == inputs().shape


def test_the_report_prints_as_a_table():
    assert str(patch(nn.Sequential(MLP(), MLP(), nn.ReLU(), nn.Linear(1, 1)))).splitlines() == [
        "module  class  count  outcome",
        "*       MLP    2      uses gated(activation=silu)",
        "*.act   SiLU   2      uses silu",
        "2       ReLU   1      left: torch's keeps less memory for backward",
    ]
    with pytest.raises(TypeError, match=r"pass a torch\.nn\.Module"):
        patch(torch.relu)


@each(["plain", "chunk", "leaky"])
def test_a_patched_module_compiles_and_exports(name, device):
    stock, patched, _ = twins(with_forward(GATED[name]).to(device))
    x = inputs(device)
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), patched(x))
    compiled(x).sum().backward()
    stock(x).sum().backward()
    torch.testing.assert_close(patched.c.weight.grad, stock.c.weight.grad)
    program = torch.export.export(patched, (x,))
    assert "gpuact" in str(program.graph)
    torch.testing.assert_close(program.module()(x), stock(x))


def test_compiled_code_follows_a_new_setting_as_the_stock_module_does():
    stock, patched, _ = twins(MLP(nn.ELU()))
    x = inputs()
    torch.compiler.reset()
    ours, theirs = (torch.compile(module, fullgraph=True, backend="eager") for module in (patched, stock))
    for alpha in (1.0, 3.0):
        stock.act.alpha = patched.act.alpha = alpha
        torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("documented", [Activation, patch])
def test_the_examples_in_docstrings_hold(documented):
    (example,) = doctest.DocTestFinder(recurse=False).find(documented)
    result = doctest.DocTestRunner(verbose=False).run(example)
    assert result.attempted
    assert not result.failed
