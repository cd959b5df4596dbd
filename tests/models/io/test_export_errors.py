"""An export that is refused, or that fails part way, leaves the disk as it was."""

import os
import sys

import pytest
import torch

import gpuopt
from tests.models.families import make
from tests.models.io.checkpoints import built, contents, decoder, frozen, no_room

transformers = pytest.importorskip("transformers")
LLAMA4 = dict(intermediate_size_mlp=64, num_local_experts=2, head_dim=16)


@pytest.fixture
def earlier(tmp_path):
    """An unquantized checkpoint in shards, and a file of the user's."""
    decoder().save_pretrained(tmp_path / "earlier", max_shard_size=60_000)
    (tmp_path / "earlier" / "notes.txt").write_text("kept")
    return tmp_path / "earlier"


def twice(first, second, skip):
    return frozen(frozen(decoder(), first, skip=skip), second)


def partly_frozen_bitnet():
    model = decoder()
    gpuopt.convert(model, "bitnet")
    return frozen(model, "ternary", skip="*.mlp")


def shared():
    model = decoder()
    model.model.layers[0].mlp.up_proj = model.model.layers[0].mlp.gate_proj
    return frozen(model, "mxfp8")


def offloaded():
    model = frozen(decoder(), "mxfp8")
    model.model.norm.to("meta")
    return model


def with_adapters():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(frozen(decoder(), "mxfp8"), peft.LoraConfig(r=2, target_modules=["q_proj"]))


def t5():
    return make("T5", d_model=64, d_ff=96, num_heads=4, num_layers=1)[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (decoder, "model must be frozen"),
        (lambda: frozen(decoder(), "quip-2", skip="*.mlp"), "use gpuopt.save.\n.*quip-2 has none"),
        (lambda: frozen(make("GPT2")[0], "mxfp8"), "not Conv1D: .*c_attn"),
        (lambda: frozen(decoder(intermediate_size=48), "mxfp4"), "multiple of 32, and it is 48: .*down_proj"),
        (lambda: frozen(decoder(intermediate_size=50), "ternary"), "multiple of 4, and it is 50: .*gate_proj"),
        (lambda: twice("ternary", "mxfp8", "*.mlp"), "must not mix ternary"),
        (lambda: twice("nvfp4", "nvfp4", "*.k_proj"), "one NVFP4 scale for .*q_proj.* Freeze them in one call"),
        (partly_frozen_bitnet, "a BitLinear would be read as a plain Linear"),
        (shared, "cannot share a frozen layer"),
        (offloaded, "on the meta device; got model.norm.weight"),
        (with_adapters, "no PEFT adapters"),
        (lambda: frozen(t5(), "mxfp8", include_head=True), "must leave lm_head unfrozen"),
        (
            lambda: frozen(t5(), "ternary", include="*.wo"),
            "wo.* unfrozen, since the BitNet loader keeps them in float32",
        ),
        (lambda: frozen(built("Llama4ForCausalLM", **LLAMA4), "nvfp4"), "no Llama 4 experts"),
        (lambda: frozen(built("NomicBertForMaskedLM"), "mxfp8"), "transformers rearranges the weights of .*q_proj"),
    ],
)
def test_models_that_are_refused(tmp_path, build, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        gpuopt.export(model, tmp_path / "new")
    assert not contents(tmp_path)


def test_bad_arguments(earlier):
    (earlier / "model.safetensors").mkdir()
    model, before = frozen(decoder(), "mxfp8"), contents(earlier.parent)
    for subject, directory, error, message in [
        (frozen(torch.nn.Linear(32, 4), "mxfp8"), earlier, TypeError, "must be a PreTrainedModel"),
        (model, None, TypeError, "directory must be a str or an os.PathLike"),
        (model, "", ValueError, "directory must not be empty"),
        (model, earlier / "notes.txt", NotADirectoryError, "directory must be a folder"),
        (model, earlier / "notes.txt" / "new", NotADirectoryError, "directory must be a folder"),
        (model, earlier, IsADirectoryError, "no folder called model.safetensors"),
    ]:
        with pytest.raises(error, match=message):
            gpuopt.export(subject, directory)
    assert contents(earlier.parent) == before


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("mxfp8", dict(tokenizer="gpt2"), TypeError, "tokenizer must be a tokenizer or a processor .* got str"),
        ("mxfp8", dict(tokenizer=transformers.LlamaConfig()), TypeError, "or a processor .* got LlamaConfig"),
        ("mxfp8", dict(fp8_activations="no"), TypeError, "fp8_activations must be True or False"),
        ("nvfp4", dict(fp8_activations=True), ValueError, r"unless a layer is in mxfp8 or .* for \['nvfp4'\]"),
        ("fp8-block", dict(fp8_activations=True), ValueError, "multiple of 128 features; .*q_proj has 64"),
    ],
)
def test_bad_options(tmp_path, format, options, error, message):
    with pytest.raises(error, match=message):
        gpuopt.export(frozen(decoder(), format), tmp_path, **options)
    assert not contents(tmp_path)


def test_a_write_that_the_system_refuses_is_an_os_error(earlier):
    model, before = frozen(decoder(vocab_size=2**15), "mxfp8"), contents(earlier)
    with pytest.raises(OSError, match="File too large"), no_room(2**22):
        gpuopt.export(model, earlier)
    assert contents(earlier) == before


def test_a_folder_with_a_stale_name_is_not_removed(tmp_path):
    (tmp_path / "model-00001-of-00002.safetensors" / "kept").mkdir(parents=True)
    before = contents(tmp_path)
    with pytest.raises(IsADirectoryError, match="no folder called model-00001"):
        gpuopt.export(frozen(decoder(), "mxfp8"), tmp_path)
    assert contents(tmp_path) == before


def test_an_older_transformers(tmp_path, monkeypatch):
    model = frozen(decoder(), "mxfp8")
    del model.all_tied_weights_keys
    monkeypatch.setitem(sys.modules, "transformers.core_model_loading", None)
    with pytest.raises(ImportError, match="needs transformers 5"):
        gpuopt.export(model, tmp_path)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("step", ["write", "fsync", "replace"])
def test_a_failure_leaves_nothing(earlier, monkeypatch, step, error):
    def fail(*args, **kwargs):
        if step == "write":
            with open(args[1], "wb") as file:
                file.write(b"half")
        raise error("disk full")

    model, before = frozen(decoder(), "mxfp8"), contents(earlier.parent)
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file" if step == "write" else f"os.{step}", fail)
    for directory in (earlier, earlier.parent / "new" / "folder"):
        with pytest.raises(error, match="disk full"):
            gpuopt.export(model, directory)
        assert contents(earlier.parent) == before


def test_an_interrupt_after_each_move(earlier, monkeypatch):
    model, before, replace = frozen(decoder(), "mxfp8"), contents(earlier), os.replace
    moves = len(before) - 1 + 3  # all but the notes leave, and the weights and two configs arrive
    has_config = []

    def interrupted(*paths):
        replace(*paths)
        has_config.append((earlier / "config.json").exists())
        if len(has_config) == last:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    for last in range(1, moves + 1):
        has_config.clear()
        with pytest.raises(KeyboardInterrupt):
            gpuopt.export(model, earlier)
        assert contents(earlier) == before
        # Had the process been killed instead, no loader would have taken a mixture for a checkpoint.
        assert has_config[:last] == [count == moves for count in range(1, last + 1)]


def test_earlier_files_that_cannot_be_put_back_are_kept(earlier, monkeypatch):
    model, config = frozen(decoder(), "mxfp8"), (earlier / "config.json").read_bytes()
    once = [os.replace]

    def failing(*paths):
        if not once:
            raise OSError("read-only file system")
        once.pop()(*paths)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(OSError, match=r"they are in .*gpuopt-earlier-"):
        gpuopt.export(model, earlier)
    assert [path.read_bytes() for path in earlier.glob("gpuopt-earlier-*/config.json")] == [config]
