"""Lists the packages. Setuptools cannot find those of `kernels/` under their installed name by itself."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["gpuact", "gpuact.*"]),
        "gpuact.kernels",
        *(f"gpuact.kernels.{name}" for name in find_packages("kernels")),
    ]
)
