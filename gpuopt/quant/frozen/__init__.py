"""Weights that are held only as packed codes, and the weight-only Linear over them."""
