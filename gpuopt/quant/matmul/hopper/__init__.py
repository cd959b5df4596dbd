"""The FP8 matmuls for Hopper, in Gluon: one main loop, with an epilogue that stores and one that casts."""
