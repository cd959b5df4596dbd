"""A converted transformers Llama under DDP, FSDP2, and tensor and sequence parallelism, against one process."""

import copy
import gc

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers import LlamaConfig, LlamaForCausalLM

import gpuopt
from tests.distributed.world import assert_near, check, gradients, grid, share
from tests.models.families import fused_nodes
from tests.watch import saved_by

VOCABULARY = 8
# Sums in another order move a few values to the next FP8 code. A missing or doubled sum errs by half or more.
TOLERANCE = 0.05


def llama(mesh):
    sizes = dict(hidden_size=128, intermediate_size=192, num_attention_heads=4, num_key_value_heads=2)
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, use_cache=False, **sizes)
    return LlamaForCausalLM(config).to(mesh.device_type)


def converted(model, recipe="mxfp8-exact", **options):
    assert len(gpuopt.convert(model, recipe, **options).converted) == 14
    return model


def shard(model, mesh, **options):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def parallelize(model, mesh, sequence=False):
    between = Shard(1) if sequence else Replicate()
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: RowwiseParallel(output_layouts=between) for name in ("self_attn.o_proj", "mlp.down_proj")}
    if sequence:
        plan |= {name: SequenceParallel() for name in ("input_layernorm", "post_attention_layernorm")}
        plan["mlp"] = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        plan["self_attn"] = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between}, desired_input_kwarg_layouts={"hidden_states": Replicate()}
        )
        ends = {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
            "model.norm": SequenceParallel(),
            "lm_head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
        }
        parallelize_module(model, mesh, ends)
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def step(model, tokens):
    # The model would count positions by the embeddings, of which sequence parallelism leaves it only a part.
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    model(input_ids=tokens, labels=tokens, position_ids=positions).loss.backward()
    return list(gradients(model).values())


def problem(mesh):
    """A stock model, a batch, and the gradients of one converted process."""
    stock, tokens = llama(mesh), torch.randint(VOCABULARY, (2, 64), device=mesh.device_type)
    return (lambda: copy.deepcopy(stock)), tokens, step(converted(copy.deepcopy(stock)), tokens)


@check
def llama_under_ddp(mesh):
    stock, tokens, expected = problem(mesh)
    for options in ({}, {"checkpoint": True, "fused_loss": True}):
        model = nn.parallel.DistributedDataParallel(converted(stock(), **options))
        for _ in range(2):
            model.zero_grad()
            assert_near(step(model, share(tokens, mesh)), expected, TOLERANCE, options)


@check
def llama_under_fsdp(mesh):
    stock, tokens, expected = problem(mesh)
    for label, model in {
        "converted first": shard(converted(stock()), mesh),
        "sharded first": converted(shard(stock(), mesh)),
        "checkpointed": shard(converted(stock(), checkpoint=True, fused_loss=True), mesh),
        "sharded, then checkpointed": converted(shard(stock(), mesh), checkpoint=True, fused_loss=True),
    }.items():
        assert_near(step(model, share(tokens, mesh)), expected, TOLERANCE, label)


@check
def llama_under_tensor_and_sequence_parallelism(mesh):
    stock, tokens, expected = problem(mesh)
    both = grid(mesh, 1, mesh.size())
    for sequence in (False, True):
        for label, model in {
            "converted first": parallelize(converted(stock()), mesh, sequence),
            "parallelized first": converted(parallelize(stock(), mesh, sequence)),
            "2-D": shard(parallelize(converted(stock(), checkpoint=True), both["tensor"], sequence), both["data"]),
        }.items():
            assert_near(step(model, tokens), expected, TOLERANCE, f"{label}, {sequence=}")


def weight_sized_bytes_after_each_block(model, mesh, nodes, **options):
    """The live storage, made during a forward, that could hold the smallest weight at one byte an element.

    With four tokens, every activation is smaller. FSDP's flat buffer, which it keeps until the next all-gather has
    begun, is left out. The forward must make this many fused `nodes`.
    """
    layers = shard(model, mesh, **options).model.layers
    smallest = layers[0].self_attn.k_proj.weight.numel()
    flat_buffer = sum(parameter.numel() * parameter.itemsize for parameter in layers[0].parameters())
    found, logits = [], []

    def measure(*_):
        tensors = (value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter))
        sizes = {storage.data_ptr(): storage.nbytes() for storage in map(torch.Tensor.untyped_storage, tensors)}
        new = [size for address, size in sizes.items() if address not in shards]
        found.append(sum(size for size in new if size >= smallest and size != flat_buffer))

    shards = {parameter.to_local().untyped_storage().data_ptr() for parameter in model.parameters()}
    for layer in layers:
        layer.register_forward_hook(measure)  # after FSDP's own
    gc.freeze()  # hides every older object from `get_objects`
    try:
        # Saving through a hook shows the collector what only autograd holds.
        saved_by(lambda: logits.append(model(input_ids=torch.arange(4, device=mesh.device_type)[None]).logits))
    finally:
        gc.unfreeze()
    assert fused_nodes(logits[0]) == nodes
    return found


@check
def under_fsdp_no_weight_or_copy_outlives_its_block(mesh):
    """Each of two controls keeps one of those: the quantized copies, or the gathered float32 weights."""
    keeping = gpuopt.Recipe(folded=False, requantize_weight=False)
    elements = sum(weight.numel() for weight in llama(mesh).model.layers[0].parameters() if weight.dim() == 2)
    for fuse, nodes in ((True, 4), (False, 0)):

        def kept(recipe="mxfp8-exact", fuse=fuse, nodes=nodes, **options):
            return weight_sized_bytes_after_each_block(
                converted(llama(mesh), recipe, fuse=fuse), mesh, nodes, **options
            )

        kept()  # a first call may allocate what later ones share
        assert kept() == [0, 0]
        assert kept(keeping) == [elements, 2 * elements]
        assert kept(reshard_after_forward=False) == [4 * elements, 8 * elements]
