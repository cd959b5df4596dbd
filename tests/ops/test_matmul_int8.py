"""Each matmul kernel and schedule on int8 operands, with a factor for each row."""

import pytest
import torch

from gpuopt.check.cases import GPU_SIZES
from gpuopt.ops.matmul import multiply
from gpuopt.runtime.device import Device, describe
from tests.oracle import assert_product, assert_same

pytest.importorskip("triton")
from gpuopt.ops.matmul import config, launcher


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("tile", config.INT8, ids=lambda tile: f"{tile.tile_m}x{tile.tile_n}-{tile.gluon}-{tile.tma}")
def test_ragged_edges(device, monkeypatch, tile, split):
    card = describe(device)
    if not card.has_kernels or (tile.gluon and not card.gluon) or (tile.tma and card.capability < 90):
        pytest.skip("this tier does not run that kernel")
    cases = [(136, 72, 288, torch.bfloat16)]
    if device.type == "cuda":
        cases += [(8, 8, 32, torch.bfloat16), (648, 776, 1312, torch.bfloat16), (392, 520, 800, torch.float32)]
    for M, N, K, dtype in cases:
        tiles, small = -(-M // tile.tile_m) * -(-N // tile.tile_n), Device(card.capability, 5, card.gluon)
        tail = ((tiles - 1) % small.sms + 1) * split
        schedule = config.Schedule(tiles - tail, tail, -(-K // 256), 256)
        monkeypatch.setattr(launcher, "choose_matmul", lambda *_, schedule=schedule: (tile, schedule))
        a, b = (torch.randint(-128, 128, (rows, K), dtype=torch.int8, device=device) for rows in (M, N))
        factors = torch.rand(M, 1, device=device), torch.tensor([1e-4], device=device)
        bias, outs = torch.randn(N, device=device).to(dtype), [a.new_empty(M, N, dtype=dtype) for _ in range(2)]
        for out in outs:  # the second call takes the direct launcher
            multiply(small, a, b.T, out, bias, factors=factors)
        assert_same(*outs)
        assert_product(outs[0], a * factors[0].double(), b * factors[1].double(), bias)


@pytest.mark.parametrize("sms", [114, 132])
def test_the_self_check_reaches_hoppers_own_kernel(sms):
    M, K, N = GPU_SIZES
    assert config.choose_matmul(Device(90, sms, gluon=True), [(1, M, N, K)], config.INT8, True, True)[0].gluon
