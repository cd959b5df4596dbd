"""Low precision: formats, recipes, casts, scaled matmuls and the quantized ops."""
