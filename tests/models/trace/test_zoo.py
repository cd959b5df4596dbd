"""Families that gpuopt knows nothing of are fused by what their forwards do."""

import collections
import copy
import gc
import pickle
import weakref

import pytest
import torch

import gpuopt
from tests.models.families import assert_near, fused_nodes, step
from tests.models.zoo import build, loss_of
from tests.oracle import assert_same

GATED, PACKED = "2 Linears > silu > Linear", "sum > RMSNorm > Linear > gated silu > Linear"
GELU, TANH, ADDED = "Linear > gelu > Linear", "Linear > gelu-tanh > Linear", " > residual"
MLP, QKV, NORMED_ROTARY = f"sum > RMSNorm > {GATED}{ADDED}", "RMSNorm > 3 Linears", "RMSNorm > rotary"
LN, LN_QKV = "LayerNorm > ", "LayerNorm > 3 Linears"
NODES = {
    **{family: {QKV, "rotary", MLP} for family in ("smollm3", "ministral")},
    **{family: {QKV, "rotary", MLP.removesuffix(ADDED)} for family in ("granite", "seed_oss")},  # a factor; dropout
    **{family: {QKV, MLP} for family in ("helium", "ernie4_5")},  # whose rotation is interleaved
    **{
        family: {QKV, NORMED_ROTARY, "sum > RMSNorm > 2 Linears > gelu-tanh > Linear"}
        for family in ("gemma3_text", "gemma4_text")
    },
    **{family: {QKV, "rotary", GATED} for family in ("qwen2_moe", "hunyuan_v1_moe")},
    **{family: {"RMSNorm > Linear", "rotary", PACKED + ADDED} for family in ("phi3", "hand_written")},
    "olmo3": {"3 Linears", "rotary", GATED},
    "stablelm": {LN_QKV, "rotary", f"sum > {LN}{GATED}{ADDED}"},
    "phi": {LN_QKV, "rotary", LN + TANH},
    "starcoder2": {LN_QKV, "rotary", f"sum > {LN}{TANH}{ADDED}"},
    "glm4": {QKV, PACKED},
    "qwen3_5_text": {QKV, "rotary", MLP, "RMSNorm > 4 Linears"},
    "qwen3_vl": {QKV, NORMED_ROTARY, MLP, GELU, TANH, LN + "Linear"},
    "lfm2": {QKV, NORMED_ROTARY, MLP},
    "exaone4": {"3 Linears", NORMED_ROTARY, GATED},
    "cohere2": {LN_QKV, LN + GATED},
    "gpt_neox": {LN + "Linear", "rotary", LN + GELU},
    "gptj": {LN_QKV, LN + TANH},
    "opt": {LN_QKV, LN + "Linear > relu > Linear"},
    "mixtral": {QKV, "rotary"},
    "qwen3_moe": {QKV, NORMED_ROTARY},
    "gpt_oss": {QKV},
    "deepseek_v3": {"RMSNorm > 2 Linears", MLP, GATED},
    "jamba": {QKV, MLP, "RMSNorm > Linear"},
    "timm_vit": {LN + "Linear", f"sum > {LN}{GELU}{ADDED}"},
    "diffusers_dit": {"3 Linears", TANH, "Linear > silu > Linear"},
}
WITHOUT_A_LOSS = ("timm_vit", "diffusers_dit")


@pytest.mark.parametrize("family", NODES)
def test_is_fused_and_as_accurate_as_without_fusion(family):
    model, batch, options = build(family)
    gpuopt.convert(plain := copy.deepcopy(model), fuse=False, **options)
    report = gpuopt.convert(model, fused_loss=family not in WITHOUT_A_LOSS, **options)
    nodes = [node for what in report.fused.values() for node in what.split("; ")]
    assert set(nodes) - {"RMSNorm", "LayerNorm", "GELU", "output head > loss"} == NODES[family]
    assert len(report.heads) == 1 and not report.head_is_guess

    output = model(**batch)
    assert fused_nodes(loss_of(output)) >= sum("Linear" in node for node in nodes) > 0
    assert family in WITHOUT_A_LOSS or (output[0] if isinstance(output, tuple) else output.logits) is None
    assert_near(step(model, batch), step(plain, batch), loss=1e-6, gradient=2e-3)


@pytest.mark.parametrize("family", ["phi3", "qwen3_vl", "hand_written"])
def test_in_high_precision_the_fusions_give_the_models_own_result(real_device, family):
    model, batch, options = build(family)
    model, batch = model.to(real_device), {name: value.to(real_device) for name, value in batch.items()}
    expected = step(model, batch)
    report = gpuopt.convert(model, "bf16", fused_loss=True, **options)
    assert set(report.converted.values()) == {"high precision"} and not report.too_small
    assert any("gated silu" in what for what in report.fused.values())
    assert_near(found := step(model, batch), expected, loss=1e-6, gradient=1e-4)
    assert_same(step(pickle.loads(pickle.dumps(model)), batch), found)


def graphs_of(model, batch, parts):
    """The ops of gpuopt's in each graph that a step compiles."""
    graphs = []

    def backend(graph, _):
        nodes = [node for part in graph.modules() if hasattr(part, "graph") for node in part.graph.nodes]
        graphs.append(
            sorted(str(node.target).split(".")[1] for node in nodes if str(node.target).startswith("gpuopt."))
        )
        return graph

    expected = step(model, batch)
    for part in parts:
        part.compile(backend=backend, fullgraph=True)
    assert_near(step(model, batch), expected, loss=1e-6, gradient=2e-3)
    return graphs


@pytest.mark.parametrize(("recipe", "ops"), [("mxfp8", ["mx_node"] * 3 + ["rotary"] * 2), ("bf16", [])])
def test_blocks_share_one_compiled_graph(recipe, ops):
    model, batch, _ = build("qwen3", use_cache=False)
    gpuopt.convert(model, recipe)
    assert graphs_of(model, batch, model.model.layers) == [ops]


def test_a_checkpointed_model_compiles_whole():
    model, batch, options = build("hand_written")
    gpuopt.convert(model, fused_loss=True, checkpoint=True, **options)
    assert graphs_of(model, batch, [model]) == [["linear_cross_entropy"] + ["mx_node"] * 6]


def test_recording_leaves_the_model_and_the_generators_as_they_were():
    class Helper:
        table = None

    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.norm = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)
            self.register_buffer("calls", torch.zeros((), dtype=torch.long))
            self.seen, self.recent, self.generator = [], collections.deque(), torch.Generator()
            self.helper = Helper()

        def forward(self, x):
            self.calls += 1
            self.seen.append(len(x))
            self.recent.append(len(x))
            self.helper.table, self.noise = x.new_ones(3), torch.rand(()) + torch.rand((), generator=self.generator)
            return x + self.norm(self.down(self.up(x).relu())) * self.noise

    model, x, hooked = Stateful().eval(), torch.randn(4, 8), []
    model.norm.register_forward_hook(lambda *_: hooked.append(True))
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert gpuopt.convert(model, example_inputs=(x,)).fused == {"": "Linear > relu > Linear"}
    assert_same((model.state_dict(), torch.get_rng_state()), (state, generator))
    assert not (hooked or model.seen or model.training or hasattr(model, "noise"))
    assert not model.recent and model.helper.table is None
    assert_same(model.generator.get_state(), torch.Generator().get_state())


def test_recording_leaves_no_cycle_that_holds_the_weights():
    model = build("smollm3")[0]
    gc.disable()
    try:
        gpuopt.convert(model, fused_loss=True)
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert all(weight() is None for weight in weights)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [([1], TypeError, "example_inputs must be a tensor, a tuple"), ({"words": 1}, ValueError, "unexpected keyword")],
)
def test_bad_example_inputs_change_nothing(inputs, error, message):
    model = build("hand_written")[0]
    with pytest.raises(error, match=message):
        gpuopt.convert(model, example_inputs=inputs)
    assert not gpuopt.report(model).converted
