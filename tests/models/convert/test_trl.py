"""The manual's recipes for TRL's trainers."""

import copy
import math

import pytest
import torch

import gpuopt
from tests.models.families import make

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
PROMPTS = {"prompt": ["thequick", "brownfox"] * 2}


@pytest.fixture
def train(tmp_path):
    """Runs one step of a trainer of this kind, and returns what it logged."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", "</s>", *(chr(ord("A") + index) for index in range(58))]
    letters = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<pad>", eos_token="</s>")

    def run(kind, model, columns, settings=None, prepare=lambda trainer: None, **options):
        common = dict(max_steps=1, logging_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no")
        args = getattr(trl, f"{kind}Config")(str(tmp_path), per_device_train_batch_size=4, **common, **settings or {})
        data, before = datasets.Dataset.from_dict(PROMPTS | columns), copy.deepcopy(model.state_dict())
        trainer = getattr(trl, f"{kind}Trainer")(
            model, args=args, train_dataset=data, processing_class=tokenizer, **options
        )
        prepare(trainer)
        trainer.train()
        assert not any(torch.equal(value, before[name]) for name, value in model.state_dict().items() if "proj" in name)
        return trainer.state.log_history[0]

    return run


def llama(converted=True):
    model = make("Llama", initializer_range=0.2)[0]
    if converted:
        gpuopt.convert(model)
    return model


def test_sft(train):
    found, expected = (train("SFT", llama(each), {"completion": ["jumps"] * 4})["loss"] for each in (True, False))
    assert found != expected and found == pytest.approx(expected, rel=0.03)


def test_dpo_starts_from_an_equal_reference(train, tmp_path):
    llama(False).save_pretrained(tmp_path / "model")
    pairs, losses = {"chosen": ["jumps"] * 4, "rejected": ["lazydog"] * 4}, []
    for prepare in (lambda trainer: gpuopt.convert(trainer.ref_model), lambda trainer: None):
        model = type(llama(False)).from_pretrained(tmp_path / "model")
        gpuopt.convert(model)
        losses.append(train("DPO", model, pairs, prepare=prepare)["loss"])
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) != losses[1]


def test_grpo(train):
    def reward(completions, **_):
        return [float(sum(map(ord, text))) for text in completions]

    logged = train("GRPO", llama(), {}, dict(num_generations=2, max_completion_length=4), reward_funcs=reward)
    assert logged["grad_norm"] > 0
