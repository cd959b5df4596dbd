import ast
import subprocess
import sys
from pathlib import Path

import gpuopt

PACKAGE = Path(gpuopt.__file__).parent
LAYERS = ["runtime", "ops", "quant", "nn", "models", "check"]


def test_imports_point_down():
    for path in PACKAGE.glob("*/**/*.py"):
        layer = LAYERS.index(path.relative_to(PACKAGE).parts[0])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gpuopt"):
                assert LAYERS.index(node.module.split(".")[1]) <= layer, f"{path} imports {node.module}"


def test_device_functions_annotate_only_constants():
    """Triton runs any other annotated assignment twice.

    A barrier that is made twice is left in memory that goes to data, and overwrites it when processes share the GPU.
    """
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and any("jit" in ast.unparse(name) for name in node.decorator_list):
                for line in (line for line in ast.walk(node) if isinstance(line, ast.AnnAssign)):
                    assert ast.unparse(line.annotation).endswith("constexpr"), f"{path}:{line.lineno}"


def test_imports_point_down_within_models():
    order = ["report", "preserve", "joined", "hf", "discover", "trace", "convert", "audit", "freeze", "io"]
    for path in set(PACKAGE.glob("models/**/*.py")) - {PACKAGE / "models" / "__init__.py"}:
        place = order.index(path.relative_to(PACKAGE).parts[1].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gpuopt.models"):
                for imported in (f"{node.module}.{alias.name}" for alias in node.names):
                    assert order.index(imported.split(".")[2]) <= place, f"{path} imports {imported}"


def test_trains_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, gpuopt
layer = gpuopt.MXLinear(8, 4)
layer(torch.ones(3, 8)).sum().backward()
assert layer.weight.grad.eq(3).all()
gpuopt.freeze(layer, "mxfp8")
gpuopt.convert(layer, "mxfp8-local")
layer(torch.ones(3, 8, requires_grad=True)).sum().backward()
"""
    subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, check=True)
