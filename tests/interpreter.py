"""Adjustments to Triton's interpreter."""

import dataclasses
import inspect
from types import SimpleNamespace

import ml_dtypes
import numpy as np


def correct_low_precision():
    """Convert and multiply bfloat16 and FP8 as the hardware does, and supply `dot_scaled`, exp and inline PTX."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    types = {
        tl.bfloat16: ml_dtypes.bfloat16,
        tl.float8e4nv: ml_dtypes.float8_e4m3fn,
        tl.float8e5: ml_dtypes.float8_e5m2,
        tl.float16: np.float16,
        tl.float32: np.float32,
    }

    def widen(data, dtype):
        return np.asarray(data).view(types[dtype]).astype(np.float32)

    def convert(data, source, target, rounding_mode):
        values = widen(data, source)
        return _to_fp8(values, types[target]) if target.is_fp8() else values.astype(types[target])

    def dot(self, a, b, total, *precision):
        if a.dtype.scalar == tl.int8:
            return interpreter.TensorHandle(a.data.astype(np.int32) @ b.data.astype(np.int32) + total.data, tl.int32)
        product = widen(a.data, a.dtype.scalar) @ widen(b.data, b.dtype.scalar)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    def scaled(codes, dtype, scale):
        """The values of [lines, codes], where uint8 is packed FP4 and a uint8 scale is E8M0."""
        if dtype == tl.uint8:
            nibbles = np.stack((codes & 15, codes >> 4), -1).reshape(len(codes), -1)
            values = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        else:
            values = widen(codes, dtype)
        factors = scale.data.view(types.get(scale.dtype.scalar, ml_dtypes.float8_e8m0fnu)).astype(np.float32)
        return values * factors.repeat(values.shape[1] // factors.shape[1], 1)

    def dot_scaled(self, a, a_scale, a_format, b, b_scale, b_format, *rest):
        product = scaled(a.data, a.dtype.scalar, a_scale) @ scaled(b.data.T, b.dtype.scalar, b_scale).T
        return interpreter.TensorHandle(product + rest[-1].data, tl.float32)

    def masked_load(self, pointers, mask, *rest, load=interpreter.InterpreterBuilder.create_masked_load, **named):
        """Triton 3.9 spreads a scalar mask in the dtype of what was compared. In 3.6 a mask may be a bare array."""
        return load(self, pointers, interpreter.TensorHandle(np.asarray(mask.data, bool), tl.int1), *rest, **named)

    def reduce(self, inputs, apply=interpreter.ReduceOps.apply_impl):
        """A function that the interpreter does not know is called once for each element."""
        return self.min_max(inputs[0], np.max) if self.combine_fn.fn.__name__ == "larger" else apply(self, inputs)

    interpreter.ReduceOps.apply_impl = reduce
    interpreter.InterpreterBuilder.create_masked_load = masked_load
    interpreter.InterpreterBuilder.create_dot_scaled = dot_scaled
    libdevice.exp = lambda x: tl.exp(x)
    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.InterpreterBuilder.create_inline_asm = _inline_ptx


def _from_bfloat16(bits):
    return bits.astype(np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)


def _to_bfloat16(values):
    return np.where(np.isnan(values), 0x7FFF, values.astype(ml_dtypes.bfloat16).view(np.uint16)).astype(np.uint32)


def _fma_with_both_halves(x, b, c):
    low, high = (_to_bfloat16(_from_bfloat16(x) * _from_bfloat16(b >> n) + _from_bfloat16(c >> n)) for n in (0, 16))
    return [(low | (high << 16)).view(np.float32)]


def _fma_pairs(a, b, c):
    """The float64 sum is exact for the library's operands, so it is rounded once."""
    halves = [[_from_bfloat16(x >> n).astype(np.float64) for x in (a, b, c)] for n in (0, 16)]
    low, high = (_to_bfloat16(x * y + z) for x, y, z in halves)
    return [low | (high << 16)]


def _prmt(a, b, selector):
    result, both = 0, (b.astype(np.uint64) << 32) | a
    for place in range(4):
        nibble = (selector >> 4 * place) & 15
        byte = (both >> 8 * (nibble & 7)) & 255
        result |= np.where(nibble < 8, byte, (byte >> 7) * 255) << 8 * place
    return [result]


def _dp2a(a, b, c):
    return [c + (a & 0xFFFF) * (b & 0xFF) + ((a >> 16) & 0xFFFF) * ((b >> 8) & 0xFF)]


def _load_words(addresses, count):
    from triton._C.libtriton import interpreter

    assert not (addresses % (4 * count)).any(), "misaligned"
    present, zeros = np.ones(addresses.shape, bool), np.zeros(addresses.shape, np.uint32)
    return [interpreter.load(addresses + 4 * word, present, zeros, zeros.dtype) for word in range(count)]


def _to_fp8(values, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.where(np.isnan(values), np.uint8(0x7F), np.clip(values, -largest, largest).astype(dtype).view(np.uint8))


def _word_of(dtype):
    """The operands are the first value, the third, the second and the fourth."""
    return lambda *values: [
        sum(_to_fp8(x, dtype).astype(np.uint32) << n for x, n in zip(values, (0, 16, 8, 24), strict=True))
    ]


# The outputs of each piece of inline PTX in the library, by the instruction that marks it.
_PTX = {
    "mov.b32 $0, $1;": lambda value: [value],
    "mov.b64": lambda value, _: [value],
    "e4m3x2.f32 low": _word_of(ml_dtypes.float8_e4m3fn),
    "e5m2x2.f32 low": _word_of(ml_dtypes.float8_e5m2),
    "abs.f32": lambda x: [np.abs(x)],
    "min.s32": lambda a, b, c: [np.minimum(np.minimum(a, b), c)],
    "max.NaN.xorsign.abs.bf16x2": lambda a, b: [np.maximum(a & 0x7FFF, b & 0x7FFF) | ((a ^ b) & 0x8000)],
    "fma.rn.bf16x2 t": _fma_with_both_halves,
    "fma.rn.bf16x2 $0": _fma_pairs,
    "prmt.b32 $0": _prmt,
    "128B.v4.b32": lambda addresses: _load_words(addresses, 4),
    "128B.v2.b32": lambda addresses: _load_words(addresses, 2),
    "cvt.rn.bf16x2.f32 $0": lambda high: [_to_bfloat16(high) << 16],
    "cvt.rn.bf16x2.f32 t": lambda low, high: [_to_bfloat16(low), _to_bfloat16(high)],
    "cvt.pack.sat.s4.s32.b32": lambda a, b, c: [(c << 8) | ((a.clip(-8, 7) & 15) << 4) | (b.clip(-8, 7) & 15)],
    "dp2a.lo.u32.u32": _dp2a,
    "dp2a.hi.u32.u32": lambda a, b, c: _dp2a(a, b >> 16, c),
}


def _inline_ptx(self, text, constraints, operands, types, *options):
    from triton.runtime.interpreter import TensorHandle, _get_np_dtype

    (function,) = (function for name, function in _PTX.items() if name in text)
    outputs = zip(function(*(operand.data for operand in operands)), types, strict=True)
    results = [TensorHandle(data.astype(_get_np_dtype(type.scalar)), type.scalar) for data, type in outputs]
    return SimpleNamespace(get_result=results.__getitem__)


def skip_idle_work():
    """Drop work that changes no result and takes much of a kernel's time.

    The interpreter patches `triton.language` at every call of a helper, though the patches last until the launch ends.
    It also repeats integer arithmetic in 64 bits, for an overflow assertion that it never evaluates.
    """
    from triton.runtime import interpreter

    patch, restore, scopes = interpreter._patch_lang, interpreter._LangPatchScope.restore, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    interpreter._patch_lang = patch_once
    interpreter._LangPatchScope.restore = lambda scope: scopes.clear() or restore(scope)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def remember_types():
    """Build each type and shape once. The interpreter builds them for every value, at more cost than the value."""
    import triton.language as tl
    from triton.runtime import interpreter

    make_block, make_tensor, find_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, dtypes, builtins = {}, {}, {}, {}

    def block(self, element_ty, shape):
        key = (element_ty.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)])
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = vars(self)
        self.__dict__ = blocks[key]

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self)
        self.__dict__ = {**tensors[type.name], "handle": handle}

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    def patch_builtins(owner, builder, scope):
        if owner not in builtins:
            builtins[owner] = [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]
        for name in builtins[owner]:
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, builder, scope)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    interpreter._get_np_dtype, interpreter._patch_builtin = numpy_dtype, patch_builtins


def remember_promotions():
    """Check each pair of operand types once. Most pairs need no conversion, or only one of a constant."""
    import triton.language as tl
    from triton.runtime import interpreter

    known = {}

    def kind(operand):
        return operand.type.name if type(operand) is tl.tensor else (type(operand), repr(operand))

    class Semantic(interpreter.TritonSemantic):
        def binary_op_type_checking_impl(self, a, b, *options, **named):
            key = (kind(a), kind(b), *options, *named.items())
            if constants := known.get(key):
                return a if constants[0] is None else constants[0], b if constants[1] is None else constants[1]
            results = super().binary_op_type_checking_impl(a, b, *options, **named)
            pairs = list(zip((a, b), results, strict=True))
            if all(new is old or type(old) is not tl.tensor for old, new in pairs):
                known[key] = [None if new is old else new for old, new in pairs]
            return results

    interpreter.TritonSemantic, interpreter.interpreter_semantic = Semantic, Semantic(interpreter.interpreter_builder)
