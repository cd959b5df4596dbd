"""Attention that keeps one number for each row, and recomputes its probabilities in backward."""
