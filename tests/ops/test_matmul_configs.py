"""Each matmul kernel and schedule that the chooser can pick, and the chooser."""

import pytest
import torch

from gpuopt.ops.matmul import multiply
from gpuopt.runtime.device import Device, describe
from tests.ops.cases import ACTIVATIONS
from tests.oracle import assert_product, assert_same, problem

pytest.importorskip("triton")
from triton import cdiv

from gpuopt.ops.matmul import config, launcher

H100 = Device(90, 132, gluon=True)
CONFIGS = config.SIXTEEN_BIT + config.TF32 + config.FLOAT32


@pytest.fixture(params=CONFIGS, ids=lambda tile: f"{tile.tile_m}x{tile.tile_n}x{tile.tile_k}-{tile.gluon}-{tile.tma}")
def forced(request, device, monkeypatch):
    """Makes a product with one config, on a GPU of five SMs, with or without a split tail."""
    tile, gpu = request.param, describe(device)
    if not gpu.has_kernels or (tile.gluon and not gpu.gluon) or (tile.tma and gpu.capability < 90):
        pytest.skip("this tier does not run that kernel")
    if tile in config.TF32:
        if device.type != "cuda":
            pytest.skip("the interpreter runs the same code for true float32")
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        torch.set_float32_matmul_precision("high")

    def run(shape, transposed=(False, False), split=False, activation=None, out_dtype=None, batch=(), dtype=None):
        def choose(gpu, sizes, *_):
            tiles, steps = tile.tiles(*sizes[0][:3]), cdiv(sizes[0][3], tile.tile_k)
            tail, share = ((tiles - 1) % gpu.sms + 1) * split, cdiv(steps, 5)
            return tile, config.Schedule(tiles - tail, tail, cdiv(steps, share), share * tile.tile_k)

        monkeypatch.setattr(launcher, "choose_matmul", choose)
        a, weight, bias, _ = problem(device, *shape, dtype or torch.bfloat16)
        a, b = a.expand(*batch, -1, -1), (weight.T * torch.rand(*batch, 1, 1).to(a)).contiguous()
        if tile not in config.SIXTEEN_BIT:
            a, b = a.float(), b.float()  # 16-bit values, which TF32 holds exactly
        a, b = (x.mT.contiguous().mT if flag else x for x, flag in zip((a, b), transposed, strict=True))
        small, results = Device(gpu.capability, 5, gpu.gluon), []
        for _ in range(2 if device.type == "cuda" else 1):  # on a GPU, the second call takes the direct launcher
            out, linear = (a.new_empty(*batch, *shape[::2], dtype=out_dtype) for _ in range(2))
            multiply(small, a, b, out, bias, activation, linear if activation else None)
            results.append((out, linear))
        assert_same(results[0], results[-1])
        if activation:
            torch.testing.assert_close(out, ACTIVATIONS[activation](linear))
        for index in range(*batch) if batch else [...]:
            assert_product((linear if activation else out)[index], a[index], b[index].T, bias)

    return run


@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)], ids=str)
def test_ragged_edges(forced, transposed):
    for shape in [(8, 8, 8), (136, 296, 264), (392, 72, 520)]:
        forced(shape, transposed)


@pytest.mark.parametrize("split", [False, True])
def test_ragged_edges_of_a_batch_with_an_epilogue(forced, split):
    forced((136, 328, 264), (False, True), split, "gelu", batch=(3,))


@pytest.mark.parametrize("split", [False, True])
def test_ragged_edges_of_a_float32_result(forced, split):
    forced((136, 392, 520), (True, False), split, out_dtype=torch.float32, dtype=torch.float16)


def test_ragged_edges_of_a_single_tile_with_a_long_sum(forced):
    forced((24, 2056, 40), split=True, dtype=torch.float16)


def choice(M, N, K, device=H100, loads_fit=True, stores_fit=True):
    return config.choose_matmul(device, [(1, M, N, K)], config.SIXTEEN_BIT, loads_fit, stores_fit)


def test_tma_is_chosen_where_the_gpu_and_the_alignment_allow():
    def kind(*arguments, **options):
        tile = choice(16384, 4096, 4096, *arguments, **options)[0]
        return "gluon" if tile.gluon else "tma" if tile.tma else "plain"

    assert (kind(), kind(stores_fit=False), kind(loads_fit=False)) == ("gluon", "tma", "plain")
    assert (kind(Device(100, 148)), kind(Device(89, 128))) == ("tma", "plain")


def test_a_tail_is_split_only_where_it_would_leave_the_gpu_idle():
    assert choice(132 * 128, 256, 8192)[1] == config.Schedule(132, 0, 0, 0)
    for sizes in [(133 * 128, 256, 8192), (256, 256, 65536)]:
        schedule = choice(*sizes)[1]
        assert schedule.whole % 132 == 0 and schedule.splits >= 16
        assert (schedule.splits - 1) * schedule.share < sizes[2] <= schedule.splits * schedule.share
    assert choice(256, 256, 65536)[1].units > 64
    assert choice(64, 64, 64)[1].tail == 0


def test_new_token_counts_pick_from_few_kernels():
    choices = (choice(tokens, 4096, 4096) for tokens in range(8000, 72000, 97))
    assert len({(tile, schedule.tail > 0) for tile, schedule in choices}) <= 4


@pytest.mark.parametrize(
    "matrices, fits",
    [
        ((1, 5, 24, 0, 24, 1), True),
        ((1, 24, 5, 0, 1, 24), True),
        ((3, 5, 20, 0, 24, 1), True),
        ((1, 5, 20, 0, 20, 1), False),  # rows are not aligned
        ((3, 5, 24, 124, 24, 1), False),  # nor are matrices
        ((1, 5, 24, 0, 0, 1), False),  # rows overlap
        ((1, 0, 24, 0, 24, 1), False),
        ((1, 2**31, 8, 0, 8, 1), False),
    ],
)
def test_what_tma_can_address(matrices, fits):
    assert launcher._Matrices(*matrices).fits_tma(torch.bfloat16) == fits
