"""However an array lies in memory, the result has the bits that a plain array gives."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import gpuact as ga
from tests.arrays import (
    as_tuple,
    assert_close,
    assert_identical,
    cast,
    each_dtype,
    normal,
    normals,
    peak_bytes,
)

SHAPE = (6, 10, 70)
VIEWS = {
    "whole": lambda a: a,
    "offset": lambda a: a.reshape(-1)[1:-2],
    "stepped": lambda a: a[..., ::3],
    "some rows": lambda a: a[::2, 1:8],
    "part of each row": lambda a: a[..., 3:68],
    "column": lambda a: a[..., 5],
    "transposed": lambda a: a.T,
    "permuted": lambda a: a.transpose(1, 2, 0),
    "reversed": lambda a: a[::-1, ::-1, ::-1],
    "rows reversed": lambda a: a[:, ::-1],
    "nine axes": lambda a: a.reshape(2, 3, 2, 5, 2, 5, 7)[::-1, 1:, None, ::-1, 1:, ::-1, None, 1:, 1:],
    "0-d": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, :0],
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def assert_reads_and_writes_views(backend, function, bases, views):
    """The last view of a spare array is `out`, and nothing around it may change."""
    *input_views, out_view = views
    inputs = [view(backend.put(base)) for base, view in zip(bases, input_views, strict=True)]
    want = backend.call(function, *(view(base).copy() for base, view in zip(bases, input_views, strict=True)))
    assert_identical(backend.get(function(*inputs)), want)

    spare = np.full_like(bases[0], 77)
    written = backend.put(spare)
    out = out_view(written)
    assert function(*inputs, out=out) is out
    out_view(spare)[...] = want
    assert_identical(backend.get(written), spare)


@each_dtype
@each_view
def test_views(backend, view, dtype):
    assert_reads_and_writes_views(backend, ga.gelu, [normal(SHAPE, dtype)], [view, view])


@each_view
def test_views_in_place(backend, view):
    x, dy = normals(SHAPE, SHAPE)
    new_x, new_dy = backend.put(x), backend.put(dy)
    x_view, dy_view = view(new_x), view(new_dy)
    assert ga.gelu.backward_inplace(x_view, dy_view) is dy_view
    assert ga.gelu.inplace(x_view) is x_view
    view(dy)[...] = backend.call(ga.gelu.backward, view(x).copy(), view(dy).copy())
    view(x)[...] = backend.call(ga.gelu, view(x).copy())
    assert_identical(backend.get((new_x, new_dy)), (x, dy))


@pytest.mark.parametrize("name", [name for name in VIEWS if name != "0-d"])
def test_views_in_ops_with_an_axis(backend, name):
    x, dy = (VIEWS[name](backend.put(base)) for base in normals(SHAPE, SHAPE))
    bias = backend.put(normal(2 * x.shape[-1]))[::-2]
    for function, inputs in [
        (ga.softmax, (x,)),
        (ga.softmax.backward, (x, dy)),
        (ga.bias_act.bind(activation=ga.gelu), (x, bias)),
        (ga.bias_act.bind(activation=ga.gelu).backward, (x, bias, dy)),
    ]:
        plain = backend.call(function, *(array.copy() for array in backend.get(inputs)))
        for got, want in zip(as_tuple(backend.get(function(*inputs))), as_tuple(plain), strict=True):
            assert_close(got, want, np.float32)  # sums may take another order


@st.composite
def views_of_one_shape(draw, count):
    """A base shape, and views of it that differ in where they start and in each axis's step and order."""
    shape = (*draw(array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)), draw(st.integers(1, 40)))
    base_shape = tuple(2 * length + 3 for length in shape)

    def draw_view():
        order = draw(st.permutations(range(len(shape))))
        steps = tuple(slice(draw(st.integers(0, 3)), None, draw(st.sampled_from([1, 2]))) for _ in shape)
        flips = tuple(slice(None, None, draw(st.sampled_from([1, -1]))) for _ in shape)
        stored_shape = tuple(base_shape[axis] for axis in order)
        undo = np.argsort(order).tolist()
        return lambda a: a.reshape(stored_shape).transpose(*undo)[steps][tuple(map(slice, shape))][flips]

    return base_shape, [draw_view() for _ in range(count)]


@given(views_of_one_shape(3))
def test_each_argument_may_have_its_own_layout(backend, example):
    shape, views = example
    assert_reads_and_writes_views(backend, ga.gelu.backward, normals(shape, shape), views)


@settings(max_examples=50)
@given(basic_indices(SHAPE, min_dims=1, allow_newaxis=True))
def test_a_part_of_the_input_gives_that_part_of_the_result(backend, index):
    x = normal(SHAPE)
    assert_identical(backend.get(ga.gelu(backend.put(x)[index])), backend.call(ga.gelu, x)[index])


@each_dtype
def test_length_does_not_matter(backend, dtype):
    x = normal(200_003, dtype)
    whole = backend.call(ga.gelu, x)
    for length in [*range(1, 70), 255, 1025, 70_001]:
        assert_identical(backend.call(ga.gelu, x[-length:]), whole[-length:])


@each_dtype
@pytest.mark.parametrize("op", [ga.gelu, ga.tanh, ga.mish, ga.elu], ids=str)
def test_neighbours_do_not_matter(backend, op, dtype):
    """A vector with one extreme lane may take a slower path, which must agree on the other lanes."""
    x, dy = normals(2048, 2048, dtype=dtype)
    calm = x / cast(4, dtype)
    wild = calm.copy()
    wild[::2] = cast(np.repeat([np.nan, np.inf, -np.inf, 9, -9, -90, 1e4, 1e-7], 128), dtype)
    assert_identical(backend.call(op, wild)[1::2], backend.call(op, calm)[1::2])
    assert_identical(backend.call(op.backward, wild, dy)[1::2], backend.call(op.backward, calm, dy)[1::2])


@pytest.mark.parametrize("strides", [(0, 4), (4, 0), (0, 0), (4, 4)], ids=str)
def test_broadcast_and_sliding_inputs(backend, strides):
    x = backend.xp.lib.stride_tricks.as_strided(backend.put(normal(100)), (30, 70), strides)
    assert_identical(backend.get(ga.gelu(x)), backend.call(ga.gelu, backend.get(x).copy()))


def test_fortran_order_is_kept(backend):
    x, dy = (backend.put(array).T for array in normals(SHAPE, SHAPE))
    for result in (ga.gelu(x), ga.gelu.backward(x, dy), ga.swiglu(x, dy), ga.softmax(x)):
        assert result.flags.f_contiguous


@each_dtype
@pytest.mark.parametrize("shape", [(4, 4), (5, 47), (16, 33), (47, 5), (70, 130)], ids=str)
def test_transposed_and_alternate_elements_reach_their_places(dtype, shape):
    """These go through the CPU's buffer a register at a time, with masks at the edges."""
    x, turned = normal(shape, dtype), np.full((shape[1] + 1, shape[0] + 1), 77, dtype)
    assert_identical(ga.identity(np.asfortranarray(x), out=np.empty_like(x)), x)
    assert_identical(ga.identity(np.repeat(x, 2, axis=1)[:, 1::2]), x)
    ga.identity.backward(x, x, out=turned[:-1, :-1].T)
    assert_identical(turned, np.pad(x.T, (0, 1), constant_values=77))


def unaligned(x, folder):
    return np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)


def record_field(x, folder):
    records = np.zeros(x.shape, [("value", x.dtype), ("tag", np.uint8)])
    records["value"] = x
    return records["value"]


def byte_swapped(x, folder):
    return x.astype(x.dtype.newbyteorder())


def memory_mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="c")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("store", [unaligned, record_field, byte_swapped, memory_mapped])
def test_unusual_host_memory_after_a_warm_call(store, dtype, tmp_path):
    x, dy = normals(SHAPE, SHAPE, dtype=dtype)
    y, dx, probabilities = ga.gelu(x), ga.gelu.backward(x, dy), ga.softmax(x)
    stored = store(x, tmp_path)
    assert_identical(ga.gelu(stored).astype(dtype), y)
    assert_identical(ga.gelu.backward(stored, dy).astype(dtype), dx)
    assert_close(ga.softmax(stored).astype(dtype), probabilities, dtype)
    assert ga.gelu.inplace(stored) is stored
    assert_identical(stored.astype(dtype), y)
    assert ga.gelu.backward(x, dy, out=stored) is stored
    assert_identical(stored.astype(dtype), dx)


def test_read_only_input_gives_a_writeable_result():
    x = normal(100)
    want = ga.gelu(x)
    x.flags.writeable = False
    assert_identical(ga.gelu(x), want)
    assert ga.gelu(x).flags.writeable


@pytest.mark.parametrize("name", ["whole", "transposed", "some rows", "part of each row"])
def test_arrays_with_contiguous_runs_are_not_copied(name):
    x, dy, out = (VIEWS[name](array) for array in normals(*3 * [(8, 100, 500)]))
    assert peak_bytes(lambda: ga.gelu.inplace(x)) < x.nbytes / 16
    assert peak_bytes(lambda: ga.gelu.backward(x, dy, out=out)) < x.nbytes / 16


@pytest.mark.skipif(
    not hasattr(os, "sysconf") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 15e9,
    reason="needs 16 GB of memory",
)
def test_more_than_two_billion_elements():
    x = np.zeros(2**31 + 5, np.float16)
    probes = [0, 2**30, 2**31 - 1, 2**31, 2**31 + 4]
    x[probes] = 7
    np.testing.assert_array_equal(ga.relu6.inplace(x)[probes], 6)
