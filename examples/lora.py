"""Train LoRA adapters on a frozen base with TRL's SFTTrainer, then use them without gpuopt."""

import argparse

import finetune
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from train import positive
from transformers import AutoModelForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

import gpuopt

BASES = ("bf16", "mxfp8", "fp8-128x128", "fp8-block", "nvfp4")


def parse() -> argparse.Namespace:
    parser = finetune.make_parser(__doc__, "runs/lora", lr=1e-3)
    parser.epilog = "--base bf16 --recipe bf16 is plain PEFT."
    parser.add_argument("--base", choices=BASES, default="mxfp8", help="the weights' format; bf16 freezes nothing")
    parser.add_argument("--rank", type=positive, default=16, help="default: %(default)s")
    parser.add_argument("--no-checkpointing", action="store_true", help="faster, in more memory")
    parser.add_argument("--seed", type=int, default=0)
    return finetune.checked(parser, parser.parse_args())


def main() -> None:
    args = parse()
    dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
    model, tokenizer, train, held_out = finetune.load(args, dtype)
    if args.base != "bf16":
        gpuopt.freeze(model, args.base)
    if args.recipe != "bf16":
        gpuopt.convert(model, args.recipe)  # without fused_loss, since TRL computes its own

    options = finetune.training_options(args)
    if args.no_checkpointing:
        options["gradient_checkpointing"] = False
    set_seed(args.seed)  # the trainer makes the adapters before it sets its seed
    trainer = SFTTrainer(
        model,
        SFTConfig(**options, max_length=None, seed=args.seed),
        train_dataset=Dataset.from_dict({"input_ids": train}),
        eval_dataset=Dataset.from_dict({"input_ids": held_out}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    if args.recipe != "bf16":
        print(gpuopt.report(model))
    losses = {"at the start": trainer.evaluate()["eval_loss"]}
    trainer.train()
    losses["fine-tuned"] = trainer.evaluate()["eval_loss"]
    trainer.save_model()  # the adapters alone, and the tokenizer
    if trainer.is_world_process_zero():
        reloaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype), args.output)
        losses["reloaded"] = finetune.make_trainer(reloaded, train, held_out, args).evaluate()["eval_loss"]
        finetune.show(reloaded, losses, held_out, args)


if __name__ == "__main__":
    main()
