"""The manual's ways to shrink the optimizer: 8-bit states, and stepping each parameter during backward."""

import copy
import functools

import pytest
import torch

import gpuopt
from tests.models.families import fused_nodes, make
from tests.oracle import assert_same, relative_error

LR = 3e-3
OPTIMIZERS = {
    "plain": functools.partial(torch.optim.AdamW, lr=LR),  # its writes are checked against saved weights
    "fused": functools.partial(torch.optim.AdamW, lr=LR, fused=True),  # its writes are not
    "8-bit": lambda parameters: pytest.importorskip("bitsandbytes").optim.AdamW8bit(parameters, LR, min_8bit_size=512),
}


def converted(device, family="Llama", dtype=torch.float32, **options):
    model, batch = make(family, device, dtype, tie_word_embeddings=True, use_cache=False)
    gpuopt.convert(model, **{"fused_loss": True} | options)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    return model, batch


def train(model, batch, optimizer, in_backward=False, steps=2):
    """Each step's loss. The model is changed in place."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizers = {p: OPTIMIZERS[optimizer]([p]) for p in parameters} if in_backward else {}
    whole = None if in_backward else OPTIMIZERS[optimizer](parameters)

    def update(parameter):
        optimizers[parameter].step()
        parameter.grad = None

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    losses = []
    torch.manual_seed(1)
    for _ in range(steps):
        loss = model(**batch).loss
        loss.backward()
        if whole is not None:
            whole.step()
            whole.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_same_in_backward(model, batch, optimizer):
    """Backward quantizes each weight again, so a step that came before a weight's last use would show."""
    before, ordinary = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    assert_same(train(model, batch, optimizer, in_backward=True), train(ordinary, batch, optimizer))
    assert_same(model.state_dict(), ordinary.state_dict())
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert not any(torch.equal(p, before[name]) or p.grad is not None for name, p in trained.items())


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_stepping_in_backward_is_the_ordinary_step(real_device, optimizer, checkpoint):
    model, batch = converted(real_device, checkpoint=checkpoint)
    output = model(**batch)
    assert fused_nodes(output.loss) == 4 and output.logits is None
    assert_same_in_backward(model, batch, optimizer)


@pytest.mark.parametrize(
    "options",
    [
        dict(dtype=torch.bfloat16, fused_loss="fp8", recipe="mxfp8-local"),
        dict(fused_loss=False, include_head=True),  # the embedding is also a converted layer's weight
        dict(family="GPT2"),
        dict(recipe="nvfp4"),
    ],
    ids=["bfloat16", "converted head", "GPT2", "nvfp4"],
)
def test_stepping_in_backward_with_other_conversions(real_device, options):
    assert_same_in_backward(*converted(real_device, checkpoint=True, **options), "fused")


def test_a_shared_layer_steps_after_its_last_use(real_device):
    model, batch = converted(real_device, checkpoint=True)
    first, second = model.model.layers
    second.mlp.up_proj.weight = first.mlp.up_proj.weight
    assert_same_in_backward(model, batch, "fused")


def test_adapters_step_in_backward(real_device):
    peft = pytest.importorskip("peft")
    model, batch = converted(real_device, checkpoint=True)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    assert_same_in_backward(model, batch, "fused")


def test_8_bit_states_train_as_full_ones_do(real_device):
    model, batch = converted(real_device, checkpoint=True)
    full, start = copy.deepcopy(model), torch.nn.utils.parameters_to_vector(model.parameters())
    found, expected = train(model, batch, "8-bit", steps=6), train(full, batch, "fused", steps=6)
    assert found[-1] < 0.8 * found[0] and not torch.equal(found, expected)
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0)
    moves = (torch.nn.utils.parameters_to_vector(each.parameters()) - start for each in (model, full))
    assert relative_error(*moves) < 0.15
