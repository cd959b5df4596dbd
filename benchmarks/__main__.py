"""Check and time gpuopt beside PyTorch and its peers, print a table for each benchmark, and save them as JSON."""

import argparse
import importlib.metadata
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import torch._inductor.config

import gpuopt
from benchmarks import attention, bitnet, convergence, experts, fits, frozen, kernels, linear, loss, model, rows, tiled
from benchmarks.jobs import JOBS
from benchmarks.layers import HAS_TORCHAO
from benchmarks.measure import Row, markdown
from gpuopt.runtime.device import describe

BENCHMARKS: dict[str, Callable[[], Iterable[Row]]] = {
    run.__name__: run
    for run in (
        model.jobs,
        model.lora,
        fits.fits,
        model.lengths,
        model.smollm3,
        model.llama,
        model.llama_fusions,
        model.small_llama,
        convergence.convergence,
        convergence.mixture_convergence,
        experts.experts,
        experts.experts_break_even,
        loss.loss,
        linear.host,
        linear.linear,
        linear.recipes,
        linear.mlp,
        bitnet.bit_linear,
        bitnet.int8_matmuls,
        frozen.frozen,
        frozen.frozen_batches,
        frozen.generation,
        kernels.casts,
        kernels.swizzled_casts,
        kernels.matmuls,
        kernels.block_matmuls,
        kernels.accumulation,
        linear.memory,
        linear.break_even,
        rows.norm_host,
        rows.rms_norm,
        rows.layer_norm,
        rows.gelu,
        rows.swiglu,
        rows.softmax,
        tiled.tiled,
        tiled.tiled_edges,
        tiled.tiled_float32,
        tiled.epilogue,
        attention.attention,
        attention.attention_memory,
    )
}
BENCHMARKS["llama_kernels"] = model.llama  # its table has the time by kernel


def table(found: list[Row]) -> str:
    """The rows in Markdown, with aligned columns."""
    if not found:
        return "Skipped: it needs another card, or a package that is not installed."
    return markdown([list(found[0]), *([str(value) for value in row.values()] for row in found)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS)[:-1], help="default: all")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="of `jobs`; default: all")
    parser.add_argument("--contenders", nargs="+", choices=model.CONTENDERS, help="in `jobs`; default: all")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="default: %(default)s")
    parser.add_argument("--autotune", action="store_true", help="let torch.compile search for its kernels; slow")
    args = parser.parse_args()
    if args.json.is_dir() or not args.json.parent.is_dir():
        parser.error(f"--json must be a file in a folder that exists; got {args.json}")
    if not torch.cuda.is_available() or not describe(torch.device("cuda", 0)).has_kernels:
        sys.exit("The benchmarks need Triton and an NVIDIA GPU, Ampere or newer.")

    peers = {"torchao": HAS_TORCHAO, "liger-kernel": rows.HAS_LIGER, "transformers": model.HAS_TRANSFORMERS}
    peers |= {"peft": model.HAS_PEFT, "bitsandbytes": fits.HAS_BITSANDBYTES}
    packages = ["torch", "triton", *(peer for peer, installed in peers.items() if installed)]
    setup = {"card": torch.cuda.get_device_name(), "gpuopt": gpuopt.__version__}
    setup |= {package: importlib.metadata.version(package) for package in packages}
    setup["triton"] = importlib.import_module("triton").__version__  # the one in use, if several are on the path
    setup["torch.compile"] = "autotuned" if args.autotune else "default"
    print(", ".join(f"{key} {value}" for key, value in setup.items()))
    for peer in peers.keys() - packages:
        print(f'{peer} is not installed, so its rows are left out. `pip install ".[bench]"` adds it.')

    if args.autotune:
        torch._inductor.config.load_config(torch._inductor.list_mode_options("max-autotune-no-cudagraphs"))
    results = {}
    for name in args.only:
        torch.manual_seed(0)
        results[name] = list(model.jobs(args.jobs, args.contenders) if name == "jobs" else BENCHMARKS[name]())
        print(f"\n{name}: {BENCHMARKS[name].__doc__}\n\n{table(results[name])}", flush=True)
        args.json.write_text(json.dumps({"setup": setup, "results": results}, indent=1) + "\n")
    print(f"\nSaved {args.json}")


if __name__ == "__main__":
    main()
