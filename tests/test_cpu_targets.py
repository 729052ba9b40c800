"""The CPU kernels stay right with narrower vectors, and without FMA or hardware float16."""

import platform

import pytest

from tests.processes import run_python

# Between them, these use every elementary function, every dtype, masks, sums and partial vectors.
TESTS = [
    *(
        f"tests/test_accuracy.py::test_error_is_within_the_bound[cpu-{op}-{dtype}]"
        for op, dtypes in {
            "gelu": ["float16", "bfloat16", "float32", "float64"],
            "tanh": ["float32", "float64"],
            "softplus": ["float32", "float64"],
            "elu": ["float32", "float64"],
            "mish": ["float32"],
            "cube": ["float16"],
        }.items()
        for dtype in dtypes
    ),
    "tests/test_layouts.py::test_length_does_not_matter[cpu-float16]",
    "tests/test_pullbacks.py::test_masks_of_every_length[cpu-float32]",
    "tests/test_softmax.py::test_every_dtype[cpu-float32-log_softmax]",
    "tests/test_sums.py::test_16_bit_terms_are_summed_in_float32[cpu-float16]",
]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 CPU")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma,+f16c"), ("generic", "")])
def test_older_processors(name, features):
    report = run_python(
        *("-m", "pytest", "-q", "-p", "no:cacheprovider", *TESTS),
        NUMBA_CPU_NAME=name,
        NUMBA_CPU_FEATURES=features,
    )
    assert f"{len(TESTS)} passed" in report
