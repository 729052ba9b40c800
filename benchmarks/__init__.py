"""Speed and accuracy of gpuact beside its peers. Run from a checkout: `python -m benchmarks --help`."""
