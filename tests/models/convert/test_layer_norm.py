"""Which LayerNorms `convert` swaps, and that each goes on doing what it did."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuopt
from gpuopt.ops.norm import function
from tests.ops.cases import evaluate
from tests.oracle import assert_same
from tests.watch import Recorder

WIDTH = 24


class NanoGPT(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH)) if bias else None

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, 1e-5)


class SpelledOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta, self.gamma, self.epsilon = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.ones(WIDTH)), 1e-12

    def forward(self, x):
        centered = x.float() - x.float().mean(-1, keepdim=True)
        normed = centered / (centered.square().mean(-1, keepdim=True) + self.epsilon).sqrt()
        return (normed * self.gamma + self.beta).to(x.dtype)


class CLIP(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


def foreign(module, name):
    return getattr(pytest.importorskip(module), name)(WIDTH)


NORMS = {  # each with whether a GPU's autocast makes its result float32
    "torch": (lambda: nn.LayerNorm(WIDTH, 1e-3), True),
    "no bias": (lambda: nn.LayerNorm(WIDTH, bias=False), True),
    "no parameters": (lambda: nn.LayerNorm(WIDTH, elementwise_affine=False), True),
    "nanoGPT": (lambda: NanoGPT(True), True),
    "nanoGPT, no bias": (lambda: NanoGPT(False), True),
    "spelled out": (SpelledOut, False),
    "CLIP": (lambda: CLIP(WIDTH), False),
    "Cohere": (lambda: foreign("transformers.models.cohere.modeling_cohere", "CohereLayerNorm"), False),
    "OLMo": (lambda: foreign("transformers.models.olmo.modeling_olmo", "OlmoLayerNorm"), False),
    "timm": (lambda: foreign("timm.layers", "LayerNorm"), True),
}


def before_a_linear(norm):
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return nn.Sequential(norm, nn.Linear(WIDTH, 8))


def runs_our_op(norm, x):
    with Recorder() as recorder:
        norm(x)
    return bool(recorder.own_calls)


@pytest.mark.parametrize("name", NORMS)
def test_a_swapped_norm_keeps_its_values_and_dtypes_and_reverts(real_device, name):
    model = before_a_linear(NORMS[name][0]()).to(real_device)
    norm, original = model[0], copy.deepcopy(model[0])
    assert gpuopt.convert(model, head=()).fused["0"] == "LayerNorm"
    for dtype, autocast in ((torch.float32, False), (torch.float32, True), (torch.bfloat16, True)):
        x = (torch.randn(WIDTH, 50) + 1).to(real_device, dtype).T
        with torch.autocast(real_device.type, torch.bfloat16, enabled=autocast):
            assert runs_our_op(norm, x)
            torch.testing.assert_close(norm(x), original(x))
    x = x.float()
    torch.testing.assert_close(evaluate(norm, [x]), evaluate(original, [x]))
    assert_same(pickle.loads(pickle.dumps(norm))(x), norm(x))
    gpuopt.revert(model)
    assert type(norm) is type(original) and vars(norm).keys() == vars(original).keys()


@pytest.mark.parametrize("name", NORMS)
def test_the_dtype_under_a_gpus_autocast_is_known_without_one(name, monkeypatch):
    model = before_a_linear(NORMS[name][0]())
    gpuopt.convert(model, head=())
    monkeypatch.setitem(function._IN_FLOAT32, True, ("cpu",))
    with torch.autocast("cpu", torch.bfloat16):
        assert model[0](torch.ones(3, WIDTH).bfloat16()).dtype == (torch.float32 if NORMS[name][1] else torch.bfloat16)


def _stock(self, x):
    return nn.LayerNorm.forward(self, x)


OTHERS = {
    "channels first": lambda self, x: _stock(self, x.movedim(1, -1)).movedim(-1, 1),
    "images first": lambda self, x: _stock(self, x.movedim(1, -1)).movedim(-1, 1) if x.dim() == 4 else _stock(self, x),
    "unbiased": lambda self, x: (x - x.mean(-1, True)) / (x.var(-1)[..., None] + 1e-5).sqrt() * self.weight + self.bias,
    "rounds first": lambda self, x: F.layer_norm(x, (WIDTH,)) * self.weight + self.bias,
    "another eps": lambda self, x: F.layer_norm(x, (WIDTH,), self.weight, self.bias, 2e-5),
    "narrows": lambda self, x: _stock(self, x).bfloat16() if torch.is_autocast_enabled("cpu") else _stock(self, x),
    "takes a residual": lambda self, x, residual=0: _stock(self, x + residual),
    "keeps its inputs": lambda self, x: self.seen.append(x) or x,
}


@pytest.mark.parametrize("name", OTHERS)
def test_one_that_behaves_differently_stays_and_is_named(name):
    norm = type("Other", (nn.LayerNorm,), {"forward": OTHERS[name]})(WIDTH)
    kind, norm.seen = type(norm), []
    report = gpuopt.convert(before_a_linear(norm), head=())
    assert report.unfused == {"0": "it does not compute what gpuopt.layer_norm does"}
    assert type(norm) is kind and not norm.seen


def test_one_over_several_dimensions_stays():
    report = gpuopt.convert(before_a_linear(nn.LayerNorm((3, WIDTH))), head=())
    assert report.unfused == {"0": "it normalizes several dimensions"}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("affine", [False, True])
def test_what_the_kernels_do_not_take_goes_to_the_original_forward(affine):
    model = before_a_linear(nn.LayerNorm(WIDTH, elementwise_affine=affine))
    norm, original, x = model[0], copy.deepcopy(model[0]), torch.randn(5, WIDTH)
    gpuopt.convert(model, head=())
    assert_same(norm(input=x), original(x))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        norm(x[:, 1:])
    if affine:
        nested = torch.nested.nested_tensor([x, x[:2]])
        assert_same(norm(nested).unbind(), original(nested).unbind())
    assert_same(norm.double()(x.double()), original.double()(x.double()))


@pytest.mark.parametrize("recipe", ["mxfp8", "bf16"])
def test_it_is_left_to_the_compiler_where_nothing_is_quantized(recipe):
    model, graphs = before_a_linear(nn.LayerNorm(WIDTH)), []
    gpuopt.convert(model, recipe, head=())
    x = torch.randn(5, WIDTH)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(compiled(x), model(x))
    assert ("gpuopt" in graphs[0].code) == (recipe == "mxfp8") and runs_our_op(model[0], x)


def test_gpuopts_own_joins_a_node(real_device):
    model = before_a_linear(gpuopt.LayerNorm(WIDTH)).to(real_device)
    gpuopt.convert(model, head=())
    x = torch.randn(5, WIDTH, device=real_device)
    with Recorder() as recorder:
        y = model(x)
    assert len(recorder.own_calls) == 1 and type(model[0]) is gpuopt.LayerNorm
    torch.testing.assert_close(y, model[1](model[0](x)))


def test_freeze_swaps_none():
    model = before_a_linear(nn.LayerNorm(WIDTH))
    report = gpuopt.freeze(model, "mxfp8", include_head=True)
    assert type(model[0]) is nn.LayerNorm and not report.fused and not report.unfused


def test_a_norm_whose_gradient_differs_stays():
    class Detached(nn.LayerNorm):
        def forward(self, x):
            deviation = (x.float().var(-1, correction=0, keepdim=True) + self.eps).sqrt().detach()
            return ((x.float() - x.float().mean(-1, keepdim=True)) / deviation * self.weight + self.bias).to(x.dtype)

    assert "0" not in gpuopt.convert(before_a_linear(Detached(WIDTH)), head=()).fused


def test_the_input_of_a_norm_that_widens_it_may_still_be_added_to():
    model = before_a_linear(SpelledOut()).bfloat16()
    with torch.inference_mode():  # which must not keep the gradients from being compared
        assert gpuopt.convert(model, head=()).fused["0"] == "LayerNorm"
    x = torch.randn(4, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    (expected,) = torch.autograd.grad((x + model[0](x)).square().sum(), x)
    total = x.clone()
    total += model[0](total)
    assert_same(torch.autograd.grad(total.square().sum(), x)[0], expected)
