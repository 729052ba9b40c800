"""cross_entropy: its options and methods, and the faults that a loss is prone to."""

import mmap
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import inf, nan

import gpuact as ga
from tests import row_reference as reference
from tests.arrays import (
    assert_close,
    assert_equal,
    assert_identical,
    cast,
    compute_type,
    each_half_dtype,
    normal,
    peak_bytes,
    wide,
)
from tests.backends import CPU
from tests.row_reference import EVERY_LOSS_OPTION, assert_matches, class_weights, random_labels

CLASSES = 70
REDUCTIONS = ["mean", "sum", "none"]

per_row = ga.cross_entropy.bind(reduction="none")


def batch(rows=(3, 5), dtype=np.float32):
    logits = normal((*rows, CLASSES), dtype)
    return logits, random_labels(logits)


def assert_value_and_grad_match(backend, logits, labels, weight=None, **params):
    loss, dlogits = reference.cross_entropy(logits, labels, weight=weight, **params)
    weight = None if weight is None else backend.put(weight)
    got = backend.call(ga.cross_entropy.value_and_grad, logits, labels, weight=weight, **params)
    assert_matches(got[0], loss, compute_type(logits.dtype))
    assert_matches(got[1], dlogits, logits.dtype)
    return got


def assert_every_method_matches(backend, logits, labels, weight=None, **params):
    loss, _ = assert_value_and_grad_match(backend, logits, labels, weight, **params)
    dy = normal(loss.shape, loss.dtype, seed=1)
    exact_loss, dlogits = reference.cross_entropy(logits, labels, dy, weight=weight, **params)
    op, weight = ga.cross_entropy.bind(**params), None if weight is None else backend.put(weight)
    y, pullback = op.vjp(backend.put(logits), backend.put(labels), weight=weight)
    for got in backend.call(op, logits, labels, weight=weight), backend.get(y):
        assert_matches(got, exact_loss, loss.dtype)
    for got in (
        backend.call(op.backward, logits, labels, dy, weight=weight),
        backend.get(pullback(backend.put(dy))),
    ):
        assert_matches(got, dlogits, logits.dtype)


def test_every_method(backend):
    assert_every_method_matches(backend, *batch(), reduction="none")


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_every_option_in_every_method(reduction):
    weight = class_weights(CLASSES)
    assert_every_method_matches(CPU, *batch(), weight, reduction=reduction, **EVERY_LOSS_OPTION)


@pytest.mark.parametrize(
    "params",
    [
        {"reduction": "sum"},
        {"weight": class_weights(CLASSES)},
        {"label_smoothing": 0.1},
        {"label_smoothing": 1.0},
        {"softcap": 4.0},
        {"softcap": 1e30},
        {"z_loss": 0.01},
    ],
    ids=lambda params: next(iter(params)),
)
def test_each_option_alone(params):
    assert_value_and_grad_match(CPU, *batch(), **params)


@pytest.mark.parametrize("ignore_index", [-1, 0, CLASSES, 2**40])
def test_any_ignore_index(ignore_index):
    logits, labels = batch()
    labels[labels < 0] = ignore_index
    assert_value_and_grad_match(CPU, logits, labels, ignore_index=ignore_index)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [(np.float16, np.float16), (bfloat16, np.float32), (np.float64, np.float64)]
)
def test_every_dtype(dtype, weight_dtype):
    weight = cast(class_weights(CLASSES), weight_dtype)
    assert_value_and_grad_match(CPU, *batch(dtype=dtype), weight, **EVERY_LOSS_OPTION)


def test_labels_in_any_form():
    logits, labels = normal((9, CLASSES)), np.arange(9) * 7
    forms = [labels.astype(code) for code in ("i1", "u1", ">i2", "u2", "i4", ">u4", "u8")]
    forms += [labels.tolist(), range(0, 63, 7), labels.repeat(2)[::2], labels[::-1].copy()[::-1]]
    for form in forms:
        assert_identical(per_row(logits, form), per_row(logits, labels))


def test_one_row_and_a_number_as_dy():
    logits = normal(CLASSES)
    for op in ga.cross_entropy, per_row:
        loss, dlogits = reference.cross_entropy(logits, 3, 2.5)
        assert_matches(op(logits, 3), loss, np.float32)
        assert_matches(op.backward(logits, 3, 2.5), dlogits, np.float32)
    logits, labels = batch()
    assert_identical(per_row.backward(logits, labels, 1), per_row.value_and_grad(logits, labels)[1])


@pytest.mark.parametrize("label", [CLASSES - 1, -100])
def test_one_label_with_weights(backend, label):
    assert_value_and_grad_match(backend, normal(CLASSES), label, class_weights(CLASSES))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(0, 5), (0, 0), (2, 0, 5)], ids=str)
def test_no_rows(backend, shape, reduction):
    logits, labels = normal(shape), np.zeros(shape[:-1], np.int64)
    loss = np.zeros(labels.shape if reduction == "none" else (), np.float32)
    op = ga.cross_entropy.bind(reduction=reduction)
    assert_identical(backend.call(op.value_and_grad, logits, labels), (loss, logits))
    y, pullback = op.vjp(backend.put(logits), backend.put(labels))
    assert_identical(backend.get((y, pullback(1.0))), (loss, logits))


def test_a_confident_winner_keeps_its_small_loss_and_gradient(backend):
    logits, labels = np.full((3, 5, CLASSES), -inf, np.float32), np.full((3, 5), 40)
    logits[..., [40, 0, 69]], small = [20, 0, -1], np.exp(-20) + np.exp(-21)
    loss, dlogits = backend.call(per_row.value_and_grad, logits, labels)
    np.testing.assert_allclose(loss, small, rtol=1e-6)
    _, pullback = per_row.vjp(backend.put(logits), backend.put(labels))
    for got in dlogits, backend.get(pullback(1.0)), backend.call(per_row.backward, logits, labels, dy=1.0):
        np.testing.assert_allclose(got[..., 40], -small, rtol=1e-6)


def test_a_capped_winner_in_a_long_16_bit_row_keeps_its_small_loss(backend):
    logits = np.full((3, 70_001), -20, np.float16)
    logits[:, 40_000] = 17, 19, 23
    loss = backend.call(per_row, logits, labels := np.full(3, 40_000), softcap=30.0)
    want, _ = reference.cross_entropy(logits, labels, reduction="none", softcap=30.0)
    np.testing.assert_allclose(loss, want.value, rtol=1e-4)


def test_huge_logits(backend):
    logits, labels = batch()
    logits[0] += 1e8
    logits[1] *= 1e36
    assert_every_method_matches(backend, logits, labels, reduction="none")


def test_all_labels_ignored(backend):
    logits, labels = np.full((3, 5, CLASSES), nan, np.float32), np.full((3, 5), -100)
    weight = backend.put(class_weights(CLASSES))
    got = backend.call(ga.cross_entropy.value_and_grad, logits, labels, weight=weight, **EVERY_LOSS_OPTION)
    assert_equal(got[0], 0)
    assert_equal(got[1], 0)


def test_an_ignored_row_may_hold_anything(backend):
    logits, labels = batch()
    logits[labels < 0] = nan
    assert_every_method_matches(backend, logits, labels, reduction="none")
    dy = np.where(labels < 0, np.float32(nan), 1)
    assert_equal(backend.call(per_row.backward, logits, labels, dy)[labels < 0], 0)


@pytest.mark.parametrize("label", [-1, CLASSES, 2**32 + 1, 2**32 - 100, -(2**63)])
def test_a_label_out_of_range(backend, label):
    logits, labels = batch()
    labels[1, 2] = label
    on_backend, weight = backend.put(logits), backend.put(class_weights(CLASSES))

    def train():
        return per_row.value_and_grad(on_backend, backend.put(labels), weight=weight, out=on_backend)

    if backend is CPU:
        with pytest.raises(ValueError, match=f"labels holds {label}, but logits has {CLASSES} classes"):
            train()
        assert_identical(on_backend, logits)
    else:
        loss, dlogits = backend.get(train())
        assert_equal(np.isnan(loss), labels == label)
        assert_equal(np.isnan(dlogits), np.broadcast_to((labels == label)[..., None], logits.shape))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint64])
def test_an_unsigned_label_never_passes_for_ignore_index(dtype):
    with pytest.raises(ValueError, match="labels holds"):
        per_row(normal((9, CLASSES)), np.full(9, -100).astype(dtype))


def test_weights_with_smoothing_and_an_ignored_label():
    logits, weight = np.log(np.float32([[1, 1, 2], [4, 2, 2], [1, 2, 3]])), [1, 2, 4]
    surprises = np.log([[4, 4, 2], [2, 4, 4]])
    on_labels, spread = 4 * surprises[0, 2] + 2 * surprises[1, 1], (surprises @ weight).sum() / 3
    got = ga.cross_entropy(logits, [2, 1, -100], weight=weight, label_smoothing=0.25)
    assert_close(got, (0.75 * on_labels + 0.25 * spread) / (4 + 2), np.float32)


def test_a_logit_of_minus_infinity(backend):
    logits, labels = normal((3, 5, CLASSES)), np.full((3, 5), 3)
    logits[..., 40:], labels[0, 0] = -inf, 50
    assert_every_method_matches(backend, logits, labels, reduction="none")
    loss, dlogits = backend.call(per_row.value_and_grad, logits, labels)
    assert_equal(np.isfinite(loss), labels == 3)
    assert np.isfinite(dlogits).all()


def test_a_soft_cap_does_not_unmask_padding():
    logits, labels = batch()
    padded = np.pad(logits, [(0, 0), (0, 0), (0, 58)], constant_values=-inf)
    loss, dlogits = ga.cross_entropy.value_and_grad(padded, labels, softcap=4.0)
    assert_matches(loss, reference.cross_entropy(logits, labels, softcap=4.0)[0], np.float32)
    assert_equal(dlogits[..., CLASSES:], 0)


def test_a_bfloat16_gradient_of_the_true_class_is_not_rounded_to_zero():
    logits = np.zeros((2, CLASSES), bfloat16)
    logits[:, 5] = 15
    want = -1 / (1 + np.exp(15) / (CLASSES - 1))
    for dlogits in per_row.value_and_grad(logits, [5, 5])[1], per_row.vjp(logits, [5, 5])[1](1.0):
        np.testing.assert_allclose(wide(dlogits[:, 5]), want, rtol=2**-8)


@each_half_dtype
def test_a_16_bit_mean_over_70_000_rows(dtype):
    logits, labels = np.zeros((70_000, 20), dtype), np.arange(70_000) % 20
    assert_close(ga.cross_entropy(logits, labels), np.log(20), np.float32)


def test_logits_are_overwritten_only_when_asked(backend):
    logits, labels = batch()
    x, labels = backend.put(logits), backend.put(labels)
    want = backend.get(per_row.value_and_grad(x, labels))
    _, pullback = per_row.vjp(x, labels)
    first = backend.get(pullback(1.0))
    per_row(x, labels), per_row.backward(x, labels, 1.0)
    assert_identical(backend.get((x, pullback(1.0))), (logits, first))
    loss, dlogits = per_row.value_and_grad(x, labels, out=x)
    assert dlogits is x
    assert_identical(backend.get((loss, x)), want)


def test_a_pullback_outlives_its_labels_and_logits_that_the_loss_overwrote():
    logits, labels = batch()
    want = per_row.vjp(logits, labels)[1](1.0)
    _, pullback = per_row.vjp(logits, labels, out=logits.reshape(-1)[:15].reshape(3, 5))
    labels[:] = 10**9
    assert_identical(pullback(1.0), want)


def test_a_fully_masked_row(backend):
    logits, labels = normal((3, 5, CLASSES)), np.full((3, 5), 3)
    logits[1] = -inf
    loss, dlogits = backend.call(per_row.value_and_grad, logits, labels)
    assert_equal(loss[1], inf)
    assert_equal(dlogits[1], 0)
    assert_equal(ga.cross_entropy.value_and_grad(logits, labels, label_smoothing=1.0)[0], inf)


def test_a_weight_of_zero_hides_an_infinite_loss_but_not_nan():
    logits, weight = normal((3, CLASSES)), np.zeros(CLASSES, np.float32)
    logits[0, 3], logits[1, 9] = -inf, nan
    assert_equal(per_row(logits, [3, 3, 3], weight=weight), [0, nan, 0])


def lazily_zeroed(shape, strides, dtype):
    size = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + np.dtype(dtype).itemsize
    no_reserve = 0x4000  # Python names this flag only from 3.13
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    return np.ndarray(shape, dtype, memory, strides=strides)


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is mapped but not reserved")
@pytest.mark.parametrize("strides", [(2**34 + 4, 4), (4, 2**29)], ids=["between rows", "along a row"])
def test_offsets_past_2_to_the_32(strides):
    logits, labels = batch(rows=(3,))
    far_apart = lazily_zeroed(logits.shape, strides, np.float32)
    far_apart[...] = logits
    got = per_row.value_and_grad(far_apart, labels, out=far_apart)
    for result, exact in zip(got, reference.cross_entropy(logits, labels, reduction="none"), strict=True):
        assert_matches(result, exact, np.float32)


def test_memory_at_a_vocabulary_of_32_000():
    logits, labels = normal((64, 32_000), bfloat16), np.arange(64)
    assert peak_bytes(lambda: per_row.value_and_grad(logits, labels, out=logits)) < logits.nbytes * 0.05
    assert peak_bytes(lambda: per_row.vjp(logits, labels)) < logits.nbytes * 0.01
    assert 0 < per_row.vjp(logits, labels)[1].nbytes < logits.nbytes * 0.01


@pytest.mark.parametrize(
    ("error", "words", "keywords"),
    [
        (TypeError, "labels has dtype float", {"labels": [0.0, 1.0]}),
        (TypeError, "labels has dtype bool", {"labels": [True, False]}),
        (TypeError, "labels is None", {"labels": None}),
        (ValueError, "labels has shape", {"labels": [0, 1, 2]}),
        (ValueError, "labels has shape", {"labels": [[0], [1]]}),
        (ValueError, "labels has shape", {"labels": 0}),
        (ValueError, "axis", {"axis": 2}),
        (ValueError, "reduction", {"reduction": "batchmean"}),
        (TypeError, "ignore_index", {"ignore_index": None}),
        (ValueError, "weight has shape", {"weight": [1.0, 2.0]}),
        (TypeError, "weight has dtype float64", {"weight": np.ones(3)}),
        *((ValueError, "label_smoothing", {"label_smoothing": value}) for value in (-0.1, 1.1)),
        *((ValueError, "softcap", {"softcap": value}) for value in (0, -1, inf)),
        *((ValueError, "z_loss", {"z_loss": value}) for value in (-1, inf, nan)),
    ],
    ids=str,
)
def test_refusals(error, words, keywords):
    logits = normal((2, 3))
    with pytest.raises(error, match=words):
        ga.cross_entropy.value_and_grad(logits, out=logits, **{"labels": [0, 1]} | keywords)
    assert_identical(logits, normal((2, 3)))


def test_other_refusals():
    logits = normal((2, 3), np.float16)
    with pytest.raises(TypeError, match="dy has dtype float16 but the output has float32"):
        ga.cross_entropy.backward(logits, [0, 1], np.float16(1))
    with pytest.raises(ValueError, match="dy has shape"):
        ga.cross_entropy.backward(logits, [0, 1], np.ones(2, np.float32))
    with pytest.raises(ValueError, match="no classes"):
        ga.cross_entropy(logits[:, :0], [-100, -100])
    with pytest.raises(TypeError, match="give it to the call"):
        ga.cross_entropy.bind(weight=np.ones(3))
