"""The perplexity example, on a tiny model made here."""

import argparse
import importlib
import sys
from pathlib import Path

import pytest
import torch

from tests.models.families import make

transformers = pytest.importorskip("transformers")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("perplexity")


@pytest.fixture
def run(example, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "text").write_text("".join(chr(ord("a") + index) for index in torch.randint(26, (600,)).tolist()))
    (tmp_path / "latin-1").write_bytes(b"caf\xe9 au lait")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        common = ("--model", tmp_path, "--data", "text", "--context", 32, "--calibration", 96, "--held-out", 64)
        monkeypatch.setattr(sys, "argv", ["perplexity.py", *map(str, (*common, *arguments))])
        example.main()

    return run


def test_the_table(run, real_device, capsys):
    formats = ["unfrozen", "mxfp8", "quip-4", "quip-4-uncalibrated", "round-4", "round-2-g64", "ternary"]
    run("--device", real_device.type, "--formats", *formats, "quip-4")
    output = capsys.readouterr()
    rows = [line.strip("| ").split(" | ") for line in output.out.splitlines() if line.startswith("| ")][1:]
    assert [row[0] for row in rows[:-1]] == formats and rows[-1] == rows[2]
    scores, bits = ({row[0]: float(row[column]) for row in rows} for column in (1, 3))
    assert len(set(scores.values())) == len(formats) and scores["mxfp8"] == pytest.approx(scores["unfrozen"], rel=0.02)
    assert [bits[name] for name in ("unfrozen", "mxfp8", "round-2-g64")] == [16, 8.25, 2.28]
    assert 4 < bits["quip-4"] == bits["quip-4-uncalibrated"] < 5 and "Calibrating" in output.err


def test_perplexity_is_over_every_token_but_the_first(example):
    model, batch = make("GPT2", initializer_range=0.2)
    tokens = batch["input_ids"]
    chances = model.eval()(tokens).logits[:, :-1].double().softmax(2).gather(2, tokens[:, 1:, None])
    assert example.perplexity(model, tokens) == pytest.approx(chances.prod().item() ** (-1 / chances.numel()), rel=1e-5)


def test_held_out_text_is_not_calibrated_on(example):
    def count(text, **options):
        return argparse.Namespace(input_ids=range(len(text)))

    seen, held_out = example.tokenize(count, argparse.Namespace(data=None, context=8, calibration=800, held_out=400))
    assert seen.shape == (100, 8) and held_out.shape == (50, 8) and seen.max() < held_out.min()
    assert len(torch.cat([seen, held_out]).unique()) == 1200


@pytest.mark.parametrize("group, grids", [(None, 1), (64, 2)])
def test_plain_rounding_is_within_half_a_step(example, group, grids):
    original = torch.randn(5, 100) * torch.arange(5)[:, None]
    weight = original.clone()
    assert example.round_plainly(weight, 3, group) == 500 * 3 + 5 * grids * (16 + 3)
    for rounded, exact in zip(weight.split(group or 100, 1), original.split(group or 100, 1), strict=True):
        step = (exact.amax(1) - exact.amin(1)) / 7
        assert ((rounded - exact).abs().amax(1) <= 0.53 * step).all()  # the step is rounded to bfloat16
        assert max(len(row.unique()) for row in rounded) == 8


@pytest.mark.parametrize(
    "arguments, message",
    [
        (("--held-out", 100000), "tokens for --held-out, which asks for 100,000"),
        (("--context", 64), "--context must be at most 32"),
        (("--data", "missing.txt"), "Cannot use missing.txt: No such file"),
        (("--data", "latin-1"), "Cannot use latin-1: 'utf-8' codec can't decode"),
    ],
)
def test_bad_options_are_refused(run, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run(*arguments)
