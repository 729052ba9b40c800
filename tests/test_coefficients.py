from pathlib import Path

from gpuact.kernels.math import coefficients
from tools import fit_coefficients


def test_the_committed_coefficients_are_what_the_script_fits():
    assert Path(coefficients.__file__).read_text(encoding="utf-8") == fit_coefficients.generate()
