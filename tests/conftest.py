import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.accuracy", "tests.arrays", "tests.backends", "tests.processes")

from tests.backends import load_backend, needs_gpu  # noqa: E402

os.environ.setdefault("GPUACT_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "kernels"))
os.environ.setdefault("MPLBACKEND", "agg")

# No deadline or health check: an example's first call may compile a kernel.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("repeatable")


@pytest.fixture
def cuda():
    return load_backend("cuda")


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    return load_backend(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return request.param
