"""Checks and times gpuopt beside PyTorch, torchao and Liger-Kernel. Run `python -m benchmarks`."""
