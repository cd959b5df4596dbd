"""Fused Triton ops for training in block-scaled low precision."""

from gpuopt.models.convert import convert
from gpuopt.models.report import Report
from gpuopt.nn.linear import MXLinear
from gpuopt.quant.linear.function import mx_linear
from gpuopt.quant.quantize import QuantizedTensor, quantize, quantize_both
from gpuopt.quant.recipe import Recipe

__version__ = "0.1.0"

__all__ = ["MXLinear", "QuantizedTensor", "Recipe", "Report", "convert", "mx_linear", "quantize", "quantize_both"]
