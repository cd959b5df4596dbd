"""Frozen models on disk."""
