"""Compile, with no GPU, every kernel that the library picks for one architecture, and print what came out as JSON.

Run as `python -m tests.offline 90`, in a process without TRITON_INTERPRET. Add `sample` to compile each kernel only
once for each `kind_of` launch, and `fragile` to leave out all but those that a new Triton release tends to spoil.
With `ones`, each kernel is only traced, with 1 for each integer, and what is printed is the error of each, or null.
"""

import json
import re
import subprocess
import sys
import tempfile
import traceback
from dataclasses import replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

import gpuopt
from gpuopt.nn.fusion import fuse
from gpuopt.ops.matmul import config, launcher, multiply
from gpuopt.quant.bitnet.function import bit_linear, round_tokens
from gpuopt.quant.dispatch import choose_encodings
from gpuopt.quant.frozen.function import frozen_linear
from gpuopt.quant.frozen.hopper.launcher import multiply_codes
from gpuopt.quant.frozen.launcher import unpack
from gpuopt.quant.frozen.layout import PACKINGS, Packed, part_types
from gpuopt.quant.operand import allocate
from gpuopt.runtime import compat, device, launch
from tests.quant.adapted import Adapted
from tests.quant.nodes import KINDS, Block

BARRIER = re.compile(r"\bbar(?:rier)?(?:\.cta)?\.sync")


class OfflineDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0


def disassembled(kernel, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def spilled_bytes(kernel):
    """Of each thread's registers."""
    return int(re.search(r"STACK:(\d+)", disassembled(kernel, "-res-usage"))[1])


def is_serialized(kernel):
    """Whether ptxas waits for each warpgroup product, as it does where it cannot follow their registers."""
    products = re.findall(r"GMMA.*", disassembled(kernel, "-sass"))
    return all("gsb0" in product for product in products)


def barriers_in_loops(ptx):
    """The most between a label and a branch back to it."""
    labels = {match[1]: match.end() for match in re.finditer(r"^(\$\w+):", ptx, re.MULTILINE)}
    loops = [ptx[labels[match[1]] : match.start()] for match in re.finditer(r"\bbra(?:\.uni)?\s+(\$\w+);", ptx)]
    return max([len(BARRIER.findall(loop)) for loop in loops], default=0)


def rank_of(constants):
    return getattr(constants.get("PLAN"), "rank", constants.get("RANK"))


def summary(kernel):
    constants = {kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}
    ptx, ir = kernel.asm["ptx"], kernel.asm["ttgir"]
    loop = re.search(r"scf\.for.*?scf\.yield", kernel.asm.get("ttir", ""), re.DOTALL)
    return {
        "name": kernel.name,
        "tile": (constants.get("TILE_M"), constants.get("TILE_N"), constants.get("TILE_K")),
        "held": constants.get("TILE"),
        "step": getattr(constants.get("STEP"), "__name__", None),
        "format": constants["OPERANDS"].a.format.name if constants.get("OPERANDS") else None,
        "jobs": [job.kind for job in constants.get("JOBS", ())],
        "packing": getattr(constants.get("PACKING"), "name", None),
        "rank": rank_of(constants),
        "spilled": spilled_bytes(kernel),
        "serialized": kernel.name == "hopper_frozen_kernel" and is_serialized(kernel),
        "barriers": len(BARRIER.findall(ptx)),
        "barriers_in_loop": barriers_in_loops(ptx),
        "tf32": constants.get("TF32"),
        "tma": "cp.async.bulk.tensor" in ptx,
        "shared": kernel.metadata.shared,
        "mma": sorted(set(re.findall(r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*", ptx))),
        "fp8": "f8E" in ir,
        "int8": bool(re.search(r"[<x]s?i8[>,]", ir)),
        "adds_in_loop": bool(loop and "arith.addf" in loop.group()),
        "shares_in_loop": bool(re.search(r"scf\.for.*?ttg\.local_(?:alloc|store).*?scf\.yield", ir, re.DOTALL)),
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
    }


def kind_of(launch, arguments):
    """The kernel, the dtypes of its first two tensors, and what it is told to be."""
    tensors, constants = [getattr(argument, "base", argument) for argument in arguments[:2]], launch.constants
    jobs = frozenset((job.kind, job.tile.registers) for job in constants.get("JOBS", ()))
    parts = getattr(constants.get("STEP"), "__name__", None), constants.get("PACKING"), constants.get("SHARED") is None
    return (
        launch.kernel.fn,
        jobs,
        *parts,
        constants.get("LOCAL"),
        getattr(constants.get("PLAN"), "packing", None),
        bool(rank_of(constants)),
        constants.get("COLUMNS"),
        *(getattr(tensor, "dtype", None) for tensor in tensors),
    )


def is_fragile(launch):
    """Gluon's names move. The others keep their values in registers only while Triton lays them out as it has."""
    is_blocks = any(job.kind == "blocks" for job in launch.constants.get("JOBS", ()))
    return launch.kernel.is_gluon() or is_blocks or launch.kernel.__name__ == "frozen_matmul_kernel"


def ones(value):
    return tuple(map(ones, value)) if type(value) is tuple else 1 if type(value) is int else value


def trace_with_ones(launch, arguments):
    """Triton makes a constant of an argument that is 1, and a constant lacks a tensor's methods. Returns any error."""
    scalars = ones(tuple(launch.scalars))
    with mock.patch.object(CUDABackend, "add_stages", stop_after_tracing):
        try:
            launch.kernel.warmup(*arguments, *scalars, grid=(1,), **launch.constants)
        except StopIteration:
            return None
        except triton.CompilationError as error:
            return "".join(traceback.format_exception(error, limit=0))


def stop_after_tracing(backend, stages, *_):
    stages.update(dict.fromkeys(("ttir", "glir", "ttgir"), mock.Mock(side_effect=StopIteration)))


def compile_instead_of_launching(capability, options=()):
    """Make meta tensors stand for that GPU. Returns the dict that collects the compiled kernels."""
    triton.runtime.driver.set_active(OfflineDriver(capability))
    device._known[torch.device("meta")] = replace(device.describe_gpu(capability, sms=132), is_proven=True)
    compat.scaled_mm = compat.scaled_grouped_mm = lambda *_, out: None
    compiled, sampled = {}, set()

    def compile_only(self, arguments):
        kind = kind_of(self, arguments)
        if ("sample" in options and kind in sampled) or ("fragile" in options and not is_fragile(self)):
            return
        sampled.add(kind)
        if "ones" in options:
            key = (self.kernel.__name__, *self.constants.items())
            if key not in compiled and "JOBS" not in self.constants:  # a cast's sizes are coded so that none is 1
                compiled[key] = self.kernel.__name__, trace_with_ones(self, arguments)
            return
        kernel = self.kernel.warmup(*arguments, *self.scalars, grid=(1,), enable_fp_fusion=True, **self.constants)
        compiled[kernel.hash] = kernel

    launch.Launch._through_triton = compile_only
    return compiled


def train(recipe, tokens, in_features, out_features, dtype=torch.bfloat16, bias=False):
    layer = gpuopt.MXLinear(in_features, out_features, bias, "meta", dtype, recipe=recipe)
    y = layer(torch.empty(tokens, in_features, device="meta", dtype=dtype, requires_grad=True))
    y.backward(torch.empty_like(y))


def leaf(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=True)


def row_ops():
    """Each tile, with the inputs that take the most shared memory."""
    results = [gpuopt.gelu(leaf(64, 4096), bias=leaf(4096)), gpuopt.swiglu(leaf(64, 4096), leaf(64, 4096))]
    for width, dtype in ((768, torch.bfloat16), (4096, torch.float32), (16384, torch.bfloat16), (40000, torch.float16)):
        x, weight = leaf(64, width, dtype=dtype), leaf(width, dtype=dtype)
        results.append(sum(gpuopt.add_rms_norm(x, x, (width,), weight)))
    for width in (5120, 20000):  # strided rows go through shared memory
        results += [gpuopt.rms_norm(leaf(width, 64).T, (width,), leaf(width)), gpuopt.softmax(leaf(width, 64).T, 1)]
    for x in (leaf(64, 768), leaf(64, 4096, dtype=torch.float32), leaf(40000, 64).T):
        results.append(gpuopt.layer_norm(x, x.shape[1:], leaf(x.shape[1]), leaf(x.shape[1])))
    results += [
        gpuopt.softmax(leaf(1024, width), dim)
        for width, dim in ((4096, 1), (50257, 1), (65536, 1), (128256, 1), (4096, 0))
    ]
    heads, table = leaf(4, 2048, 16, 128).transpose(1, 2), leaf(2048, 128).detach()
    results += gpuopt.rotary(heads, heads, table, table, q_weight=leaf(128))
    for y in results:
        y.backward(y.new_empty(y.shape))


def losses():
    target = torch.empty(4096, dtype=torch.long, device="meta")
    for classes, options in ((1000, {}), (50257, {}), (262144, {"softcap": 30.0, "label_smoothing": 0.1})):
        gpuopt.linear_cross_entropy(leaf(4096, 1024), leaf(classes, 1024), target, **options).backward()
    gpuopt.linear_cross_entropy(leaf(4096, 1024), leaf(50257, 1024), target, fp8_backward=True, **options).backward()


def attend(tokens, width, dtype=torch.bfloat16):
    x = leaf(4, 32, tokens, width, dtype=dtype)
    gpuopt.attention(x, x, x, is_causal=True).backward(torch.empty_like(x))


def attentions(compiled):
    """Each row of each table that the GPU can be given."""
    for width in (64, 128, 256):
        attend(4096, width)
        attend(4096, width, torch.float32)
    count = len(compiled)
    for tokens in (1, 16, 77, 1000):
        attend(tokens, 128)
    assert len(compiled) == count, "a new length compiled a new kernel"
    gpu = device.describe(torch.device("meta"))
    if gpu.gluon:
        with mock.patch.dict(device._known, {torch.device("meta"): replace(gpu, gluon=False)}):
            attend(4096, 64)
            attend(4096, 128)


def fused_nodes():
    for recipe in ("mxfp8-local", "mxfp8-folded", "mxfp8-exact"):
        norm = gpuopt.RMSNorm(4096, device="meta", dtype=torch.bfloat16)
        y = gpuopt.MXMLP(4096, 14336, True, "meta", torch.bfloat16, norm=norm, recipe=recipe)(leaf(8192, 4096))
        y.backward(torch.empty_like(y))
    y = gpuopt.MXMLP(4096, 14336, True, "meta", torch.float16)(leaf(8192, 4096, dtype=torch.float16))
    y.backward(torch.empty_like(y))  # with a standalone cast on Hopper too
    for activation, count, trains in (("silu", 2, True), ("gelu", 1, False)):  # with a cast in Hopper's epilogue
        layers = [gpuopt.MXLinear(2048, 2048, False, "meta", torch.bfloat16) for _ in range(count + 1)]
        (y,) = fuse(leaf(16384, 2048), None, [layer.requires_grad_(trains) for layer in layers], activation)[1]
        y.backward(torch.empty_like(y))
    layers = [gpuopt.MXLinear(1024, width, True, "meta", torch.bfloat16) for width in (1024, 256, 256)]
    ys = fuse(leaf(16384, 1024), None, layers)[1]  # three products in a launch, and a split tail
    torch.autograd.backward(ys, [torch.empty_like(y) for y in ys])
    block = Block("mxfp8", gpuopt.LayerNorm, "added", True, 4096, 2048, bias=False).to("meta", torch.bfloat16)
    y = block((leaf(8192, 4096), leaf(8192, 4096)))[0]
    y.backward(torch.empty_like(y))


def adapted_nodes():
    """Each kind of thin pass, with the most in it; a low-rank term in each matmul; and each way to fold."""
    mlp = dict(KINDS["norm, gated"], widths=(8192, 8192), features=4096, bias=False)
    for node, tokens in (
        (Adapted("mxfp8-local", (16, 16, 16), "mxfp8", **mlp), 4096),
        (Adapted("mxfp8-local", (64, 0, 64), "nvfp4", 0.1, widths=(4096, 1024, 1024), features=4096), 4096),
        (Adapted("mxfp8-exact", (16,), "fp8-128x128", 0.1, widths=(4096,), features=4096), 4096),
        (Adapted("nvfp4", (0,), "nvfp4", widths=(4096,), features=4096), 4096),
        (Adapted("mxfp8-folded", (16,), "fp8-128x128", widths=(256,), features=256), 64),
    ):
        ys = node.to(torch.bfloat16)(leaf(tokens, node.layers[0].in_features))
        torch.autograd.backward(ys, [torch.empty_like(y) for y in ys])


def expert_layers():
    """One node, in the card's own way and with gate and up padded apart; and a node for each projection."""
    for features, hidden, bias, recipe in (
        (2048, 768, False, "mxfp8"),
        (2048, 768, False, "mxfp8-local"),
        (2048, 1408, False, "mxfp8-local"),
        (1024, 1024, True, "mxfp8-local"),
    ):
        layer = gpuopt.MXExperts(64, features, hidden, bias, "meta", torch.bfloat16, recipe=recipe)
        y = layer(leaf(8192, features), torch.empty(8192, 8, dtype=torch.long, device="meta"), leaf(8192, 8))
        y.backward(torch.empty_like(y))


def bit_linears():
    """Each tile of the casts. The int8 products are among the tiled matmuls."""
    for x, weight in ((leaf(8192, 4096), leaf(2048, 4096)), (leaf(64, 20000), leaf(20000, 64).T)):
        y = bit_linear(x, weight, leaf(len(weight)))
        y.backward(torch.empty_like(y))
    round_tokens(leaf(64, 768))


def meta_parts(format, out_features):
    types = part_types(PACKINGS[format], out_features, 8192)
    return Packed(**{name: torch.empty(size, dtype=kind, device="meta") for name, (kind, size) in types.items()})


def hopper_frozen_linears(gpu):
    """Each way to read codes, in the tiles that take the most registers or shared memory."""
    for format, tokens, dtype in (("mxfp8", 256, torch.bfloat16), ("nvfp4", 64, torch.float16), ("ternary", 32, None)):
        x = leaf(tokens, 8192, dtype=dtype or torch.bfloat16)
        frozen_linear(x, list(meta_parts(format, 8192)), leaf(8192, dtype=x.dtype), format, (8192, 8192), False)
    for format, recipe in (("nvfp4", "mxfp8-local"), ("fp8-128x128", "mxfp8-local"), ("mxfp8", "mxfp8-folded")):
        a = allocate(leaf(256, 8192), choose_encodings(gpu, gpuopt.Recipe.named(recipe)).x_rows.read, columns=False)
        multiply_codes(gpu, a, PACKINGS[format], meta_parts(format, 16384), leaf(256, 16384), None)


@mock.patch("gpuopt.quant.frozen.launcher.takes_values", lambda *_: False)
def frozen_linears():
    """The plain kernel with each decoder and each kind of tile, though not every pair of them."""
    for format, tokens, out_features, dtype in (
        ("mxfp8", 1, 4096, torch.bfloat16),
        ("nvfp4", 1, 28672, torch.bfloat16),
        ("mxfp4", 100, 8192, torch.bfloat16),
        ("ternary", 1, 28672, torch.bfloat16),
        ("ternary", 16, 14336, torch.float16),
        ("quip-3", 1, 4096, torch.bfloat16),
    ):
        packed = meta_parts(format, out_features)
        frozen_linear(leaf(tokens, 8192, dtype=dtype), list(packed), None, format, (out_features, 8192), False)
    unpack(device.describe(torch.device("meta")), PACKINGS[format], packed, leaf(out_features, 8192))


def tiled_matmuls(capability):
    """Each config that the GPU can be given, with an epilogue and a split tail."""
    gpu = device.describe(torch.device("meta"))
    for configs, dtype in (
        (config.SIXTEEN_BIT, torch.bfloat16),
        (config.INT8, torch.int8),
        (config.TF32, torch.float),
        (config.FLOAT32, torch.float),
    ):
        torch.set_float32_matmul_precision("high" if configs is config.TF32 else "highest")
        for tile in configs:
            if (gpu.gluon or not tile.gluon) and (capability >= 90 or not tile.tma):
                launcher.choose_matmul = lambda gpu, sizes, *_, tile=tile: config.choose_matmul(
                    gpu, sizes, (tile,), True, True
                )
                launcher._plan.cache_clear()
                if dtype == torch.int8:
                    a, b = (torch.empty(rows, 65536, device="meta", dtype=dtype) for rows in (256, 512))
                    factors = leaf(256, 1, dtype=torch.float), leaf(1, dtype=torch.float)
                    multiply(gpu, a, b.T, leaf(256, 512), leaf(512), factors=factors)
                    continue
                a, b, bias = (leaf(*shape, dtype=dtype) for shape in ((256, 65536), (512, 65536), (512,)))
                gpuopt.matmul(a, b.T, bias, activation="gelu")


def other_recipes(capability):
    """Each matmul that they can be given, and the casts with the most in them."""
    train("nvfp4", 8192, 4096, 2048, bias=True)
    train("fp8-block", 8192, 4096, 2048, bias=True)
    x, weight = leaf(8192, 4096).detach(), leaf(2048, 4096).detach()
    for recipe in ("mxfp4-folded", "mxfp4-exact", gpuopt.Recipe(forward=("mxfp8-e5m2", "mxfp8"), folded=False)):
        gpuopt.mx_linear(x, weight, recipe=recipe)
    free = gpuopt.Recipe.named("fp8-block", scale_rounding="none")
    for rows in (64, 8192):
        gpuopt.mx_linear(x[:rows], weight, recipe=free)
    if capability >= 100:  # with sizes that Triton can vectorize, and that it cannot
        for recipe in ("mxfp8", "mxfp4", "nvfp4"):
            gpuopt.mx_linear(x, weight, recipe=gpuopt.Recipe.named(recipe, path="triton"))
            gpuopt.mx_linear(x[:1].float(), weight[:33].float(), recipe=recipe)


def main(capability, options):
    compiled = compile_instead_of_launching(capability, options)
    for recipe in ("mxfp8-local", "mxfp8-folded", "mxfp8-exact"):
        train(recipe, 8192, 4096, 2048, bias=True)
    train("mxfp8-local", 64, 128, 96, bias=True)
    train("mxfp8-local", 1024, 2048, 1536)
    gpuopt.mx_linear(leaf(1024, 4096).detach(), leaf(2047, 4096).detach(), recipe="mxfp8-local")  # too odd for TMA
    if capability == 90:
        train(gpuopt.Recipe(input_grad=("mxfp8-e5m2", "mxfp8")), 8192, 4096, 2048, torch.float32)
        train("mxfp8-exact", 8192, 4096, 2048, torch.float32)
    other_recipes(capability)
    for format, rounding in (("mxfp8", "up"), ("mxfp8-e5m2", "floor")):
        x = torch.empty(256, 512, device="meta", dtype=torch.bfloat16)
        gpuopt.quantize_both(x, format, scale_rounding=rounding)
    row_ops()
    losses()
    attentions(compiled)
    fused_nodes()
    with torch.device("meta"):
        adapted_nodes()
    expert_layers()
    bit_linears()
    frozen_linears()
    if (gpu := device.describe(torch.device("meta"))).gluon:
        hopper_frozen_linears(gpu)
    tiled_matmuls(capability)
    print(json.dumps([kernel if "ones" in options else summary(kernel) for kernel in compiled.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
