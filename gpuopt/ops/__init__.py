"""High-precision fused ops."""
