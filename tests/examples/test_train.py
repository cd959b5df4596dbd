"""The training example, and the one that plots its curves."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example in this process, which spares it the imports, and returns what it prints."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_learns_real_text_as_well_as_bf16(real_device):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    sizes = ["--width", "64", "--context", "32", "--batch", "16", "--steps", "200"]
    command = [sys.executable, ROOT / "examples" / "train.py", "--device", real_device.type, *sizes]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    rows = {line.split()[0]: line.split() for line in done.stdout.splitlines() if line.strip()}
    bf16, mxfp8, bigrams = float(rows["bf16"][3]), float(rows["mxfp8"][3]), float(rows["byte"][2])
    assert mxfp8 < 0.95 * bigrams and mxfp8 == pytest.approx(bf16, rel=0.02) and mxfp8 != bf16
    assert "RMSNorm > Linear > gelu > Linear" in done.stdout


def test_any_bytes_will_do(run, tmp_path):
    data = tmp_path / "noise.bin"
    data.write_bytes(bytes(range(180)))  # just enough, and not UTF-8
    recipes = ("mxfp8-folded", "bitnet")
    output = run("train.py", "--device", "cpu", "--data", data, "--context", 8, "--steps", 1, "--recipe", *recipes)
    assert "folded (PyTorch reference)" in output and "ternary (PyTorch reference)" in output


def test_logged_curves_are_plotted(run, tmp_path, capsys):
    runs, image = tmp_path / "runs", tmp_path / "loss.svg"
    with pytest.raises(SystemExit):
        run("plot.py", runs, image)
    assert "must hold a bf16 run" in capsys.readouterr().err
    sizes = ("--width", 64, "--depth", 1, "--context", 8, "--batch", 2, "--steps", 4)
    output = run("train.py", "--device", "cpu", "--data", __file__, *sizes, "--recipe", "bf16", "nvfp4", "--log", runs)
    loss = next(line.split()[3] for line in output.splitlines() if line.startswith("nvfp4"))
    assert f"| nvfp4 | {loss} |" in run("plot.py", runs, image) and "nvfp4" in image.read_text()


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), (b"short", "it has 5 bytes, and a context")])
def test_unusable_data(run, tmp_path, content, message):
    data = tmp_path / "text"
    if content is not None:
        data.write_bytes(content)
    with pytest.raises(SystemExit, match=re.escape(f"Cannot train on {data}: {message}")):  # status 1, no traceback
        run("train.py", "--data", data)
