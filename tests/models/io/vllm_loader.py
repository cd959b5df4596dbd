"""vLLM's own model classes and loader, on a CPU, from its wheel on PyPI.

Its checks of the hardware and its choice of kernels are left out, so nothing can be multiplied.
"""

import os
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest import mock

import pytest
import torch

_LAYERS = "vllm.model_executor.layers.quantization"
_CHOOSERS = {
    "compressed_tensors.schemes.compressed_tensors_w4a4_mxfp4": "init_mxfp4_linear_kernel",
    "compressed_tensors.schemes.compressed_tensors_w4a4_nvfp4": "init_nvfp4_linear_kernel",
    "compressed_tensors.schemes.compressed_tensors_w8a16_fp8": "init_wfp8_a16_linear_kernel",
    "compressed_tensors.schemes.compressed_tensors_w8a8_fp8": "init_fp8_linear_kernel",
    "compressed_tensors.schemes.compressed_tensors_w8a8_mxfp8": "init_mxfp8_linear_kernel",
    "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4": "select_nvfp4_moe_backend",
    "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8": "select_fp8_moe_backend",
    "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_mxfp8": "select_mxfp8_moe_backend",
    "mxfp4": "select_mxfp4_moe_backend",
}
_UNSTORED = ("input_global_scale", ".q_scale", ".k_scale", ".v_scale", "prob_scale", "zero_point")  # of activations


@contextmanager
def without_kernels():
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1"))
        pytest.importorskip("vllm")
        platform = type(import_module("vllm.platforms").current_platform)
        stack.enter_context(mock.patch.object(platform, "check_and_update_config"))
        for module, name in _CHOOSERS.items():
            chosen = (mock.Mock(), mock.Mock()) if name.startswith("select") else mock.Mock()
            stack.enter_context(mock.patch.object(import_module(f"{_LAYERS}.{module}"), name, return_value=chosen))
        config = import_module(f"{_LAYERS}.compressed_tensors.compressed_tensors").CompressedTensorsConfig
        stack.enter_context(mock.patch.object(config, "_check_scheme_supported", return_value=True))
        yield


def load(directory):
    """Raises if a tensor of the checkpoint has no place in vLLM's model, or a parameter of that gets none."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    options = dict(skip_tokenizer_init=True, enforce_eager=True, max_model_len=16, distributed_executor_backend="uni")
    config = EngineArgs(str(directory), language_model_only=True, **options).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        distributed.init_distributed_environment(1, 0, f"file://{directory}/group", 0, "gloo")
        try:
            distributed.initialize_model_parallel()
            model = initialize_model(config)
            loaded = model.load_weights(
                get_model_loader(config.load_config).get_all_weights(config.model_config, model)
            )
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled = {id(parameters.get(name)) for name in loaded}
    empty = [name for name, it in parameters.items() if id(it) not in filled and not name.endswith(_UNSTORED)]
    assert not empty, empty
    return model
