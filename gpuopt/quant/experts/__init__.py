"""Mixtures of experts: Linears and whole MLPs whose rows are in groups, each with weights of its own."""
