"""Rotary embedding, with any RMSNorm of each head before it."""
