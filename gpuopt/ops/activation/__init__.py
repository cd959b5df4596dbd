"""Activations: GELU with a bias, the gated ones, and those in a matmul's epilogue."""
