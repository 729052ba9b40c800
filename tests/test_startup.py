"""Importing the package, and running it as a program."""

from tests.backends import has_gpu
from tests.processes import run_python, run_script


def test_import_loads_no_framework_and_compiles_nothing(tmp_path):
    script = """
import sys
from numba.core import event

with event.install_recorder("numba:run_pass") as compilations:
    import gpuact
print(len(compilations.buffer), *{"cupy", "numba.cuda", "torch", "dask", "matplotlib"} & set(sys.modules))
"""
    assert run_python("-c", script, GPUACT_CACHE_DIR=tmp_path) == "0"
    assert not any(tmp_path.iterdir())


def test_numpy_arrays_need_no_optional_package():
    script = """
    import sys
    sys.modules.update(dict.fromkeys(["cupy", "numba_cuda", "torch", "dask", "matplotlib", "scipy"]))
    x = np.float32([-1, 1])
    print(ga.relu(x), ga.relu.vjp(x)[1](x), ga.softmax(0 * x))
    """
    assert run_script(script) == "[0. 1.] [0. 1.] [0.5 0.5]"


def test_a_cuda_array_without_cupy_says_what_to_install():
    script = """
    import sys
    sys.modules["cupy"] = None

    class DeviceArray:
        __cuda_array_interface__ = {"shape": (0,), "typestr": "<f4", "data": (0, False), "version": 3}

    try:
        ga.relu(DeviceArray())
    except ImportError as error:
        print(error)
    """
    assert "gpuact[cuda" in run_script(script)


def test_the_program_reports_on_each_backend():
    report = run_python("-m", "gpuact").lower()
    for word in ["cpu", "gelu", "backward", "numpy", *(["cupy"] if has_gpu() else [])]:
        assert word in report


def test_the_program_has_help():
    assert run_python("-m", "gpuact", "--help").startswith("usage: python -m gpuact")
