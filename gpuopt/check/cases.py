"""What `check` runs: every op on a device, against its reference on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

import gpuopt
from gpuopt.quant import bitnet
from gpuopt.quant.bitnet.function import bit_linear
from gpuopt.quant.cast import draw_seed
from gpuopt.quant.dispatch import choose_path, describe_paths
from gpuopt.quant.experts.paths import choose_route, describe_route
from gpuopt.quant.first_use import LIMIT, Mismatch, compare, random_values
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.frozen.layout import PACKINGS
from gpuopt.quant.linear.function import try_fused
from gpuopt.quant.linear.node import Adapter
from gpuopt.quant.linear.products import compute_product, device_for
from gpuopt.quant.linear.spec import Scaling
from gpuopt.quant.recipe import PRODUCTS, RECIPES, Recipe
from gpuopt.runtime.device import describe

Tensor = torch.Tensor
GPU_SIZES, _CPU_SIZES = (1026, 1296, 2320), (130, 144, 80)  # tokens, in-features, out-features
_generator = torch.Generator()  # of the inputs alone, so that every device is given the same
_random = partial(random_values, _generator)
Case = Callable[[], str]  # raises, or says what it found


def _quantizing_limit(format: str) -> float:
    """The relative error allowed against the unquantized result."""
    return 0.3 if FORMATS[format].is_fp4 else 0.08


def _settled(device: torch.device, recipe: Recipe) -> Recipe:
    """The arithmetic that it gets there, on any device."""
    assert recipe.forward is not None
    path = choose_path(device_for(device, recipe), recipe, recipe.forward)
    return replace(recipe, folded="local" if path.arithmetic == "local" else path.folds)


def _verdict(
    names: Sequence[str],
    found: Sequence[Tensor],
    expected: Sequence[Tensor],
    true: Sequence[Tensor],
    limit: float,
) -> str:
    """Compare with the reference line by line, and as a whole with PyTorch's float32, which checks the reference."""
    worst = compare(names, found, expected, LIMIT)
    against = [f"{name}, against PyTorch," for name in names]
    compare(against, [result.flatten() for result in found], [result.flatten() for result in true], limit)
    return f"error {worst:.1e}"


def _train(function: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor, *to: object) -> list[Tensor]:
    """The result and each input's gradient."""
    *leaves, dy = (tensor.to(*to).detach().requires_grad_() for tensor in (*inputs, dy))  # type: ignore[call-overload]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


def _check_format(device: torch.device, shape: tuple[int, int], format: str) -> str:
    x = _random(*shape)
    for found, expected in zip(*(gpuopt.quantize_both(x.to(where), format) for where in (device, "cpu")), strict=True):
        values = found.dequantize().cpu()
        if not torch.equal(values, expected.dequantize()):
            raise Mismatch(f"the copy along dim {found.dim} differs")
        compare(["the copy"], [values.flatten()], [x.flatten()], _quantizing_limit(format))
    return "equal"


def _check_recipe(device: torch.device, sizes: tuple[int, int, int], recipe: Recipe) -> str:
    found = _check_arithmetic(device, sizes, _settled(device, recipe))
    return f"{found}, {describe_paths(device_for(device, recipe), recipe, sizes[:0:-1])}"


@cache  # a bare name is the same arithmetic as one with a suffix
def _check_arithmetic(device: torch.device, sizes: tuple[int, int, int], recipe: Recipe) -> str:
    assert recipe.forward is not None
    limit = _quantizing_limit(recipe.forward[0])
    (M, K, N), names = sizes, ("Y", "dX", "dW", "the bias gradient")
    x, weight, bias, dy = _random(M, K), _random(N, K), _random(N), _random(M, N)
    torch.manual_seed(0)
    found = _train(partial(gpuopt.mx_linear, recipe=recipe), (x, weight, bias), dy, device)

    # The reference is given the device's own seed.
    torch.manual_seed(0)
    seed = draw_seed(device).cpu()
    operands = zip(PRODUCTS, ((x, weight), (dy, weight.T), (dy.T, x.T)), strict=True)
    y, dx, dw = (compute_product(name, recipe, *pair, seed) for name, pair in operands)
    expected = (y + bias, dx, dw, dy.float().sum(0))
    return _verdict(names, found, expected, _train(F.linear, (x, weight, bias), dy, torch.float32), limit)


def _check_op(device: torch.device, ours: Callable[..., Tensor], theirs: Callable[..., Tensor], *inputs: Tensor) -> str:
    dy = _random(*theirs(*(tensor.to("meta") for tensor in inputs)).shape)
    names = ["the result", *(f"the gradient of argument {index}" for index in range(len(inputs)))]
    found, true = _train(ours, inputs, dy, device), _train(theirs, inputs, dy, torch.float32)
    return _verdict(names, found, _train(ours, inputs, dy, "cpu"), true, LIMIT)


def _check_bit_linear(device: torch.device, sizes: tuple[int, int, int]) -> str:
    """Ternary weights are far from the weights themselves, which is all that the comparison with PyTorch allows for."""
    (M, K, N), names = sizes, ("Y", "dX", "dW", "the bias gradient")
    inputs, dy, path = (_random(M, K), _random(N, K), _random(N)), _random(M, N), bitnet.choose_path(describe(device))
    found, expected = _train(bit_linear, inputs, dy, device), _train(bit_linear, inputs, dy, torch.float32)
    return _verdict(names, found, expected, _train(F.linear, inputs, dy, torch.float32), 0.75) + f", {path}"


def _check_frozen(device: torch.device, sizes: tuple[int, int, int], format: str) -> str:
    """Against float32 products with the weight as the CPU decodes it."""
    M, K, N = sizes
    layer = torch.nn.Linear(K, N, bias=False)
    layer.weight.data = _random(N, K).to(device)
    gpuopt.freeze(layer, format)
    inputs, dy = (_random(M, K),), _random(M, N)
    found = _train(layer, inputs, dy, device)
    true = _train(partial(F.linear, weight=layer.cpu().weight.clone().float()), inputs, dy, torch.float32)
    return f"error {compare(['Y', 'dX'], found, true, 2 * LIMIT):.1e}"


def _check_lora(device: torch.device, sizes: tuple[int, int, int], format: str, recipe: Recipe) -> str:
    """A frozen layer with an adapter, in the arithmetic that the device gives to the recipe."""
    (M, K, N), rank = sizes, 24
    layer: Any = torch.nn.Linear(K, N, bias=False)
    layer.weight.data = _random(N, K)
    gpuopt.freeze(layer, format)
    gpuopt.convert(layer, _settled(device, recipe))
    inputs, dy, weight = (
        (_random(M, K), _random(rank, K), _random(N, rank) / rank**0.5),
        _random(M, N),
        layer.dequantize(),
    )

    def run(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        outputs = try_fused(x, [layer.to(x.device)._projection()._replace(adapter=Adapter(a, b, Scaling(1.0)))])
        assert outputs is not None
        return outputs[0]

    true = _train(lambda x, a, b: F.linear(x, weight + b @ a), inputs, dy, torch.float32)
    found, expected = _train(run, inputs, dy, device), _train(run, inputs, dy, torch.float32)
    return _verdict(("Y", "dX", "dA", "dB"), found, expected, true, _quantizing_limit("mxfp8"))


def _check_mlp(device: torch.device, sizes: tuple[int, int, int], recipe: Recipe) -> str:
    """Against the same layers called one by one on the device, which the other checks cover."""
    M, K, N = sizes
    mlp = gpuopt.MXMLP(K, N, device="meta", norm=gpuopt.RMSNorm(K, device="meta"), recipe=recipe)
    names = [name for name, _ in mlp.named_parameters()]
    inputs = [_random(M, K), *(_random(*weight.shape) / K ** (weight.dim() / 2 - 0.5) for weight in mlp.parameters())]

    def run(x: Tensor, *weights: Tensor) -> Tensor:
        return torch.func.functional_call(mlp, dict(zip(names, weights, strict=True)), x)

    dy = _random(M, K)
    found = _train(run, inputs, dy, device)
    with mlp.up_proj.register_forward_hook(lambda *_: None):
        expected = [result.cpu() for result in _train(run, inputs, dy, device)]
    # A sum in another order can move a rounding to FP8, and with it a whole row.
    return f"error {compare(['Y', 'dX', *names], found, expected, 5 * LIMIT):.1e}"


def _check_experts(device: torch.device, sizes: tuple[int, int, int], recipe: Recipe) -> str:
    """Against one Linear at a time on the CPU. The last expert is idle."""
    M, K, N = sizes
    route = choose_route(device, recipe, [(4, N, K), (4, K, N // 2)], torch.bfloat16, has_bias=False)
    path, recipe = describe_route(route.device, recipe), route.arithmetic(recipe)
    layer, choices = (
        gpuopt.MXExperts(4, K, N // 2, device="meta", recipe=recipe),
        torch.randint(3, (M, 2), generator=_generator),
    )
    names = [name for name, _ in layer.named_parameters()]
    inputs, dy = (
        [_random(M, K), _random(M, 2), *(_random(*stack.shape) / K**0.5 for stack in layer.parameters())],
        _random(M, K),
    )

    def run(x: Tensor, weights: Tensor, *stacks: Tensor) -> Tensor:
        return torch.func.functional_call(
            layer, dict(zip(names, stacks, strict=True)), (x, choices.to(x.device), weights)
        )

    found, expected = ([result.flatten() for result in _train(run, inputs, dy, where)] for where in (device, "cpu"))
    return f"error {compare(['Y', 'dX', 'the routing weights', *names], found, expected, 2 * LIMIT):.1e}, {path}"


def _check_loss(device: torch.device, sizes: tuple[int, int, int], fp8_backward: bool) -> str:
    M, K, N = sizes
    inputs, target = (_random(M, K), _random(N, K) / K**0.5), torch.randint(N, (M,), generator=_generator)
    function = partial(gpuopt.linear_cross_entropy, target=target.to(device), fp8_backward=fp8_backward)
    ours = _train(function, inputs, torch.ones(()), device)
    true = _train(lambda *pair: F.cross_entropy(F.linear(*pair), target), inputs, torch.ones(()), torch.float32)
    found, expected = ([torch.atleast_1d(result) for result in results] for results in (ours, true))
    limit = _quantizing_limit("mxfp8") if fp8_backward else 2 * LIMIT
    return f"error {compare(['the loss', 'dX', 'dW'], found, expected, limit):.1e}"


def _attend(function: Callable[..., Tensor], causal: bool, x: Tensor) -> Tensor:
    """Self-attention. Each row of x holds two heads of queries, and the key and the value that they share."""
    q, k, v = x.unflatten(1, (4, -1)).transpose(0, 1).split((2, 1, 1))
    return function(q, k, v, is_causal=causal, enable_gqa=True).transpose(0, 1).flatten(1)


def _rotate(ours: Callable[..., Sequence[Tensor]] | None, angles: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Each row of x holds some heads."""
    heads, cos, sin = x.unflatten(1, (-1, len(weight))), angles.cos().to(x), angles.sin().to(x)
    if ours is not None:
        return ours(heads, heads, cos, sin, q_weight=weight)[0].flatten(1)
    heads = F.rms_norm(heads, weight.shape, weight)
    low, high = heads.chunk(2, -1)
    return (heads * cos + torch.cat((-high, low), -1) * sin).flatten(1)


def _cases(device: torch.device, path: str | None) -> Iterator[tuple[str, Case]]:
    """No size is whole tiles. On a GPU they are large enough for the kernels that training would use."""
    gpu, default = describe(device), Recipe(path=path)
    M, K, N = GPU_SIZES if device.type == "cuda" else _CPU_SIZES
    for format in FORMATS:
        yield f"quantize, {format}", partial(_check_format, device, (M // 4, K), format)
    recipes = dict(RECIPES)
    recipes["fp8-block, free scales"] = Recipe.named("fp8-block", scale_rounding="none")
    recipes["mxfp8, E5M2 dY"] = Recipe(input_grad=("mxfp8-e5m2", "mxfp8"), weight_grad=("mxfp8-e5m2", "mxfp8"))
    for name, recipe in recipes.items():
        yield name, partial(_check_recipe, device, (M, K, N), replace(recipe, path=path))
    if gpu.scaled_mm and path is None:  # the kernels that take what it refuses
        for name in ("mxfp8", "mxfp4", "nvfp4"):
            yield f"{name}, an odd width", partial(_check_recipe, device, (M, K, N + 1), RECIPES[name])
    yield "bitnet", partial(_check_bit_linear, device, (M, K, N))
    for format in PACKINGS:
        yield f"frozen, {format}", partial(_check_frozen, device, (16, K, N), format)
    for format in ("mxfp8", "nvfp4"):
        yield f"LoRA on {format}", partial(_check_lora, device, (M, K, N), format, default)
    if gpu.gluon:  # Hopper has a kernel for frozen weights at a few dozen tokens, with 16-bit and with FP8 inputs
        yield "frozen, nvfp4, 50 tokens", partial(_check_frozen, device, (50, K, N), "nvfp4")
        yield "LoRA on nvfp4, 50 tokens", partial(_check_lora, device, (50, K, N), "nvfp4", default)

    x, other, vector, op = _random(M, K), _random(M, K), _random(K), partial(_check_op, device)
    yield (
        "rms_norm",
        partial(op, lambda x, w: gpuopt.rms_norm(x, (K,), w), lambda x, w: F.rms_norm(x, (K,), w), x, vector),
    )
    added = (lambda x, r: gpuopt.add_rms_norm(x, r, (K,))[0], lambda x, r: F.rms_norm(x + r, (K,)))
    yield "add_rms_norm", partial(op, *added, x, other)
    centered = (lambda x, w, b: gpuopt.layer_norm(x, (K,), w, b), lambda x, w, b: F.layer_norm(x, (K,), w, b))
    yield "layer_norm", partial(op, *centered, x + 1, vector, vector.flip(0))
    yield "gelu", partial(op, lambda x, b: gpuopt.gelu(x, bias=b), lambda x, b: F.gelu(x + b), x, vector)
    yield "swiglu", partial(op, gpuopt.swiglu, lambda gate, up: F.silu(gate) * up, x, other)
    table = _random(M, 1, 48)
    pair = (partial(_rotate, function, table) for function in (gpuopt.rotary, None))
    yield "rotary, with a norm", partial(op, *pair, x[:, :144], vector[:48])
    yield "softmax", partial(op, partial(gpuopt.softmax, dim=-1), partial(F.softmax, dim=-1), x)
    fused = (partial(gpuopt.matmul, activation="silu"), lambda a, b, bias: F.silu(a @ b + bias))
    yield "matmul", partial(op, *fused, x, _random(K, N) / K**0.5, _random(N))
    for width, causal in ((128, True), (160, False)):
        pair = (partial(_attend, function, causal) for function in (gpuopt.attention, F.scaled_dot_product_attention))
        yield f"attention, head size {width}", partial(op, *pair, _random(M, 4 * width))
    yield "linear_cross_entropy", partial(_check_loss, device, (M, K, N), False)
    yield "linear_cross_entropy, FP8 backward", partial(_check_loss, device, (M, K, N), True)
    yield "MXMLP with a norm", partial(_check_mlp, device, (2 * M, K, N), default)
    yield "MXExperts", partial(_check_experts, device, (M, K, N), default)
    if gpu.scaled_mm:  # `scaled_grouped_mm` takes only whole tiles
        yield "MXExperts, widths of 128", partial(_check_experts, device, (M, 384, 768), default)


def _seeded(case: Case) -> str:
    _generator.manual_seed(1)
    return case()


def cases(device: torch.device, path: str | None) -> dict[str, Case]:
    """By name. Each gets the same inputs whichever have run before it."""
    _generator.manual_seed(0)
    _check_arithmetic.cache_clear()
    return {name: partial(_seeded, case) for name, case in _cases(device, path)}
