"""Every private name of PyTorch and Triton that gpuopt uses.

A release that lacks one still imports. The name then has a substitute, or raises when it is used.
"""

import functools
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad

HAS_TRITON = importlib.util.find_spec("triton") is not None
# Gluon is experimental and the launcher private, so they are used only on the releases that they are tested with.
_KNOWN_TRITON = ((3, 6), (3, 9))
_substituted: list[str] = []
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _private(path: str, substitute: Any = None, quiet: bool = False) -> Any:
    """`quiet` is for a name that the oldest supported release lacks."""

    def missing(*_: Any, **__: Any) -> Any:
        raise RuntimeError(f"gpuopt needs {path.replace(':', '.')}, which torch {torch.__version__} does not have")

    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        if substitute is None:
            return missing
        if not quiet:
            _substituted.append(path.replace(":", "."))
        return substitute


# What torch.compile's own code allocates with. It skips the dispatcher, and so most of the host time of `new_empty`.
empty_on_gpu = _private(
    "torch:_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
current_gpu, _current_stream = torch.cuda.current_device, lambda index: torch.cuda.current_stream(index).cuda_stream
if torch.backends.cuda.is_built():
    current_gpu = _private("torch:_C._cuda_getDevice", current_gpu)
    _current_stream = _private("torch:_C._cuda_getCurrentRawStream", _current_stream)

# `torch.compiler.disable` would import Dynamo and DTensor along with gpuopt. This waits for the first call.
disable_dynamo = _private("torch:_disable_dynamo", torch.compiler.disable)
# If modes cannot be counted, every call goes through the dispatcher.
dispatch_modes = _private("torch:_C._len_torch_dispatch_stack", lambda: 1)
function_modes = _private("torch:_C._len_torch_function_stack", lambda: 1)
pre_dispatch_modes = _private("torch._ops:_len_torch_dispatch_stack_pre_dispatch", lambda: 1)
is_zero_tensor = _private("torch:Tensor._is_zerotensor", lambda tensor: True)
is_tracing = _private("torch:_C._is_tracing", lambda: torch.jit.is_tracing())

graph_task_id = _private("torch:_C._current_graph_task_id")
are_transforms_active = _private("torch:_C._are_functorch_transforms_active")
is_batched = _private("torch:_C._functorch.is_legacy_batchedtensor")
has_kernel_for = _private("torch:_C._dispatch_has_kernel_for_dispatch_key", lambda op, key: False)
without_subclass_functions = _private("torch:_C.DisableTorchFunctionSubclass")
without_modes = _private("torch.utils._python_dispatch:_disable_current_modes")
is_wrapper_subclass = _private("torch.utils._python_dispatch:is_traceable_wrapper_subclass")
make_wrapper = _private("torch:Tensor._make_wrapper_subclass")
DispatchMode = _private("torch.utils._python_dispatch:TorchDispatchMode", object)
assert_on_device = _private("torch:_assert_async")
tree_leaves = _private("torch.utils._pytree:tree_leaves")
tree_map = _private("torch.utils._pytree:tree_map")
tree_map_only = _private("torch.utils._pytree:tree_map_only")
FakeTensor = _private("torch._subclasses:FakeTensor")


def _copying(name: str) -> Callable[..., Any]:
    return lambda *arguments, out: out.copy_(_private(f"torch:ops.aten.{name}")(*arguments))


# The ops behind `F.scaled_mm` and `F.scaled_grouped_mm`, which unlike those write where they are told.
scaled_mm = _private("torch:ops.aten._scaled_mm_v2.out", _copying("_scaled_mm_v2"))
scaled_grouped_mm = _private("torch:ops.aten._scaled_grouped_mm_v2.out", _copying("_scaled_grouped_mm_v2"), quiet=True)


def is_in_forward_ad() -> bool:
    return getattr(forward_ad, "_current_level", -1) >= 0


_is_forward_grad_enabled = _private("torch:_C._is_fwd_grad_enabled", lambda: True)


_top_saved_tensors_hooks = _private("torch:_C._autograd._top_saved_tensors_default_hooks", lambda _: None)
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def saved_tensors_hooks() -> Any:
    """The pair that is in force, as in a checkpoint, or None."""
    return None if _is_dynamo_compiling() else _top_saved_tensors_hooks(True)


def is_in_function() -> bool:
    """Whether this is an `autograd.Function`'s forward, which unlike `no_grad` turns both kinds of gradient off."""
    return not (torch.is_grad_enabled() or _is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def run_when_traced(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_when_traced
def compiles_a_subgraph() -> bool:
    """Whether the compiler is inside a checkpoint or the like, where it lets no mode be entered. If unknown, True."""
    try:
        tracing = importlib.import_module("torch._dynamo.symbolic_convert").InstructionTranslator.current_tx()
        return tracing.output.current_tracer.parent is not None
    except AttributeError:
        return True


def is_inspected_by_compiler() -> bool:
    """In `__torch_function__`: whether the compiler is looking at a tensor that has crossed a graph break."""
    if _is_dynamo_compiling():
        return False
    return sys._getframe(2).f_globals.get("__name__", "").startswith(("torch._dynamo.", "torch._subclasses."))


@run_when_traced
def is_exporting() -> bool:
    """Where the Dynamo of torch 2.11 traces PyTorch's own, it gives True for every compilation."""
    return torch.compiler.is_exporting()


def replace_call(module: nn.Module, call: Callable[..., Any]) -> None:
    """Have calls of the module run this in place of its hooks and its forward."""
    vars(module).update(_call_impl=call, _compiled_call_impl=None)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs a hook, its own or a global one, or a compiled form of it."""
    everywhere = nn.modules.module
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_backward_pre_hooks
        or everywhere._global_backward_hooks
        or module._compiled_call_impl is not None
    )


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without any Python wrapper, which only serves the transforms that callers have refused."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


@functools.cache
def triton_release() -> tuple[int, int]:
    """The major and minor version of Triton, which must be installed."""
    major, minor = importlib.import_module("triton").__version__.split(".")[:2]
    return int(major), int(minor)


def is_known_triton() -> bool:
    return _KNOWN_TRITON[0] <= triton_release() <= _KNOWN_TRITON[1]


def slowdowns() -> tuple[str, ...]:
    """What the installed releases cost in speed on a GPU, a sentence each."""
    if torch.version.hip is not None:
        return ("gpuopt has no kernels for ROCm, so every op runs as its PyTorch reference, and nothing is faster",)
    found = [f"torch {torch.__version__} has no {name}, so a cruder substitute is used" for name in _substituted]
    if HAS_TRITON and not is_known_triton():
        this, first, last = ("{}.{}".format(*release) for release in (triton_release(), *_KNOWN_TRITON))
        found.append(
            f"Triton {this} is not one that gpuopt knows ({first} to {last}), so launches take several times the host "
            "time, and Hopper's own matmuls and attention are not used"
        )
    return tuple(found)


def direct_gpu(device: torch.device) -> int | None:
    """The device's index, if kernels can be launched on it directly."""
    return device.index if device.type == "cuda" and is_known_triton() else None


@functools.cache
def _triton_settings() -> Any:
    return importlib.import_module("triton.knobs").runtime


def direct_stream(gpu: int) -> int | None:
    """The stream for a direct launch on this GPU. None if it is not the current one, or a profiler has a hook."""
    hook = _triton_settings().launch_enter_hook
    return None if getattr(hook, "calls", hook) or current_gpu() != gpu else _current_stream(gpu)


def _triton_utils() -> Any:
    return importlib.import_module("triton.runtime").driver.active.utils


@functools.lru_cache(16384)
def _tensor_map(address: int, encoding: tuple[Any, ...]) -> Any:
    """The allocator gives each step the addresses of the one before, so few are ever encoded."""
    torch.cuda.set_device(current_gpu())  # encoding needs a context, which a thread lacks until it calls the runtime
    utils = _triton_utils()
    fill = utils.fill_tma_descriptor if triton_release() < (3, 7) else utils.fill_tma_descriptor_tiled
    return fill(address, *encoding)


def _encoding(descriptor: Any, metadata: dict[str, Any]) -> tuple[Any, ...]:
    element = importlib.import_module("triton.backends.nvidia.driver").TMA_DTYPE_DEVICE_TO_HOST[metadata["elem_type"]]
    tile, zero_fill = tuple(metadata["block_size"]), 0
    return metadata["swizzle"], metadata["elem_size"], element, tile, descriptor.shape, descriptor.strides, zero_fill


DirectLaunch = Callable[[int, Sequence[Any]], None]  # takes the stream, and an address in place of each tensor


def direct_launcher(compiled: Any) -> Callable[[int, Sequence[Any], Sequence[Any]], DirectLaunch] | None:
    """What binds a compiled kernel to a grid, descriptors and scalars, to launch without Triton's argument binding.

    None for a kernel that needs scratch memory, or that is instrumented.
    """
    run = compiled.run
    if run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return None
    head: tuple[Any, ...] = (compiled.function, run.launch_cooperative_grid, run.launch_pdl)
    metadata = compiled.metadata.tensordesc_meta or ()
    constants = [None for parameter in compiled.src.fn.params if parameter.is_constexpr]
    scratch, hooks, spread = (None, None), (None, None, None), triton_release() < (3, 7)
    if spread:  # each kernel has a launcher of its own
        launch = inspect.getclosurevars(run.launch).nonlocals["launcher"] if metadata else run.launch
        head += (*scratch, compiled.packed_metadata, *hooks)
    else:
        launch = _triton_utils().launch
        head += (compiled.packed_metadata, *hooks, *scratch, run.arg_annotations, run.kernel_signature)

    def bind(programs: int, descriptors: Sequence[Any], scalars: Sequence[Any]) -> DirectLaunch:
        described = [(place, descriptor) for place, descriptor in enumerate(descriptors) if descriptor is not None]
        maps = [
            (place, _encoding(descriptor, encoded), descriptor.shape + descriptor.strides)
            for (place, descriptor), encoded in zip(described, metadata, strict=True)
        ][::-1]

        # From Triton 3.9 a kernel is unloaded once it is collected, and a second thread can drop it from the cache.
        def direct(stream: int, addresses: Sequence[Any], kept_loaded: Any = compiled) -> None:
            arguments = [*addresses, *scalars, *constants]
            for place, encoding, sizes in maps:
                arguments[place : place + 1] = _tensor_map(arguments[place], encoding), *sizes
            if spread:
                launch(programs, 1, 1, stream, *head, *arguments)
            else:
                launch(programs, 1, 1, stream, *head, arguments)

        return direct

    return bind
