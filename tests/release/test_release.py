"""The files that a release wrote still open, compute what it computed, and revert. `write.py` made them."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpuopt
from tests.oracle import assert_same
from tests.release.write import compute, differences, outline, two_layers

FOLDER = Path(__file__).parent / "91dc223"
RECORDS = torch.load(FOLDER / "results.pt")
PICKLES, PROGRAMS, SAVED = (
    [name for name in RECORDS if name.endswith(suffix)] for suffix in (".pickle", ".pt2", ".safetensors")
)


def names_in(name, package):
    """The classes and functions of this package that a pickle names."""
    named = torch.serialization.get_unsafe_globals_in_checkpoint(FOLDER / name)
    return {each for each in named if each.startswith(f"{package}.")}


def unpickle(name):
    if names_in(name, "transformers"):
        pytest.importorskip("transformers")
    return torch.load(FOLDER / name, weights_only=False)


def assert_computes(model, name):
    assert not differences(compute(model, RECORDS[name]["inputs"]), RECORDS[name]["results"])


def skip_if_transformers_cannot_run(name):
    """Its classes gain attributes with each release, which an earlier one's pickle lacks."""
    if not names_in(name, "transformers") or pytest.importorskip("transformers").__version__ == RECORDS["transformers"]:
        return
    model = unpickle(name)
    gpuopt.revert(model)
    try:
        model(RECORDS[name]["inputs"][0])
    except AttributeError as error:
        if type(error.obj).__module__.startswith("transformers."):
            pytest.skip(f"this transformers cannot run a model that {RECORDS['transformers']} pickled: {error}")
        raise


def test_each_name_resolves_in_a_process_that_has_not_imported_gpuopt():
    names = sorted({each for name in (*PICKLES, "values.pt") for each in names_in(name, "gpuopt")})
    assert "gpuopt.nn.graft._blank" in names and "gpuopt.nn.frozen.FrozenLinear" in names
    script = """
import pickle, sys
for name in sys.argv[1:]:
    module, _, attribute = name.rpartition(".")
    assert callable(pickle.loads(f"c{module}\\n{attribute}\\n.".encode())), name
"""
    first = "gpuopt.models.leaves.NormRule"
    subprocess.run([sys.executable, "-c", script, first, *names], cwd=Path(gpuopt.__file__).parents[1], check=True)


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickled_model_computes_and_can_be_pickled_again(name):
    skip_if_transformers_cannot_run(name)
    model = unpickle(name)
    assert_computes(model, name)
    assert_computes(pickle.loads(pickle.dumps(model)), name)


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickled_model_opens_and_reverts(name):
    model, record = unpickle(name), RECORDS[name]
    assert outline(model) == record["outline"] and repr(model)
    gpuopt.revert(model)
    assert outline(model) == record["reverted"]
    for path, module in model.named_modules():
        assert not vars(module).keys() & record["removed"][path], path


@pytest.mark.parametrize("name", [name for name in PICKLES if name.startswith(("converted", "frozen"))])
def test_a_reverted_model_computes(name):
    skip_if_transformers_cannot_run(name)
    model = unpickle(name)
    gpuopt.revert(model)
    assert not differences({"y": compute(model, RECORDS[name]["inputs"])["output 0"]}, {"y": RECORDS[name]["output"]})


def test_a_pickled_frozen_model_warns_of_save_pretrained():
    model = unpickle("frozen_llama.pickle")
    with pytest.warns(UserWarning, match="Use gpuopt.export or gpuopt.save"):
        # The real one would also write the configuration, which only the release that pickled it is sure to read.
        scope = {"__name__": "transformers.modeling_utils"}
        exec("def save_pretrained(model): model.state_dict()", scope)
        scope["save_pretrained"](model)


def test_pickled_recipes_tensors_and_reports():
    values, record = unpickle("values.pt"), RECORDS["values.pt"]
    for name, recipe in values["recipes"].items():
        assert recipe == gpuopt.Recipe.named(name) and hash(recipe) == hash(gpuopt.Recipe.named(name))
    assert_same({format: tensor.dequantize() for format, tensor in values["quantized"].items()}, record["quantized"])
    assert {name: str(report) for name, report in values["reports"].items()} == record["reports"]
    audit = values["reports"]["audit"]
    assert type(audit) is gpuopt.AuditReport and audit.skip == ("3",) and 0 < audit.layers["3"]["forward"].error < 0.1
    assert all(value is getattr(gpuopt, name) for name, value in values["public"].items())


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_computes(name):
    assert_computes(torch.export.load(FOLDER / name).module(), name)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_the_programs_hold_every_forward_op_of_the_release():
    targets = {str(node.target) for name in PROGRAMS for node in torch.export.load(FOLDER / name).graph.nodes}
    quantized = "mx_linear mx_fused quantize dequantize bit_linear round_tokens frozen_linear frozen_weight"
    others = "activation attention linear_cross_entropy matmul rms_norm softmax"
    assert {target for target in targets if target.startswith("gpuopt.")} == {
        f"gpuopt.{op}.v1" for op in f"{quantized} {others}".split()
    }


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_model_computes(name):
    pytest.importorskip("safetensors")
    with torch.device("meta"):
        model = two_layers()
    gpuopt.load(model, FOLDER / name)
    assert model[0].format == name.removesuffix(".safetensors")
    assert_computes(model, name)
