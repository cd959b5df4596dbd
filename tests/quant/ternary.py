"""BitNet's rules in NumPy, and a Linear made of them and of PyTorch's own ops."""

import numpy as np
import torch
import torch.nn.functional as F

_ONE, _FLOOR = np.float32(1), np.float32(1e-5)


def _array(tensor):
    return tensor.detach().float().cpu().numpy()


def weight_codes(weight):
    values = _array(weight)
    gamma = np.maximum(np.float32(np.abs(values).sum(dtype=np.float64) / max(values.size, 1)), _FLOOR)
    codes = np.rint(values * (_ONE / gamma)).clip(-1, 1)
    return torch.tensor(codes, device=weight.device), torch.tensor([gamma], device=weight.device)


@np.errstate(all="ignore")
def token_values(x):
    values = _array(x)
    multiplier = _ONE / np.abs(values).max(-1, keepdims=True, initial=_FLOOR) * np.float32(127)
    return torch.tensor(np.rint(values * multiplier).clip(-128, 127) * (_ONE / multiplier), device=x.device)


def straight_through(x, weight, bias=None):
    def rounded(tensor, values):
        return values.to(tensor.dtype) + (tensor - tensor.detach())

    return F.linear(rounded(x, token_values(x)), rounded(weight, torch.mul(*weight_codes(weight))), bias)
