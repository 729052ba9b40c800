"""Every op is within 4 units forward and 8 backward, in every dtype."""

import pytest

from tests.accuracy import assert_accurate
from tests.arrays import DTYPES
from tests.op_table import ROWS


# One list of pairs keeps the two backends of a case together, so that they share its exact values.
@pytest.mark.parametrize(
    ("row", "dtype"), [pytest.param(r, d, id=f"{r}-{d.__name__}") for r in ROWS for d in DTYPES]
)
def test_error_is_within_the_bound(backend, row, dtype):
    assert_accurate(backend, row, dtype)
