"""`python -m gpuopt check`."""

import argparse
import sys

import torch

from gpuopt.check import check


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpuopt")
    summary = "run every op forward and backward against its reference; exit with 1 on a mismatch"
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "check", help=summary, description=summary
    )
    default = "cuda" if torch.cuda.is_available() else "cpu"
    command.add_argument("--device", default=default, help="such as cuda:1 or cpu (default: %(default)s)")
    name = parser.parse_args().device
    try:
        device = torch.ones(1, device=name).cpu().to(name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        command.error(f"--device must be one that PyTorch can use here; got {name!r}: {str(error).splitlines()[0]}")
    sys.exit(0 if check(device) else 1)


if __name__ == "__main__":
    main()
