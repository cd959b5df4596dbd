"""Audit a Hugging Face language model on the prose of Python's help."""

import argparse
import sys

import torch
from corpus import python_help
from train import positive
from transformers import AutoModelForCausalLM, AutoTokenizer

import gpuopt

RECIPES = ("mxfp8", "fp8-block", "nvfp4", "mxfp4")
FIGURES = ("exact_error", "folding", "folding_row", "folding_column")  # those that the advice goes by


def worst(report: gpuopt.AuditReport, head: str) -> str:
    products = [product for name, layer in report.layers.items() if name != head for product in layer.values()]
    found = {name: [value for each in products if (value := getattr(each, name)) is not None] for name in FIGURES}
    return ", ".join(f"{name} {100 * max(values):.2g}%" for name, values in found.items() if values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--recipe", nargs="+", choices=RECIPES, default=["mxfp8"], help="default: mxfp8")
    parser.add_argument("--tokens", type=positive, default=512, help="default: %(default)s")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, device_map=device)
        text = AutoTokenizer.from_pretrained(args.model)(python_help(), return_tensors="pt", verbose=False)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {args.model}: {error}")
    tokens = text.input_ids[:, : args.tokens].to(device)
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    for recipe in args.recipe:
        torch.manual_seed(0)
        report = gpuopt.audit(model, lambda: model(tokens, labels=tokens).loss.backward(), recipe=recipe)
        print(f"{report}\nWorst but for the head: {worst(report, head)}\n")


if __name__ == "__main__":
    main()
