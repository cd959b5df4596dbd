"""How the four warpgroups of two adjacent programs tell each other their amax, as Gluon device functions.

A mailbox is cleared memory, with SLOTS slots of WORDS words for each warpgroup. All four post their messages in the
same order, and collect each before they post the one SLOTS / 2 later. So no slot is reused before it has been read.

A word is a pair of bfloat16 sizes, whose spare sign says which use of its slot it is from. It needs no flag or fence.
The wait has no bound. It assumes that programs start in order, as they do on Hopper, so that a partner is running or
takes the next free SM.
"""

from gpuopt.runtime.gluon import gl, jit
from gpuopt.runtime.pairs import larger

SLOTS = gl.constexpr(4)
WORDS = gl.constexpr(128)
_AWAIT = gl.constexpr("""{
    .reg .pred stale; .reg .b32 sign; mov.b32 $0, $3;
    AGAIN: xor.b32 sign, $0, $2; setp.lt.s32 stale, sign, 0;
    @stale ld.relaxed.gpu.global.b32 $0, [$1];
    @stale bra AGAIN;
}""")


@jit
def _places(mailbox: gl.tensor, message: gl.tensor, like: gl.tensor, SENDER: gl.constexpr) -> gl.tensor:
    """Senders 0 and 1 are this program's warpgroups, and 2 and 3 its partner's."""
    slot = ((2 * gl.program_id(0)) ^ SENDER) * SLOTS + (message & (SLOTS - 1))
    return mailbox + slot * WORDS + gl.arange(0, like.shape[0], like.type.layout)


@jit
def _sign(message: gl.tensor) -> gl.tensor:
    return ~(message // SLOTS) << 31


@jit
def post(mailbox: gl.tensor, message: gl.tensor, sizes: gl.tensor, SENDER: gl.constexpr) -> None:
    operands = [_places(mailbox, message, sizes, SENDER), (sizes & 0x7FFFFFFF) | _sign(message)]
    gl.inline_asm_elementwise("st.relaxed.gpu.global.b32 [$1], $2;", "=r,l,r", operands, gl.int32, False, 1)


@jit
def peek(mailbox: gl.tensor, message: gl.tensor, like: gl.tensor) -> gl.tuple:
    """Start reading a message, which may not have come yet."""
    seen = ()  # type: gl.tuple
    for sender in gl.static_range(4):
        seen += (gl.load(_places(mailbox, message, like, sender), volatile=True),)
    return seen


@jit
def collect(mailbox: gl.tensor, message: gl.tensor, seen: gl.tuple) -> gl.tensor:
    """Wait for whatever `peek` has not seen. Returns the largest of the four sizes."""
    sizes = gl.zeros_like(seen[0])
    for sender in gl.static_range(4):
        operands = [_places(mailbox, message, sizes, sender), _sign(message), seen[sender]]
        sizes = larger(sizes, gl.inline_asm_elementwise(_AWAIT, "=&r,l,r,r", operands, gl.int32, False, 1))
    return sizes
