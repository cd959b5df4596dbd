"""Randomized Hadamard rotations of any width, which spread a layer's outliers over all of its coordinates."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from gpuopt.quant.frozen.quip.precision import no_autocast

_SYLVESTER_ORDERS = (16, 32, 64, 128)
_WIDTH_STEP = 64
_LARGEST_MIXER = 512  # applying it costs its order in multiplications for each element


class Rotation(NamedTuple):
    """Random signs, zero padding to a * b, and the Kronecker product of `mixer` and Sylvester's matrix of order b."""

    signs: torch.Tensor  # int8 [width], of +-1
    mixer: torch.Tensor  # int8 [a, a], a Hadamard matrix that need not be symmetric


def _is_prime(n: int) -> bool:
    return n > 1 and all(n % divisor for divisor in range(2, math.isqrt(n) + 1))


def _paley_prime(order: int) -> int | None:
    """The prime from which Paley's first construction, or else his second, gives this order."""
    if order % 4 == 0 and _is_prime(order - 1):
        return order - 1
    return order // 2 - 1 if order % 8 == 4 and _is_prime(order // 2 - 1) else None


def _core_order(order: int) -> int | None:
    """The smallest order that doubles up to this one and is 1 or Paley's. None if there is no such order."""
    core = order // (order & -order)
    while core <= order:
        if core == 1 or _paley_prime(core):
            return core
        core *= 2
    return None


def _sylvester(order: int, device: torch.device | str) -> torch.Tensor:
    """(-1) ** popcount(i & j)."""
    index = torch.arange(order, device=device)
    bits = (index[:, None] & index)[..., None] >> torch.arange(order.bit_length(), device=device)
    return 1 - 2 * (bits.sum(-1) & 1)


def _paley(prime: int) -> torch.Tensor:
    index = torch.arange(prime, device="cpu")
    character = torch.full_like(index, -1).index_fill(0, index * index % prime, 1) * (index > 0)
    conference = pad(character[(index - index[:, None]) % prime], (1, 0, 1, 0), value=1).fill_diagonal_(0)
    identity = torch.eye(prime + 1, dtype=torch.int64, device="cpu")
    if prime % 4 == 3:
        conference[1:, 0] = -1
        return conference + identity
    plus, minus = conference + identity, conference - identity
    return torch.cat([torch.cat([plus, minus], 1), torch.cat([minus, -plus], 1)])


def hadamard(order: int) -> torch.Tensor:
    """An int8 matrix of +-1 with orthogonal rows, on the CPU."""
    core = _core_order(order)
    if core is None:
        raise ValueError(f"order must be a power of two, or one times an order of Paley's; got {order}")
    doubling, prime = _sylvester(order // core, "cpu"), _paley_prime(core)
    return (torch.kron(doubling, _paley(prime)) if prime else doubling).to(torch.int8)


def factor_width(width: int) -> tuple[int, int]:
    """The orders (a, b) of a rotation's two factors: the least padding first, then the smallest a.

    Stored models depend on the answer, so it must never change.
    """
    choices = []
    for b in _SYLVESTER_ORDERS:
        a = max(-(-width // b), 1)
        while a * b % _WIDTH_STEP or _core_order(a) is None:
            a += 1
        if a <= _LARGEST_MIXER or b == _SYLVESTER_ORDERS[-1]:
            choices.append((a * b, a, b))
    return min(choices)[1:]


def draw_rotation(width: int, device: torch.device | str) -> Rotation:
    """The signs come from the CPU's generator, so that a seed gives the same ones on every device."""
    signs = 1 - 2 * torch.randint(2, (width,), dtype=torch.int8, device="cpu")
    return Rotation(signs.to(device), hadamard(factor_width(width)[0]).to(device))


def _mix(x: torch.Tensor, mixer: torch.Tensor) -> torch.Tensor:
    a, b = len(mixer), x.shape[-1] // len(mixer)
    with no_autocast(x):
        mixed = mixer.to(x.dtype) @ (x.unflatten(-1, (a, b)) @ _sylvester(b, x.device).to(x.dtype))
    return mixed.flatten(-2) / math.sqrt(a * b)


def rotate(x: torch.Tensor, rotation: Rotation, b: int) -> torch.Tensor:
    """[..., width] to [..., a * b], in x's dtype. Lengths and angles are kept."""
    return _mix(pad(x * rotation.signs, (0, len(rotation.mixer) * b - x.shape[-1])), rotation.mixer)


def unrotate(y: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    """The transpose of `rotate`, which undoes it: [..., a * b] to [..., width]."""
    return _mix(y, rotation.mixer.T)[..., : len(rotation.signs)] * rotation.signs
