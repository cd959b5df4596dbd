"""Write the files that pin a release: its pickles, exported programs and saved models, and what it computes from each.

Run it on the oldest supported torch, with a checkout of the release first on the path:

    git worktree add ../release COMMIT
    PYTHONPATH=../release python tests/release/write.py tests/release/COMMIT

Never write a release's folder again with later code. `results.pt` holds each file's inputs and results, by file name.
"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

import gpuopt

FROZEN_FORMATS = ("mxfp8", "mxfp4", "nvfp4", "fp8-128x128", "ternary", "quip-2", "quip-3", "quip-4")
FORMATS = ("mxfp8", "mxfp8-e5m2", "mxfp4", "mxfp4-32x32", "nvfp4", "nvfp4-16x16", "fp8-1x128", "fp8-128x128")
WIDTH = 40  # a whole block and a part of one


def compute(model, inputs):
    """By name, the outputs, and the gradients of the inputs and the parameters. Tokens are their own labels."""
    model.zero_grad()
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    torch.manual_seed(0)
    outputs = model(*inputs) if inputs[0].is_floating_point() else model(inputs[0], labels=inputs[0]).loss
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # Irregular, and with few enough bits to be the same on every CPU.
    dys = [((torch.arange(y.numel()) * 37 + 11) % 61 - 30).div(16).view(y.shape).to(y.dtype) for y in outputs]
    sum((y * dy).sum() for y, dy in zip(outputs, dys, strict=True) if y.requires_grad).backward()
    results = {f"output {index}": y.detach() for index, y in enumerate(outputs)}
    results |= {f"input {index}": x.grad for index, x in enumerate(inputs)}
    results |= {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return {name: tensor for name, tensor in results.items() if tensor is not None}


def differences(found, expected):
    """The results that differ by more than another order of summing explains. Quantizing alone moves them by 2%."""
    assert found.keys() == expected.keys()
    errors = {}
    for name, true in expected.items():
        assert (found[name].dtype, found[name].shape) == (true.dtype, true.shape), name
        error = (found[name].double() - true.double()).norm() / true.double().norm()
        if not error <= (1e-4 if true.dtype == torch.float32 else 2e-3):
            errors[name] = error.item()
    return errors


def outline(model):
    """For each module, what `convert` changes and `revert` changes back."""
    return {
        name: [
            type(module).__name__,
            any(base.__module__.startswith("gpuopt.") for base in type(module).mro()),
            len(module._forward_pre_hooks),
            vars(module).get("use_nested_tensor"),
            bool(vars(module).get("gradient_checkpointing")),
        ]
        for name, module in model.named_modules()
    }


def two_layers():
    """The architecture of the saved models."""
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU(), nn.Linear(16, 8, bias=False))


def _blocks():
    def block():
        return nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 6), nn.GELU(), nn.Linear(6, WIDTH))

    return nn.Sequential(block(), block(), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 8))


def _encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 12, dropout=0.0, batch_first=True), 1)


def _llama():
    import transformers

    sizes = dict(hidden_size=16, intermediate_size=12, num_attention_heads=2, num_key_value_heads=1)
    options = dict(vocab_size=12, num_hidden_layers=1, use_cache=False, initializer_range=0.2)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **options))


def _gpt2():
    import transformers

    sizes = dict(n_embd=16, n_inner=12, n_head=2, n_layer=1, n_positions=8, vocab_size=12)
    options = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=1, eos_token_id=2, use_cache=False)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **options, initializer_range=0.2))


def _converted(model, *recipe, **options):
    gpuopt.convert(model, *recipe, **options)
    return model


def _frozen(model, format):
    gpuopt.freeze(model, format, include_head=True)
    return model


def _rows(width=WIDTH, dtype=torch.float32):
    return torch.randn(2, 3, width).to(dtype)


def _tokens():
    return torch.randint(3, 12, (2, 7))


def _linear(recipe, bias=True, dtype=None):
    return gpuopt.MXLinear(WIDTH, 12, bias, dtype=dtype, recipe=recipe)


def _mlp(recipe, bias=True, **options):
    return gpuopt.MXMLP(WIDTH, 12, bias, recipe=recipe, **options)


def _norm(**options):
    norm = gpuopt.RMSNorm(WIDTH, 1e-6, **options)
    nn.init.normal_(norm.weight, 1, 0.3)
    return norm


class _Calls(nn.Module):
    """A function of some modules and of the inputs. Exported programs name no class, so this one may be local."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def _each(*modules):
    return _Calls(lambda *arguments: tuple(module(arguments[-1]) for module in arguments[:-1]), *modules)


def _projections(recipe, norm):
    """q, k and v in one node, with a bias on two of them. Only a model of transformers reaches it in public."""
    from gpuopt.nn.fusion import fuse

    layers = [gpuopt.MXLinear(WIDTH, width, width != 8, recipe=recipe) for width in (16, 8, 12)]
    return _Calls(lambda *a: tuple(fuse(a[-1], a[3] if norm else None, a[:3])[1]), *layers, *[_norm()] * norm)


def _high_precision(norm, tiled, head, x, residual, target):
    q, k, v = (part.unflatten(-1, (1, 16)).transpose(1, 2) for part in (x[..., :16], x[..., 16:32], residual[..., :16]))
    return (
        norm(x),
        *gpuopt.add_rms_norm(x, residual, (WIDTH,), norm.weight),
        gpuopt.gelu(x, "tanh"),
        gpuopt.swiglu(x, residual),
        gpuopt.softmax(x, -1),
        tiled(x),
        gpuopt.attention(q, k, v, is_causal=True),
        gpuopt.linear_cross_entropy(x.flatten(0, 1), head.weight, target.flatten()[:6], bias=head.bias),
        gpuopt.linear_cross_entropy(x.flatten(0, 1), head.weight, target.flatten()[:6], reduction="none"),
    )


def _round_trips(x):
    both = [one for format in ("mxfp8", "nvfp4") for one in gpuopt.quantize_both(x, format)]
    return x * 2, *(one.dequantize() for one in both)  # no gradient flows through these


def _frozen_layers():
    layers = [_frozen(nn.Linear(WIDTH, 8), format) for format in ("nvfp4", "quip-2")]
    layers.append(_frozen(gpuopt.BitLinear(WIDTH, 8), "ternary"))
    return _Calls(lambda a, b, c, x: (a(x), b(x), c(x), a.dequantize()), *layers)


_NEAREST_FP4 = gpuopt.Recipe.named("mxfp4-folded", stochastic_rounding=False)
_MIXED = gpuopt.Recipe(input_grad=("mxfp8-e5m2", "mxfp8"), weight_grad=None, folded=False, requantize_weight=True)

# Each makes a model and its inputs.
PICKLES = {
    "mx_linear": lambda: (_linear("mxfp8"), _rows()),
    "mx_linear_bfloat16": lambda: (_linear("mxfp8-folded", dtype=torch.bfloat16), _rows(dtype=torch.bfloat16)),
    "mx_linear_nvfp4": lambda: (_linear("nvfp4"), _rows()),
    "mx_linear_mixed": lambda: (_linear(_MIXED, bias=False), _rows()),
    "mx_mlp": lambda: (_mlp("mxfp8-exact", norm=_norm()), _rows()),
    "mx_mlp_fp4": lambda: (_mlp(_NEAREST_FP4, gated=False, activation="gelu"), _rows()),
    "bit_linear": lambda: (gpuopt.BitLinear(WIDTH, 12), _rows()),
    "tiled_linear": lambda: (gpuopt.TiledLinear(WIDTH, 12, activation="silu"), _rows()),
    "rms_norm": lambda: (_norm(round_before_weight=True, weight_offset=1.0), _rows()),
    "gelu": lambda: (gpuopt.GELU("tanh"), _rows(8)),
    "swiglu": lambda: (gpuopt.SwiGLU(activation="gelu"), _rows(8), _rows(8)),
    "softmax": lambda: (gpuopt.Softmax(1), _rows(8)),
    "converted_sequential": lambda: (_converted(_blocks(), "mxfp8-folded", include_head=True), _rows()),
    "converted_checkpoint": lambda: (_converted(_blocks(), "fp8-block", checkpoint=True), _rows()),
    "converted_bitnet": lambda: (_converted(_blocks(), "bitnet"), _rows()),
    "converted_encoder": lambda: (_converted(_encoder(), "mxfp8-exact", checkpoint=True), _rows(16)),
    "converted_llama": lambda: (_converted(_llama(), "mxfp8-exact", fused_loss=True, checkpoint=True), _tokens()),
    "converted_gpt2": lambda: (_converted(_gpt2(), "mxfp8-folded", fused_loss=True), _tokens()),
    "converted_gpt2_bitnet": lambda: (_converted(_gpt2(), "bitnet"), _tokens()),
    "frozen_sequential": lambda: (_frozen(two_layers(), "quip-3"), _rows()),
    "frozen_bitnet": lambda: (_frozen(_converted(_blocks(), "bitnet"), "ternary"), _rows()),
    "frozen_encoder": lambda: (_frozen(_encoder(), "mxfp4"), _rows(16)),
    "frozen_llama": lambda: (_frozen(_converted(_llama()), "nvfp4"), _tokens()),
    "frozen_gpt2": lambda: (_frozen(_gpt2(), "mxfp8"), _tokens()),
}
PROGRAMS = {
    "linears": lambda: (_each(*map(_linear, ("mxfp8", "mxfp4-folded", "nvfp4", "fp8-block", _MIXED))), _rows()),
    "linear_bfloat16": lambda: (_linear("mxfp8-folded", False, torch.bfloat16), _rows(dtype=torch.bfloat16)),
    "norm_mlp": lambda: (_mlp("mxfp8-folded", norm=_norm(round_before_weight=True)), _rows()),
    "norm_mlp_nvfp4": lambda: (_mlp("nvfp4", norm=_norm(weight_offset=1.0)), _rows()),
    "ungated_mlp": lambda: (_mlp("fp8-block", False, gated=False, activation="gelu-tanh"), _rows()),
    "norm_qkv": lambda: (_projections("mxfp8-exact", True), _rows()),
    "qkv_mxfp4": lambda: (_projections("mxfp4-exact", False), _rows()),
    "bit_linear": lambda: (gpuopt.BitLinear(WIDTH, 12), _rows()),
    "frozen": lambda: (_frozen_layers(), _rows()),
    "quantize": lambda: (_Calls(_round_trips), _rows()),
    "high_precision": lambda: (
        _Calls(_high_precision, _norm(), gpuopt.TiledLinear(WIDTH, 8, activation="gelu"), nn.Linear(WIDTH, 12)),
        *(_rows(), _rows(), _tokens()),
    ),
}


def _nudged(tensor):
    return tensor * (1 + 2**-21 * torch.randn(tensor.shape)) if tensor.dtype == torch.float32 else tensor


def _is_stable(model, inputs):
    """Whether no value is so near a rounding boundary that another CPU's last bits would send it to the other code."""
    expected = compute(model, inputs)
    for seed in range(16):
        torch.manual_seed(seed)
        other = copy.deepcopy(model)
        for parameter in other.parameters():
            parameter.data = _nudged(parameter.data)
        if differences(compute(other, [_nudged(x) for x in inputs]), expected):
            return False
    return True


def _stable(make):
    for seed in range(200):
        torch.manual_seed(seed)
        model, *inputs = make()
        if _is_stable(model, inputs):
            return model, inputs
    raise RuntimeError("no seed keeps every value away from the rounding boundaries")


def _write_pickle(path, make):
    model, inputs = _stable(make)
    torch.save(model, path)
    record = {"inputs": inputs, "results": compute(model, inputs), "outline": outline(model)}
    before = {module: set(vars(module)) for module in model.modules()}
    gpuopt.revert(model)
    removed = {name: sorted(before[module] - set(vars(module))) for name, module in model.named_modules()}
    return record | {"reverted": outline(model), "removed": removed, "output": compute(model, inputs)["output 0"]}


def _write_program(path, make):
    model, inputs = _stable(make)
    program = torch.export.export(model, tuple(inputs))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of the machine that writes
    program.example_inputs = None
    torch.export.save(program, path)
    return {"inputs": inputs, "results": compute(torch.export.load(path).module(), inputs)}


def _write_saved(path, format):
    model, inputs = _stable(lambda: (_frozen(two_layers(), format), _rows()))
    gpuopt.save(model, path)
    return {"inputs": inputs, "results": compute(model, inputs)}


def _write_values(path):
    """The public classes that are not modules, and the public functions, which a `partial` may hold."""
    torch.manual_seed(0)
    x, model = torch.randn(3, WIDTH + 1), _blocks()
    audit = gpuopt.audit(model, lambda: model(_rows()).square().sum().backward())
    report = gpuopt.convert(model, "mxfp8-exact", keep_first=1)
    values = {
        "recipes": {name: gpuopt.Recipe.named(name) for name in ("mxfp8", "mxfp4-folded", "nvfp4", "fp8-block")},
        "quantized": {format: gpuopt.quantize(x, format) for format in FORMATS},
        "reports": {"audit": audit, "convert": report, "freeze": gpuopt.freeze(model, "mxfp4")},
        "public": {name: getattr(gpuopt, name) for name in gpuopt.__all__},
    }
    torch.save(values, path)
    return {
        "quantized": {format: tensor.dequantize() for format, tensor in values["quantized"].items()},
        "reports": {name: str(report) for name, report in values["reports"].items()},
    }


def main(folder):
    import transformers

    print(f"gpuopt from {Path(gpuopt.__file__).parent}, torch {torch.__version__}")
    folder.mkdir(exist_ok=True)
    records = {f"{name}.pickle": _write_pickle(folder / f"{name}.pickle", make) for name, make in PICKLES.items()}
    records |= {f"{name}.pt2": _write_program(folder / f"{name}.pt2", make) for name, make in PROGRAMS.items()}
    records |= {f"{name}.safetensors": _write_saved(folder / f"{name}.safetensors", name) for name in FROZEN_FORMATS}
    records["values.pt"] = _write_values(folder / "values.pt")
    torch.save(records | {"transformers": transformers.__version__}, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
