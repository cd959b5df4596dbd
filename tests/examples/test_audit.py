"""The audit example, on a tiny model made here."""

import re
import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_reports_each_recipe_and_its_worst_layer(tiny_model, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    arguments = ["--model", str(tiny_model), "--tokens", "32", "--recipe", "mxfp8", "nvfp4"]
    monkeypatch.setattr(sys, "argv", ["audit.py", *arguments])
    runpy.run_path(str(EXAMPLES / "audit.py"), run_name="__main__")
    output = capsys.readouterr().out
    fp8, fp4 = map(float, re.findall(r"Worst but for the head: exact_error ([\d.]+)%", output))
    assert 2 < fp8 < 8 < fp4 < 30
    assert output.count("Audited 5 layers") == 2 and output.count("folding_row") == 1
