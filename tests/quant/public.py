"""Reading what `quantize` returns."""

import torch

import gpuopt


def raw(quantized):
    scale = quantized.scale
    return quantized.data.view(torch.uint8).cpu(), (scale.view(torch.uint8) if scale.itemsize == 1 else scale).cpu()


def unpacked(codes):
    return torch.stack((codes & 15, codes >> 4), -1).flatten(-2)


def every_way(x, format, **options):
    """Codes, scales and values of x's rows: from the row and the column kernel, alone and together."""
    flipped = x.T.contiguous()
    for copy in (gpuopt.quantize(x, format, **options), gpuopt.quantize_both(x, format, **options)[0]):
        yield *raw(copy), copy.dequantize().cpu()
    for copy in (gpuopt.quantize(flipped, format, 0, **options), gpuopt.quantize_both(flipped, format, **options)[1]):
        yield *(part.T for part in raw(copy)), copy.dequantize().cpu().T
