"""Every op, there and back, on CUDA arrays and on CUDA tensors, beside the CPU.

`ci/gpu.sh` runs the first layout as its smoke test, and all of them under compute-sanitizer.
"""

import numpy as np
import pytest

import gpuact as ga
from tests.arrays import as_tuple, assert_close, normal
from tests.backends import needs_gpu, require


@ga.activation
def snake(x, alpha):
    return x + np.sin(alpha * x) ** 2 / (1 + alpha * alpha)


def labels(x):
    return np.arange(len(x)) * 97 % x.shape[1]


def like(x, *shape):
    return np.asarray(normal(shape or x.shape, seed=1) / 4, x.dtype)


def nothing(x):
    return ()


# An op, and from a NumPy x to its further inputs. Those given by keyword come last, in a dict.
FAMILIES = {
    "relu": (ga.relu, nothing),
    "gelu": (ga.gelu, nothing),
    "grad": (ga.grad(ga.silu), nothing),
    "formula": (snake, lambda x: [like(x, len(x), 1)]),
    "prelu": (ga.prelu, lambda x: [like(x, x.shape[1])]),
    "bias_act": (ga.bias_act.bind(activation="relu"), lambda x: [like(x, x.shape[1])]),
    "gated": (ga.gated.bind(activation="silu"), lambda x: [like(x)]),
    "glu": (ga.glu.bind(axis=0), nothing),
    "dense": (ga.dense.bind(activation="gelu"), lambda x: [like(x, x.shape[1], 3) / x.shape[1], like(x, 3)]),
    "softmax": (ga.softmax, nothing),
    "softmax, masked": (
        ga.softmax.bind(causal=True, scale=0.5),
        lambda x: [{"where": like(x, x.shape[1]) > -1}],
    ),
    "log_softmax": (ga.log_softmax.bind(axis=0), nothing),
    "logsumexp": (ga.logsumexp, nothing),
    "cross_entropy": (ga.cross_entropy, lambda x: [labels(x)]),
    "cross_entropy, weighted": (
        ga.cross_entropy.bind(label_smoothing=0.1, softcap=30.0, z_loss=1e-4),
        lambda x: [labels(x), {"weight": abs(like(x, x.shape[1]))}],
    ),
}

# A dtype, a shape and a view. Between them they have edges, gaps, shifts, parts and single elements.
LAYOUTS = [
    pytest.param(np.float32, (6, 64), np.s_[:], id="smoke"),
    *(
        pytest.param(*layout, id=f"layout{k}", marks=needs_gpu)
        for k, layout in enumerate(
            [
                (np.float16, (2, 1), np.s_[:]),
                (np.float16, (6, 771), np.s_[:]),
                (np.float16, (6, 4104), np.s_[:, 1:]),
                (np.float32, (600, 72), np.s_[:, :-8]),
                (np.float64, (6, 771), np.s_[:, ::2]),
                (np.float32, (2, 70_001), np.s_[:]),
            ]
        )
    ),
]


def test_no_kind_of_op_is_left_out():
    ops = [op for name in ga.__all__ if isinstance(op := getattr(ga, name), ga.Op)]
    kinds = {op.declaration for op in ops if not isinstance(op, ga.Activation)}
    assert kinds <= {op.declaration for op, _ in FAMILIES.values()}


def on_arrays(op, x, others, keywords, make):
    y, pullback = op.vjp(x, *others, **keywords)
    dy = make(like(y))
    return y, *as_tuple(pullback(dy)), *as_tuple(op.backward(x, *others, dy, **keywords))


def on_tensors(op, x, others, keywords, make):
    leaves = [tensor.requires_grad_() for tensor in (x, *others) if tensor.is_floating_point()]
    y = op(x, *others, **keywords)
    y.backward(make(like(y.detach().cpu().numpy())))
    return y, *(leaf.grad for leaf in leaves)


def tour(route, family, dtype, shape, view, make):
    (op, further), x = FAMILIES[family], normal(shape, dtype)
    others = [*further(x[view])]
    keywords = others.pop() if others and isinstance(others[-1], dict) else {}
    return route(op, make(x)[view], [*map(make, others)], {k: make(v) for k, v in keywords.items()}, make)


def assert_agree(got, want):
    for a, b in zip(got, want, strict=False):
        # Libraries add up a matmul's terms in their own orders, and a 16-bit product is rounded once more.
        assert_close(a, b, b.dtype.type, scale=float(abs(b).max()) * (4096 if b.itemsize == 2 else 16))


@pytest.mark.parametrize(("dtype", "shape", "view"), LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_arrays(cuda, family, dtype, shape, view):
    case = family, dtype, shape, view
    assert_agree(cuda.get(tour(on_arrays, *case, cuda.put)), tour(on_arrays, *case, np.array))


@needs_gpu
@pytest.mark.parametrize(("dtype", "shape", "view"), LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_tensors(family, dtype, shape, view):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    require(torch.cuda.is_available(), "PyTorch with CUDA")
    case = family, dtype, shape, view
    got = tour(on_tensors, *case, lambda array: torch.tensor(array, device="cuda"))
    assert_agree([tensor.detach().cpu().numpy() for tensor in got], tour(on_arrays, *case, np.array))
