import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import measure
from tests import interpreter

ROOT = Path(__file__).parents[2]
TINY = {
    "divergence": dict(COUNT=256),
    "precision": dict(M=48, N=32, K=64),
    "fusion": dict(SHAPE=(8, 256)),
    "recomputation": dict(COUNT=2048, LAYERS=2, TOKENS=8, WIDTH=16),
    "coalescing": dict(HEIGHT=256),
    "banks": dict(SIZE=64),
    "tiling": dict(SIZE=64, BLOCK=4096, WAVE_K=128),
}
COMPILE = """
import json, torch
from tests.offline import compile_instead_of_launching
compile_instead_of_launching(90)
from lessons import banks, coalescing, divergence
x, ints = torch.empty(16, device="meta"), torch.empty(16, device="meta", dtype=torch.int32)
kernels = {
    name: getattr(divergence, f"{name}_kernel").warmup(x, x, 256, num_warps=8, grid=(1,))
    for name in ("branch", "select")
}
for name, phases in banks.PHASES.items():
    kernels[name] = banks.transpose_kernel.warmup(x, x, 8192, 64, 8, phases, num_warps=8, grid=(1,))
for name in ("rows", "columns"):
    kernels[name] = coalescing.sum_kernel.warmup(ints, ints, 0, 2**22, 32, 64, name == "rows", 4096, grid=(1,))
print(json.dumps({name: {kind: kernel.asm[kind] for kind in ("sass", "ttgir")} for name, kernel in kernels.items()}))
"""

interpreted = pytest.mark.parametrize("device", ["interpreter"], indirect=True)


def python(*arguments, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "PYTHONPATH")}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture
def tour(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("tour")


@pytest.fixture
def main(tour, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tour.py", *arguments])
        tour.main()
        return capsys.readouterr().out

    return run


def branch_in_numpy(x):
    y = x
    for _ in range(256):
        y = np.where(x < 0, y * y + x, y * x + 1)
    return [y]


@pytest.fixture
def tiny(tour, device, monkeypatch):
    """The lessons at tiny sizes, with stand-ins for the clock and for what the interpreter cannot run."""
    lessons = SimpleNamespace(**{name: importlib.import_module(f"lessons.{name}") for name in tour.NAMES})
    for name, sizes in TINY.items():
        for constant, value in sizes.items():
            monkeypatch.setattr(getattr(lessons, name), constant, value)
    monkeypatch.setattr(tour, "find_card", lambda: tour.Card("Interpreter", device, 90, 2))
    monkeypatch.setattr(measure, "kernel_seconds", lambda works, _: dict.fromkeys(works, 1e-3))
    monkeypatch.setattr(measure, "peak_bytes", lambda work: 2**20)
    monkeypatch.setitem(interpreter._PTX, "bra ROOT", branch_in_numpy)
    monkeypatch.setattr(
        lessons.banks.transpose_kernel, "run", lambda x, out, *_, warmup, **__: warmup or out.copy_(x.T)
    )
    return lessons


def test_says_what_it_needs_without_a_gpu(tmp_path):
    said = python(ROOT / "examples/tour.py", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "needs Triton and an NVIDIA GPU" in said and "sees no NVIDIA GPU" in said and not any(tmp_path.iterdir())


def test_says_what_it_needs_on_an_old_card_or_without_triton(main, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="T4", major=7))
    assert "the T4 is older" in main()
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "Triton is not installed" in main()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--only warps", "invalid choice"),
        ("--figure a.txt", "must end in"),
        ("--figure no/a.png", "folder that exists"),
    ],
)
def test_bad_arguments(main, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(*arguments.split())
    assert message in capsys.readouterr().err


def test_table_and_figure(tour, monkeypatch, tmp_path):
    from lessons.results import Comparison, Lesson, Row

    rows = [Row("before", 2e-3, "slow", 2**30), Row("after", 5e-4, peak_bytes=2**28), Row("never", None, "no card")]
    lessons = [Lesson(1, "First", [Comparison("Sum", rows)], {"a.py": "adds"}), Lesson(2, "Second", skipped="no Gluon")]
    assert tour.describe(lessons[0]).splitlines()[4:] == [
        "| Sum  | before | 2.00 ms | 1.00x | slow, peak 1024 MiB |",
        "|      | after  | 500 us  | 4.00x | peak 256 MiB        |",
        "|      | never  | skipped |       | no card             |",
        "",
        "In the library:",
        "- a.py: adds",
    ]
    assert tour.describe(lessons[1]) == "2. Second\n\nSkipped: no Gluon."

    image = tmp_path / "tour.svg"
    assert "no figure" in tour.save_figure(lessons[1:], "A card", image) and not image.exists()
    assert tour.save_figure(lessons, "A card", image) == f"Saved {image}"
    assert all(text in image.read_text() for text in ("A card", "500 us, 4.00x", "256 MiB", "never (no card)"))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in tour.save_figure(lessons, "A card", image)


def test_the_files_that_it_names_exist(tour):
    pytest.importorskip("triton")
    for name in tour.NAMES:
        paths = importlib.import_module(f"lessons.{name}").USED_IN
        assert paths and all((ROOT / path).is_file() for path in paths), name


@interpreted
def test_every_lesson_passes_its_checks(tour, tiny, main, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    said = main()
    assert all(f". {title}\n" in said for title in tour.NAMES.values()) and "skipped" not in said.lower()
    assert torch.get_float32_matmul_precision() == "highest"


@interpreted
def test_what_the_machine_lacks_is_skipped(tour, tiny, main, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(tour, "find_card", lambda: tour.Card("Ampere", device, 80, 2))
    monkeypatch.setattr(tiny.banks.transpose_kernel, "run", lambda *_, **__: tiny.banks.gl.renamed)
    said = main("--only", "banks", "precision")
    assert "needs Ada" in said and "| bf16" in said and "does not compile it (AttributeError" in said
    assert "Fusion" not in said

    monkeypatch.delitem(sys.modules, "lessons.banks")
    monkeypatch.setitem(sys.modules, "triton.experimental.gluon", None)
    assert "Skipped: this Triton has no Gluon" in main("--only", "banks")


@interpreted
def test_a_wrong_result_raises(tiny, main, monkeypatch):
    monkeypatch.setattr(tiny.banks, "transpose", lambda x, phases: x)
    with pytest.raises(RuntimeError, match="plain transpose is wrong"):
        main("--only", "banks")


def test_the_compiler_keeps_what_each_lesson_shows():
    pytest.importorskip("triton")
    kernels = json.loads(python("-c", COMPILE, cwd=ROOT, PYTHONPATH=str(ROOT / "examples")).splitlines()[-1])
    sass, ir = ({name: kernel[kind] for name, kernel in kernels.items()} for kind in ("sass", "ttgir"))

    assert sass["branch"].count("FFMA") == sass["select"].count("FFMA") == 512
    assert "BSSY" in sass["branch"] and "BSSY" not in sass["select"]  # marks where a warp's threads meet again
    for name in ("branch", "select", "rows", "columns"):
        assert "sizePerThread = [1], threadsPerWarp = [32]" in ir[name] and "convert_layout" not in ir[name], name
    assert sass["rows"].count("LDG.E ") == sass["columns"].count("LDG.E ") == 32
    for name, phases in (("plain", 1), ("swizzled", 32)):
        assert f"vec = 1, perPhase = 1, maxPhase = {phases}," in ir[name]
        assert [sass[name].count(instruction) for instruction in ("LDG.E ", "LDS ", "STG.E ")] == [16] * 3, name
        assert "BAR.SYNC" in sass[name], name


@pytest.mark.gpu
def test_whole_tour(tour, tmp_path):
    said = python(ROOT / "examples/tour.py", cwd=tmp_path)
    assert all(f". {title}\n" in said for title in tour.NAMES.values()) and "Skipped" not in said
    assert (tmp_path / "tour.png").stat().st_size > 0
