"""`python -m gpuopt check`."""

import argparse
import sys

import torch

from gpuopt.check import check
from gpuopt.quant.recipe import PATHS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpuopt")
    summary = "run every op forward and backward against its reference; exit with 1 on a mismatch"
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "check", help=summary, description=summary
    )
    default = "cuda" if torch.cuda.is_available() else "cpu"
    command.add_argument("--device", default=default, help="such as cuda:1 or cpu (default: %(default)s)")
    command.add_argument("--speed", action="store_true", help="also time a Linear in each recipe and path against bf16")
    command.add_argument("--path", choices=PATHS, help="what multiplies, as in a Recipe (default: the device's own)")
    command.add_argument("--jobs", type=int, help="processes that compile and check (default: by cores and memory)")
    options = parser.parse_args()
    name = options.device
    if options.jobs is not None and options.jobs < 1:
        command.error(f"--jobs must be 1 or more; got {options.jobs}")
    try:
        device = torch.ones(1, device=name).cpu().to(name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        command.error(f"--device must be one that PyTorch can use here; got {name!r}: {str(error).splitlines()[0]}")
    sys.exit(0 if check(device, path=options.path, times=options.speed, jobs=options.jobs) else 1)


if __name__ == "__main__":
    main()
