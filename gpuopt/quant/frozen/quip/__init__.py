"""QuIP# (arXiv 2402.04396): weights rounded to a lattice between two random rotations, in plain PyTorch."""
