import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def train(*arguments, script="train.py"):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "examples" / script, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_learns_real_text_as_well_as_bf16(real_device):
    done = train("--device", real_device.type, "--width", 64, "--context", 32, "--batch", 16, "--steps", 200)
    assert done.returncode == 0, done.stderr[-2000:]
    rows = {line.split()[0]: line.split() for line in done.stdout.splitlines() if line.strip()}
    bf16, mxfp8, bigrams = float(rows["bf16"][3]), float(rows["mxfp8"][3]), float(rows["byte"][2])
    assert mxfp8 < 0.95 * bigrams and mxfp8 == pytest.approx(bf16, rel=0.02) and mxfp8 != bf16


def test_any_bytes_will_do(tmp_path):
    data = tmp_path / "noise.bin"
    data.write_bytes(bytes(range(180)))  # just enough, and not UTF-8
    recipes = ("mxfp8-folded", "bitnet")
    done = train("--device", "cpu", "--data", data, "--context", 8, "--steps", 1, "--recipe", *recipes)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "folded (PyTorch reference)" in done.stdout and "ternary (PyTorch reference)" in done.stdout


def test_logged_curves_are_plotted(tmp_path):
    runs, image = tmp_path / "runs", tmp_path / "loss.svg"
    assert "must hold a bf16 run" in train(runs, image, script="plot.py").stderr
    sizes = ("--width", 64, "--depth", 1, "--context", 8, "--batch", 2, "--steps", 4)
    done = train("--device", "cpu", "--data", __file__, *sizes, "--recipe", "bf16", "nvfp4", "--log", runs)
    assert done.returncode == 0, done.stderr[-2000:]
    loss = next(line.split()[3] for line in done.stdout.splitlines() if line.startswith("nvfp4"))
    assert f"| nvfp4 | {loss} |" in train(runs, image, script="plot.py").stdout and "nvfp4" in image.read_text()


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), (b"short", "it has 5 bytes, and a context")])
def test_unusable_data(tmp_path, content, message):
    data = tmp_path / "text"
    if content is not None:
        data.write_bytes(content)
    done = train("--data", data)
    assert done.returncode == 1 and f"Cannot train on {data}: {message}" in done.stderr
    assert "Traceback" not in done.stderr
