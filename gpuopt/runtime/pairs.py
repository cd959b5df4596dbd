"""bfloat16 values held two to an int32, as Gluon device functions. An instruction then serves both."""

from gpuopt.runtime.gluon import gl, jit


@jit
def _word(PTX: gl.constexpr, a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(PTX, "=r,r,r", [a, b], gl.int32, is_pure=True, pack=1)


@jit
def pack(values: gl.tensor) -> gl.tensor:
    """Round float32 values, and pair the neighbours along the last axis."""
    low, high = values.reshape(values.shape[:-1] + [values.shape[-1] // 2, 2]).split()
    return _word("cvt.rn.bf16x2.f32 $0, $2, $1;", low, high)


@jit
def unpack(pairs: gl.tensor) -> gl.tensor:
    """In float32, with the last axis twice as long."""
    PTX: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    low, high = gl.inline_asm_elementwise(PTX, "=&r,=r,r", [pairs], (gl.int32, gl.int32), is_pure=True, pack=1)
    return gl.join(low, high).reshape(pairs.shape[:-1] + [2 * pairs.shape[-1]]).to(gl.float32, bitcast=True)


@jit
def larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """The larger size in each half, or NaN. The signs mean nothing."""
    return _word("max.NaN.xorsign.abs.bf16x2 $0, $1, $2;", a, b)


@jit
def largest(pairs: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.reduce(pairs, AXIS, larger)
