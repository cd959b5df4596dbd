"""Hessians from calibration batches, against those of one plain forward."""

import copy
import gc
import inspect
import sys
import weakref

import pytest
import torch
from torch import nn

import gpuopt
from gpuopt.models.discover import find_linears
from gpuopt.models.freeze import calibrate
from gpuopt.models.freeze.calibrate import hessians
from tests.models.families import make
from tests.models.freeze.wirings import ROUTES, Net, chained, routed


def inputs(device="cpu"):
    return [torch.randn(count, 5, 6, device=device) for count in (2, 3, 1)]


def direct(model, batches):
    """By name, from a copy of the model."""
    model, rows = copy.deepcopy(model).eval(), {}
    for layer, (name, *_) in find_linears(model).items():

        def keep(layer, args, kwargs, name=name):
            rows.setdefault(name, []).append((*args, *kwargs.values())[0].flatten(0, -2).double())

        layer.register_forward_pre_hook(keep, with_kwargs=True)
    with torch.no_grad():
        for batch in copy.deepcopy(batches):
            model(**batch) if isinstance(batch, dict) else model(batch)
    return {name: (torch.cat(x).T @ torch.cat(x) / sum(map(len, x))).float() for name, x in rows.items()}


def measured(model, batches):
    linears = find_linears(model)
    found = [(linears[layer][0], hessian) for layer, hessian in hessians(model, list(linears), batches)]
    assert len(found) == len(linears)
    return dict(found)


def assert_same(found, expected):
    """Each Hessian by its own size: those behind an MLP's activation are far below 1."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_same(found[name], expected[name])
    else:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * min(expected.abs().max().item(), 1))


def state_of(model):
    attributes = [
        {name: copy.copy(value) for name, value in vars(module).items() if name not in ("_parameters", "_buffers")}
        for module in model.modules()
    ]
    values = [tensor.tolist() for tensor in model.state_dict().values()]
    return attributes, values, torch.get_rng_state().tolist(), torch.is_grad_enabled()


@pytest.mark.parametrize("route", ROUTES)
def test_any_wiring_gives_the_hessians_of_a_plain_forward(real_device, route):
    model, batches = Net(route).to(real_device), inputs(real_device)
    model.blocks[3].down = model.blocks[0].down
    before, given = state_of(model), copy.deepcopy(batches)
    assert_same(measured(model, batches), direct(model, batches))
    assert state_of(model) == before and all(map(torch.equal, batches, given))


@pytest.mark.parametrize("family", ["Llama", "GPT2", "Bert", "T5"])
def test_transformers_run_each_layer_at_most_three_times(real_device, family):
    depth = {"GPT2": "n_layer", "T5": "num_layers"}.get(family, "num_hidden_layers")
    model, batch = make(family, real_device, **{depth: 4})
    expected, calls = direct(model, [batch]), []
    for layer in find_linears(model):
        layer.register_forward_hook(lambda layer, *_: calls.append(layer))
    assert_same(measured(model, [{name: value.cpu() for name, value in batch.items()}]), expected)
    assert max(map(calls.count, calls)) <= 3


@pytest.mark.parametrize("family", ["Llama", "T5"])
def test_padding_does_not_count(real_device, family):
    model, batch = make(family, real_device)
    tokens = batch["input_ids"]
    targets = {"labels": tokens[:, :7].contiguous()} if family == "T5" else {}
    mask = torch.arange(19, device=real_device) < torch.tensor([[19], [11]], device=real_device)
    apart = [
        {"input_ids": tokens[row, mask[row]][None], **{name: value[row, None] for name, value in targets.items()}}
        for row in range(2)
    ]
    assert_same(
        measured(model, [{"input_ids": tokens, "attention_mask": mask.long(), **targets}]), direct(model, apart)
    )


def test_an_encoders_mask_is_not_applied_to_a_decoder_of_the_same_length():
    model, batch = make("T5")
    batch["attention_mask"] = (torch.arange(19) < 11).expand(2, 19)
    name = "decoder.block.1.layer.2.DenseReluDense.wo"
    assert_same(measured(model, [batch])[name], direct(model, [batch])[name])


def test_a_given_cache_is_not_filled():
    model, batch = make("Llama")
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    batch[name] = pytest.importorskip("transformers").DynamicCache()
    assert_same(measured(model, [batch]), direct(model, [batch]))
    assert batch[name].get_seq_length() == 0


def test_fused_parents_show_their_layers_inputs(real_device):
    model, batch = make("Llama", real_device)
    gpuopt.convert(model)
    assert_same(measured(model, [batch]), direct(model, [batch]))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_pytorchs_encoder_leaves_its_fast_path(real_device):
    layer = nn.TransformerEncoderLayer(6, 2, 10, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).to(real_device), inputs(real_device)[0]
    padding = (torch.arange(5, device=real_device) >= 3).expand(2, 5)
    ((_, found),) = hessians(model, [model.layers[1].linear2], [(x, None, padding)])
    assert_same(found, direct(model, [x[:, :3]])["layers.1.linear2"])


def test_batches_of_every_kind_from_a_generator_that_reuses_its_buffer(real_device):
    model, batches = Net().to(real_device), [torch.randn(2, 5, 6, device=real_device) for _ in range(4)]

    def generate(buffer):
        for x, batch in zip(batches, (buffer, (buffer,), [buffer], {"x": buffer}), strict=True):
            buffer.copy_(x)
            yield batch

    assert_same(measured(model, generate(torch.empty(2, 5, 6))), direct(model, batches))


def test_sums_are_float32_under_autocast(real_device):
    model, x = nn.Linear(6, 3).to(real_device), inputs(real_device)
    with torch.autocast(real_device.type):
        found = measured(model, x)
    assert_same(found, direct(model, x))


@pytest.mark.parametrize("budget, most", [(2**30, 2), (300, 1)])
def test_few_hessians_are_held_and_equal_inputs_share_one(monkeypatch, request, budget, most):
    monkeypatch.setattr(calibrate, "_GROUP_BYTES", budget)
    made, new_zeros, model = [], torch.Tensor.new_zeros, Net()

    def counted(*args, **kwargs):
        made.append(weakref.ref(zeros := new_zeros(*args, **kwargs)))
        return zeros

    monkeypatch.setattr(torch.Tensor, "new_zeros", counted)
    gc.disable()
    request.addfinalizer(gc.enable)
    before = state_of(model)
    for _ in hessians(model, list(find_linears(model)), [torch.ones(3, 6)]):
        assert sum(reference() is not None for reference in made) <= most and state_of(model) == before
    assert len(made) == 1 + 2 * 4


@pytest.mark.parametrize("error, at", [(KeyboardInterrupt, 2), (KeyboardInterrupt, 8), (RuntimeError, 8)])
def test_an_error_leaves_the_model_as_it_was(error, at):
    calls = []

    def failing(model, x):
        model.state += 1
        calls.append(x)
        if len(calls) >= at:
            raise error("planted")
        return chained(model, x)

    model, batches = Net(failing), inputs()
    model.blocks[1].eval()
    before = state_of(model)
    with pytest.raises(error, match="planted"):
        measured(model, batches)
    assert state_of(model) == before


@pytest.mark.parametrize(
    "calibration, error, message",
    [
        ([], ValueError, "at least one batch"),
        (torch.ones(2, 6), TypeError, r"such as \[batch\]; got a Tensor"),
        (["some text"], TypeError, "must hold tensors, .* got a str"),
        ([torch.ones(2, 6)], ValueError, r"no batch reaches blocks.1.gate, .* and 1 more.*skip=\['blocks.1.gate'\]"),
        ([torch.ones(0, 6)], ValueError, "no batch reaches ends"),
        ([torch.full((2, 6), torch.nan)], ValueError, r"those of ends hold a NaN.*skip=\['ends'\]"),
    ],
)
def test_bad_calibration_is_refused(calibration, error, message):
    with pytest.raises(error, match=message):
        measured(Net(routed), calibration)


def test_squares_that_overflow_are_refused():
    with pytest.raises(ValueError, match="overflow when squared"):
        measured(nn.Linear(6, 3), [torch.full((2, 6), 1e30)])


@pytest.mark.parametrize("has_tqdm", [True, False])
def test_progress_goes_to_stderr(monkeypatch, capsys, has_tqdm):
    if not has_tqdm:
        monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    measured(Net(), inputs())
    output = capsys.readouterr()
    assert not output.out and "3/3" in output.err and "13/13" in output.err


def test_freezing_with_calibration_keeps_more_of_the_output(real_device):
    """The inputs lie near a subspace, as real activations do."""
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).to(real_device)
    seen, held_out = (torch.randn(2, 512, 64) @ (torch.logspace(0, -2, 64)[:, None] * torch.randn(64, 64))).unbind()
    errors = []
    for calibration in (seen.split(128), None):
        frozen = copy.deepcopy(model)
        gpuopt.freeze(frozen, "quip-2", calibration=calibration, include_head=True)
        errors.append((frozen(held_out.to(real_device)) - model(held_out.to(real_device))).square().mean())
    assert errors[0] < 0.5 * errors[1]


def test_a_bfloat16_transformer_is_calibrated_from_batches_on_the_host(real_device):
    """Few distinct tokens leave most directions of each layer's input unused."""
    model, _ = make("Llama", real_device, torch.bfloat16)
    *seen, held_out = torch.randint(3, 9, (4, 8, 19))
    errors, expected = [], model.eval()(held_out.to(real_device)).logits
    for calibration in (seen, None):
        frozen = copy.deepcopy(model)
        gpuopt.freeze(frozen, "quip-3", calibration=calibration)
        errors.append((frozen(held_out.to(real_device)).logits - expected).float().square().mean())
    assert errors[0] < 0.5 * errors[1]


def test_a_freeze_that_fails_at_a_late_layer_changes_nothing():
    model = Net()
    model.blocks[3].up.weight.data *= 1e30
    before = state_of(model)
    with pytest.raises(ValueError, match="overflow when squared"):
        gpuopt.freeze(model, "quip-2", calibration=[torch.ones(3, 6)], skip="ends", include_head=True)
    assert state_of(model)[:2] == before[:2]
