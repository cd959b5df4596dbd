"""A tensor that is computed whenever it is read, and refuses the writes that would be lost."""

from collections.abc import Callable
from typing import Any

import torch

from gpuopt.runtime.compat import tree_leaves, tree_map_only, without_subclass_functions

Tensor = torch.Tensor
REFUSAL = (
    "a frozen weight cannot be changed, trained or replaced. Keep LoRA adapters beside it, or merge them into the "
    "unfrozen model and freeze that. dequantize() gives a copy that can be written"
)


class ReadOnly(Tensor):
    """It has the sizes and dtype of `like`, and no memory. Views of it are read-only too."""

    _compute: Callable[[], Tensor]

    def __new__(cls, like: Tensor, device: torch.device, compute: Callable[[], Tensor]) -> "ReadOnly":
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        self._compute = compute
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Catches the writes, and the reads of memory, that never reach the dispatcher."""
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__set__" or name == "requires_grad_":
            wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            if wanted is not False and wanted is not None and isinstance(args[0], cls):
                raise RuntimeError(REFUSAL)
        if name in ("tolist", "numpy", "__array__", "__reduce_ex__", "__deepcopy__", "__repr__"):
            return func(args[0]._compute(), *args[1:], **kwargs)
        with without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        if any(isinstance(value, cls) for value in tree_leaves(written)):
            raise RuntimeError(REFUSAL)
        if func is torch.ops.aten.detach.default:
            return cls(args[0], args[0].device, args[0]._compute)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor._compute(), (args, kwargs))
        result = func(*args, **kwargs)
        if not func.is_view:
            return result
        # Under inference mode, `to` and `reshape` arrive whole. What they give may be a view, so it counts as one.
        return tree_map_only(Tensor, lambda view: cls(view, view.device, lambda: view), result)
