"""Fused Triton ops for training, in block-scaled low precision and in high precision."""

from gpuopt import _legacy  # noqa: F401
from gpuopt.models.audit import audit
from gpuopt.models.audit.report import AuditReport
from gpuopt.models.convert import convert
from gpuopt.models.convert.describe import report
from gpuopt.models.convert.patching import revert
from gpuopt.models.convert.reuse import reuse_weights
from gpuopt.models.freeze import freeze
from gpuopt.models.io.export import export
from gpuopt.models.io.load import load
from gpuopt.models.io.save import save
from gpuopt.models.report import Report
from gpuopt.nn.activation import GELU, Softmax, SwiGLU
from gpuopt.nn.bit import BitLinear
from gpuopt.nn.experts import MXExperts
from gpuopt.nn.linear import MXLinear
from gpuopt.nn.mlp import MXMLP
from gpuopt.nn.norm import LayerNorm, RMSNorm
from gpuopt.nn.tiled import TiledLinear
from gpuopt.ops.activation.function import gelu, swiglu
from gpuopt.ops.attention.function import attention
from gpuopt.ops.matmul.function import matmul
from gpuopt.ops.norm.function import add_rms_norm, layer_norm, rms_norm
from gpuopt.ops.rotary.function import rotary
from gpuopt.ops.softmax.function import softmax
from gpuopt.quant.experts.function import mx_grouped_linear
from gpuopt.quant.head.function import linear_cross_entropy
from gpuopt.quant.linear.function import mx_linear
from gpuopt.quant.quantize import QuantizedTensor, quantize, quantize_both
from gpuopt.quant.recipe import Recipe

__version__ = "0.1.0"

__all__ = [
    "GELU",
    "MXMLP",
    "AuditReport",
    "BitLinear",
    "LayerNorm",
    "MXExperts",
    "MXLinear",
    "QuantizedTensor",
    "RMSNorm",
    "Recipe",
    "Report",
    "Softmax",
    "SwiGLU",
    "TiledLinear",
    "add_rms_norm",
    "attention",
    "audit",
    "convert",
    "export",
    "freeze",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "load",
    "matmul",
    "mx_grouped_linear",
    "mx_linear",
    "quantize",
    "quantize_both",
    "report",
    "reuse_weights",
    "revert",
    "rms_norm",
    "rotary",
    "save",
    "softmax",
    "swiglu",
]
