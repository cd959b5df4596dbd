"""The fine-tuning examples, on a tiny model made here."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("accelerate")

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    """Runs an example in this process, which spares it the imports."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="~").save_pretrained(tmp_path / "model")
    sizes = dict(vocab_size=256, hidden_size=64, intermediate_size=96, num_attention_heads=2, num_hidden_layers=1)
    LlamaForCausalLM(LlamaConfig(**sizes)).save_pretrained(tmp_path / "model")
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(*arguments, script="finetune.py"):
        common = ("--model", tmp_path / "model", "--output", tmp_path / "tuned", "--data", __file__, "--device", "cpu")
        monkeypatch.setattr(sys, "argv", [script, *map(str, (*common, *arguments))])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    return run


def losses(output):
    return [float(line.split()[-2]) for line in output.splitlines() if line.endswith("%")]


def test_learns_and_saves_a_stock_model(finetune, tmp_path, capsys):
    finetune("--context", 32, "--steps", 10, "--lr", 0.01, "--prompt", "import")
    output = capsys.readouterr().out
    loaded, converted, tuned = losses(output)
    assert "Converted 7 of 8" in output and "it writes:\n\nimport" in output
    assert converted == pytest.approx(loaded, rel=0.02) and tuned < 0.8 * loaded
    before, after = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("model", "tuned"))
    assert after.config.architectures == ["LlamaForCausalLM"]
    assert not any(map(torch.equal, before.parameters(), after.parameters()))
    text = torch.tensor(
        [PreTrainedTokenizerFast.from_pretrained(tmp_path / "tuned").encode(Path(__file__).read_text())]
    )
    assert after(text[:, :256], labels=text[:, :256]).loss < 0.85 * loaded


def test_too_little_text_is_refused(finetune):
    with pytest.raises(SystemExit, match="tokens, and a context of 1000 needs 20,000"):
        finetune("--context", 1000)


def test_lora_learns_and_saves_stock_adapters(finetune, tmp_path, capsys, monkeypatch):
    pytest.importorskip("trl")
    pytest.importorskip("peft")
    trained_by_peft = []  # only PEFT's own forward calls the Identity that stands for an adapter's dropout
    monkeypatch.setattr(torch.nn.Identity, "forward", lambda self, x: trained_by_peft.append(self.training) or x)
    finetune("--context", 32, "--steps", 10, "--lr", 0.02, "--held-out", 4, "--prompt", "import", script="lora.py")
    output = capsys.readouterr().out
    start, tuned, reloaded = losses(output)
    assert "frozen to mxfp8" in output and "fused, LoRA" in output and "not fused" not in output
    assert set(trained_by_peft) == {False}  # it evaluates the reloaded model
    assert tuned < 0.95 * start and reloaded == pytest.approx(tuned, rel=0.01) and "it writes:\n\nimport" in output
    assert [path.name for path in (tmp_path / "tuned").glob("*.safetensors")] == ["adapter_model.safetensors"]


@pytest.mark.parametrize(("encoding", "text"), [("utf-16", "tea"), ("utf-16-le", "tea"), ("cp1252", "café au lait")])
def test_another_encoding_is_named(finetune, tmp_path, encoding, text):
    (tmp_path / "text").write_text(text * 999, encoding)
    with pytest.raises(SystemExit, match="If its encoding is UTF-16, cp1252 or another, save it as UTF-8"):
        finetune("--data", tmp_path / "text")


def test_notepads_utf8_is_the_same_text(finetune, tmp_path):
    (tmp_path / "text").write_text("café\nau lait\n", "utf-8-sig", newline="\r\n")
    assert runpy.run_path(str(EXAMPLES / "corpus.py"))["read_text"](tmp_path / "text") == "café\nau lait\n"
