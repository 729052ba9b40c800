"""The machine that a run is made on: how much of it is used, and what it is."""

import os
import platform
import re
import shlex
import sys
import threading
import time
from contextlib import suppress
from importlib.metadata import distributions
from itertools import pairwise
from pathlib import Path
from typing import Any

# The last two are XLA's.
THREAD_VARIABLES = ("GPUACT_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NPROC", "PJRT_NPROC")
PACKAGES = re.compile(r"numpy|scipy|numba(.cuda)?|torch|jax|onnxruntime|cupy.*|triton")
# PyTorch's own choice is the temporary folder, which a restart empties.
COMPILER_CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuact-benchmarks")
# ONNX Runtime has no such setting.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "haswell",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def _usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cpu_count() -> int:
    return len(_usable_cpus())


def set_up_libraries(threads: int, avx2: bool) -> None:
    """Give every library the same cores. They read these settings on import, so this comes first."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
    os.environ.update(AVX2 if avx2 else {})
    caches = COMPILER_CACHES / ("avx2" if avx2 else "native")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(caches / "torch"))
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(caches / "jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # NumPy asks for huge pages by default. Without them, PyTorch's large results would time page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, _usable_cpus()[-threads:])


def _own_threads_running() -> bool:
    for thread in os.listdir("/proc/self/task"):
        if int(thread) != threading.get_native_id():
            with suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb", buffering=0) as stat:
                if stat.read(256).rpartition(b") ")[2].startswith(b"R"):
                    return True
    return False


def settle() -> None:
    """Wait until the last contender's threads stop spinning, since they would take cores from the next."""
    if sys.platform != "linux":
        time.sleep(0.02)
        return
    deadline = time.perf_counter() + 0.3
    while _own_threads_running() and time.perf_counter() < deadline:
        pass


def is_crowded() -> bool:
    """Whether another process wants one of our cores, which makes an OpenMP call take milliseconds."""
    if sys.platform != "linux":
        return False
    others = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
    return others + cpu_count() > os.cpu_count()


def _hardware(device: str) -> str:
    if device == "cuda":
        import torch

        return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text() if info.exists() else "", re.MULTILINE))
    name = fields.get("model name") or platform.processor() or platform.machine()
    simd = " with AVX-512" * ("avx512f" in fields.get("flags", ""))
    family = f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    return f"{name}{family}{simd}, {os.cpu_count()} CPUs"


def describe(device: str, module: str) -> dict[str, Any]:
    versions = {
        package.name: package.version for package in distributions() if PACKAGES.fullmatch(package.name)
    }
    # Where the results went, and what else was timed, are no part of how they were made.
    arguments = [
        word
        for last, word in pairwise(sys.argv)
        if "--baseline" not in (last, word) and (last != "--save" or word.startswith("--"))
    ]
    return {
        "device": device,
        "hardware": _hardware(device),
        "versions": {"Python": platform.python_version()} | dict(sorted(versions.items())),
        "commands": [shlex.join(["python", "-m", module, *arguments])],
    }
