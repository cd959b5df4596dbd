"""Checks and times gpuopt beside bf16 and torchao. Run `python -m benchmarks`."""
