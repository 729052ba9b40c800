"""The floor for start-up time: import Numba and call one cached function."""

import numba
import numpy as np


@numba.njit(cache=True)
def double(x: np.ndarray) -> None:
    for i in range(x.size):
        x[i] *= 2


if __name__ == "__main__":
    double(np.ones(256, np.float32))
