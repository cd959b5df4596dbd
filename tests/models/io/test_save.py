import copy
import os
import pkgutil

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gpuopt
from gpuopt.nn.frozen import FrozenLinear
from gpuopt.quant.frozen.layout import PACKINGS
from tests.models.families import make
from tests.models.io.checkpoints import decoder, frozen, logits
from tests.oracle import assert_same

safetensors = pytest.importorskip("safetensors.torch")


def mlp(device="cpu", dtype=torch.float32):
    return nn.Sequential(nn.Linear(21, 70), nn.BatchNorm1d(70), nn.Linear(70, 9), nn.Linear(9, 5)).to(device, dtype)


def scrambled(model):
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "frozen.safetensors"


def assert_loads(saved, fresh, path, run):
    gpuopt.save(saved, path)
    gpuopt.load(fresh, path)
    assert_same(fresh.state_dict(), saved.state_dict())
    assert repr(fresh) == repr(saved)
    assert_same(run(fresh.eval()), run(saved.eval()))


@pytest.mark.parametrize("format", PACKINGS)
def test_every_format_comes_back(real_device, path, format):
    model, x = mlp(real_device, torch.bfloat16), torch.randn(4, 21).to(real_device, torch.bfloat16)
    model(x)  # moves the running statistics
    fresh = mlp(real_device, torch.bfloat16)
    assert_loads(frozen(model, format), fresh, str(path), lambda model: model(x))
    assert fresh[0].weight.dtype == torch.bfloat16 and os.listdir(path.parent) == [path.name]


def test_a_single_linear(path):
    assert_loads(frozen(nn.Linear(5, 3), "nvfp4"), nn.Linear(5, 3), path, lambda layer: layer(torch.ones(5)))


@pytest.mark.parametrize("include_head", [False, True])
@pytest.mark.parametrize("how", ["device", "accelerate"])
def test_a_model_on_the_meta_device(real_device, path, how, include_head):
    model = frozen(decoder(device=real_device, tie_word_embeddings=True), "nvfp4", include_head=include_head)
    model.model.rotary_emb.float()  # as from_pretrained leaves it
    gpuopt.save(model, path)
    with torch.device("meta") if how == "device" else pytest.importorskip("accelerate").init_empty_weights():
        fresh = type(model)(model.config).eval()
    gpuopt.load(fresh, path)
    assert {tensor.device.type for tensor in (*fresh.parameters(), *fresh.buffers())} == {"cpu"}
    assert (fresh.lm_head.weight is fresh.model.embed_tokens.weight) != include_head
    assert fresh.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert_same(fresh.to(real_device).state_dict(), model.state_dict())
    if how == "accelerate":  # whose buffers are real, and so were never rounded to bfloat16
        model.model.rotary_emb = fresh.model.rotary_emb
    assert_same(logits(fresh), logits(model))
    assert "lm_head.weight" not in safetensors.load_file(path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Llama", dict(rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=1e4))),
        ("Llama", dict(rope_parameters=dict(rope_type="yarn", factor=4.0, rope_theta=5e5))),
        ("Gemma", dict(rope_parameters=dict(rope_type="default", rope_theta=10.0))),
    ],
)
def test_a_model_on_the_meta_device_gets_the_buffers_of_its_own_configuration(path, family, changes):
    gpuopt.save(frozen(decoder(family, dtype=torch.float32), "mxfp8"), path)
    real = decoder(family, dtype=torch.float32, **changes)
    with torch.device("meta"):
        empty = type(real)(real.config).eval()
    state = torch.get_rng_state()
    for each in (real, empty):
        gpuopt.load(each, path)
    assert_same(dict(empty.named_buffers()), dict(real.named_buffers()))
    assert_same([logits(empty), torch.get_rng_state()], [logits(real), state])


def test_a_buffer_that_nothing_can_compute_comes_from_the_file_with_a_warning(path):
    model, empty = frozen(mlp(), "mxfp8"), mlp("meta")
    model.register_buffer("angles", torch.randn(3), persistent=False)
    empty.register_buffer("angles", torch.empty(3, device="meta"), persistent=False)
    gpuopt.save(model, path)
    with pytest.warns(UserWarning, match="angles get the saved model's values"):
        gpuopt.load(empty, path)
    assert_same(empty.angles, model.angles)


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_bit_linears_that_are_not_frozen_come_back(path, family):
    model, converted = make(family)[0], make(family)[0]
    for each in (model, converted):
        gpuopt.convert(each, "bitnet", include_head=True, fuse=False)
    frozen(model, "ternary", skip="*.1.mlp")
    for fresh in (scrambled(make(family)[0]), scrambled(converted)):
        assert_loads(model, fresh, path, logits)
    assert safetensors.safe_open(path, "pt").metadata()["gpuopt.version"] == "2"  # which an older release refuses
    gpuopt.convert(other := make(family)[0])
    with pytest.raises(ValueError, match="cannot become a BitLinear: already an MXLinear"):
        gpuopt.load(other, path)
    gpuopt.save(frozen(make(family)[0], "ternary", skip="*.1.mlp"), path)
    with pytest.raises(ValueError, match="is a BitLinear in the model, and not in the file"):
        gpuopt.load(converted, path)


@pytest.mark.skipif(os.name != "posix", reason="replaces no file that is open")
@pytest.mark.parametrize("moment", ["os.fstat", "safetensors.safe_open"])
def test_a_save_during_a_load(path, monkeypatch, moment):
    old, new, fresh = frozen(mlp(), "mxfp8"), frozen(mlp(), "mxfp4"), mlp()
    gpuopt.save(old, path)
    original = pkgutil.resolve_name(moment)

    def after_a_save(*args):
        monkeypatch.undo()
        gpuopt.save(new, path)
        return original(*args)

    monkeypatch.setattr(moment, after_a_save)
    for expected in (old, new):
        gpuopt.load(fresh, path)
        assert_same(fresh.state_dict(), expected.state_dict())


@pytest.mark.skipif(os.name != "posix", reason="links need privileges")
def test_a_symbolic_link_is_followed(path, tmp_path):
    (link := tmp_path / "latest").symlink_to(path.name)
    for _ in range(2):  # to no file, and then to one
        gpuopt.save(model := frozen(mlp(), "mxfp8"), link)
        gpuopt.load(fresh := mlp(), path)
        assert link.is_symlink()
        assert_same(fresh.state_dict(), model.state_dict())
    (loop := tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="levels of symbolic links"):
        gpuopt.save(model, loop)


def test_loading_where_meta_is_the_default_device(path):
    model = frozen(mlp(), "quip-2")
    gpuopt.save(model, path)
    with torch.device("meta"):
        fresh = mlp("meta")
        fresh[3].bias.requires_grad_(False)
        gpuopt.load(fresh, path)
    assert_same(fresh.state_dict(), model.state_dict())
    assert fresh[3].weight.requires_grad and not fresh[3].bias.requires_grad


def test_a_real_model_keeps_its_dtype_and_its_tensors(real_device, path):
    model, fresh = frozen(mlp(dtype=torch.bfloat16), "mxfp8"), mlp(real_device)
    gpuopt.save(model, path)
    bias = fresh[0].bias
    gpuopt.load(fresh, path)
    assert fresh[0].bias is bias and fresh[0].weight.dtype == torch.float32
    assert_same(fresh.state_dict(), model.to(real_device, torch.float32).state_dict())


def test_mixed_formats_into_a_frozen_model(path):
    model = frozen(frozen(mlp(), "quip-3", skip="2"), "mxfp4")
    fresh, x = frozen(mlp(), "mxfp4"), torch.randn(3, 21)
    address = fresh[2].codes.data_ptr()
    assert_loads(model, fresh, path, lambda model: model(x))
    assert (fresh[0].format, fresh[2].format, fresh[2].codes.data_ptr()) == ("quip-3", "mxfp4", address)


def test_a_loaded_model_does_not_depend_on_its_file(path):
    model, fresh = frozen(mlp(), "mxfp8"), mlp("meta")
    gpuopt.save(model, path)
    gpuopt.load(fresh, path)
    gpuopt.save(fresh, path)
    gpuopt.load(fresh, path)
    with path.open("rb+") as file:
        file.write(bytes(path.stat().st_size))
    assert_same(fresh.state_dict(), model.state_dict())


def test_shared_layers_and_overlapping_buffers(path):
    def build():
        layer, table = nn.Linear(8, 8), torch.randn(6, 4)
        model = nn.Sequential(layer, nn.Tanh(), layer)
        views = dict(table=table, turned=table.T, row=table[1], wide=torch.randn(1).expand(3), none=torch.empty(0, 2))
        for name, view in (views | dict(flag=torch.rand(()) < 2, column=torch.randn(1, 5)[:, 2])).items():
            model.register_buffer(name, view)
        return model

    fresh = build()
    assert_loads(frozen(build(), "ternary"), fresh, path, lambda model: model(torch.ones(8)))
    assert fresh[0] is fresh[2] and "2.codes" not in safetensors.load_file(path)


@pytest.mark.parametrize("family", ["GPT2", "T5", "Bert"])
def test_other_families(path, family):
    (model, batch), fresh = make(family), scrambled(make(family)[0])
    assert_loads(frozen(model, "mxfp4"), fresh, path, lambda model: model(**batch).logits)
    assert {layer._was_conv1d for layer in fresh.modules() if isinstance(layer, FrozenLinear)} == {family == "GPT2"}


@pytest.mark.parametrize("kind", [nn.Linear, gpuopt.BitLinear])
def test_a_frozen_bit_linear_still_rounds_its_tokens(path, kind):
    x, fresh = torch.randn(3, 16), kind(16, 8)
    assert_loads(frozen(gpuopt.BitLinear(16, 8), "ternary"), fresh, path, lambda layer: layer(x))
    assert fresh.rounds_tokens
    assert_loads(frozen(nn.Linear(16, 8), "ternary"), fresh, path, lambda layer: layer(x))
    assert not fresh.rounds_tokens


def test_converted_models(path):
    model, fresh = decoder(), scrambled(decoder())
    for each in (model, fresh):
        gpuopt.convert(each)
    assert_loads(frozen(model, "nvfp4", skip="*.o_proj"), fresh, path, logits)
    plain = scrambled(decoder())
    gpuopt.load(plain, path)
    gpuopt.revert(fresh)
    assert_same(logits(plain), logits(fresh))


def test_lora_on_a_frozen_base(path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(frozen(decoder(), "mxfp4"), config)
    assert_loads(model, scrambled(peft.get_peft_model(decoder(), config)), path, logits)


def test_wrappers_leave_no_trace(path):
    def wrapped(model):
        model[0], model[2] = torch.compile(model[0]), checkpoint_wrapper(model[2])
        return torch.compile(model)

    model, plain, inner = frozen(mlp(), "mxfp8"), mlp(), mlp()
    gpuopt.save(nn.DataParallel(wrapped(copy.deepcopy(model))), path)
    gpuopt.load(plain, path)
    gpuopt.load(wrapped(inner), path)
    assert_same(plain.state_dict(), model.state_dict())
    assert_same(list(inner.state_dict().values()), list(model.state_dict().values()))


def test_distributed_data_parallel(path, process_group):
    model, fresh, wrap = frozen(mlp(), "mxfp8"), frozen(mlp(), "mxfp8"), nn.parallel.DistributedDataParallel
    gpuopt.save(wrap(model), path)
    gpuopt.load(wrap(fresh), path)
    assert_same(fresh.state_dict(), model.state_dict())
    for unfrozen in (wrapper := wrap(mlp()), wrapper.module):
        with pytest.raises(ValueError, match="loaded before DistributedDataParallel"):
            gpuopt.load(unfrozen, path)
    with pytest.raises(ValueError, match="loaded before DistributedDataParallel"):
        gpuopt.load(wrap(frozen(mlp(), "mxfp4")), path)  # whose buffers would change, though DDP trains none of them
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    with pytest.raises(ValueError, match="must not be sharded"):
        gpuopt.save(pytest.importorskip("torch.distributed.fsdp").fully_shard(model, mesh=mesh), path)


def test_inference_mode(path):
    model, fresh, x = frozen(mlp(), "mxfp4").eval(), mlp("meta").eval(), torch.randn(2, 21, requires_grad=True)
    with torch.inference_mode():
        gpuopt.save(model, path)
        gpuopt.load(fresh, path)
        made_inside = mlp()
    assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (fresh, model)))
    gpuopt.load(made_inside, path)
    assert_same(made_inside.state_dict(), model.state_dict())


def test_an_encoder_calls_its_loaded_layers(path):
    model, fresh = (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval() for _ in range(2))
    x = torch.randn(1, 3, 16)
    with torch.no_grad():
        assert_loads(frozen(model, "ternary", include_head=True), fresh, path, lambda model: model(x))
    assert len(fresh._forward_pre_hooks) == 1


@pytest.mark.skipif(os.name != "posix", reason="has no such permissions")
def test_permissions_are_those_of_any_file(path, tmp_path):
    model = frozen(mlp(), "mxfp8")
    (tmp_path / "other").touch()
    gpuopt.save(model, path)
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode
    path.chmod(0o640)
    gpuopt.save(model, path)
    assert path.stat().st_mode & 0o777 == 0o640
