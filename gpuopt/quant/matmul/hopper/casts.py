"""Taking a warpgroup's 64 x 256 gradient back through an activation and casting it, as Gluon device functions.

The copies are those that the standalone cast makes of the stored gradient, to the bit.

Unrolled over a warpgroup's registers, this would be too long for the instruction cache. So it loops over pieces that
lie in shared memory as pairs of bfloat16: for each half of the features, one of dy, of gate and of any up. They are
overwritten by the activation's result, gate's gradient and up's, which are then cast.
"""

from typing import TypeAlias

from gpuopt.ops.activation.formulas import activate, activate_backward
from gpuopt.quant.cast.layout import encoding_of
from gpuopt.quant.cast.rounding import abs_bits, encode_words, scale_byte, scale_inverse, scale_value, widen_scaled
from gpuopt.quant.matmul.hopper import mailbox
from gpuopt.quant.matmul.hopper.loop import Feed
from gpuopt.runtime.gluon import Descriptor, Shared, barrier, gl, jit, reinterpret, tma_store_wait
from gpuopt.runtime.pairs import larger, largest, pack, unpack
from gpuopt.runtime.ring import await_slot, release
from gpuopt.runtime.warpgroup import send

Place: TypeAlias = gl.tuple  # a warpgroup's first token and feature, and how many of each the matrix has
Own: TypeAlias = gl.tuple  # a warpgroup's two slots of staging, and its 256 words for tables of factors
Grads: TypeAlias = gl.tuple  # with one for each gradient: row codes and scales, column codes and scales, partial sums
Targets: TypeAlias = gl.tuple  # the codes, scales and amax of the result's columns; the `Grads`; any mailbox

# A thread has 4 adjacent tokens, which make a word of a column's codes.
_PAIRS = gl.constexpr(gl.BlockedLayout([4, 4], [4, 8], [4, 1], [1, 0]))
_VALUES = gl.constexpr(gl.BlockedLayout([4, 8], [4, 8], [4, 1], [1, 0]))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 32, rank=2))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def make_own() -> Own:
    staging = gl.allocate_shared_memory(gl.int32, [2, 64, 32], _SWIZZLED)
    return staging, gl.allocate_shared_memory(gl.float32, [256], _FLAT)


@jit
def table(own: Own, index: gl.tensor, WORDS: gl.constexpr) -> Shared:
    """The index-th table of this size."""
    return reinterpret(own[1], gl.float32, [256 // WORDS, WORDS], _FLAT).index(index)


@jit
def piece(buffer: Shared, step: gl.tensor, GROUP: gl.constexpr, part: gl.tensor, PARTS: gl.constexpr) -> Shared:
    """A part of the features of a warpgroup's piece, in the slot that an operand's buffer has for this step."""
    EACH: gl.constexpr = buffer.shape[1] // 64  # pieces in a slot
    pieces = reinterpret(buffer, gl.int32, [2 * EACH * PARTS, 64, 64 // PARTS], _SWIZZLED)
    return pieces.index(((step & 1) * EACH + GROUP % EACH) * PARTS + part)


@jit
def _scratch(room: Shared, index: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> Shared:
    """The index-th matrix of words in the 16 KiB of a piece or of the staging."""
    return reinterpret(room, gl.int32, [4096 // (HEIGHT * WIDTH), HEIGHT, WIDTH], _PLAIN).index(index)


@jit
def _multipliers(
    amax: gl.tensor, scales: gl.tuple, first: gl.tensor, count: gl.tensor, block: gl.tensor, ENCODING: gl.constexpr
) -> gl.tensor:
    """Store the scales of each matrix's lines, which follow each other in `amax`, unless the block is negative."""
    LINES: gl.constexpr = amax.shape[0] // len(scales)
    index, stored = gl.arange(0, amax.shape[0], amax.type.layout), scale_byte(abs_bits(amax), ENCODING)
    lines, places = first + (index & (LINES - 1)), gl.where(index < LINES, scales[0], scales[-1])
    gl.store(places + block.to(gl.int64) * count + lines, scale_value(stored), (lines < count) & (block >= 0))
    return scale_inverse(stored)


@jit
def _scaled(source: Shared, multipliers: gl.tensor, at: gl.tuple) -> gl.tensor:
    """A piece in float32. A token is never negative, so its sign is a zero that is not a constant."""
    values = reinterpret(source, gl.bfloat16, [64, 128], gl.NVMMASharedLayout(128, 16, rank=2)).load(_VALUES)
    return widen_scaled(values, multipliers, at[0] >> 31)


@jit
def _send_codes(
    scaled: gl.tensor, target: Descriptor, where: gl.tuple, own: Own, turn: gl.tensor, ENCODING: gl.constexpr
) -> None:
    ELEMENT: gl.constexpr = ENCODING.format.element
    words = encode_words(scaled, ELEMENT)
    if len(where) == 3:  # every eighth column is staged together, which spares the stores bank conflicts
        words = words.reshape(16, 8, 16).permute(1, 0, 2)
    send(words, target, where, reinterpret(own[0], gl.int32, [2] + target.block_type.shape, target.layout), turn & 1)


@jit
def _cast_columns(
    source: Shared,
    multipliers: Shared,
    target: Descriptor,
    at: gl.tuple,
    own: Own,
    turn: gl.tensor,
    ENCODING: gl.constexpr,
) -> None:
    scaled = _scaled(source, multipliers.load(gl.SliceLayout(0, _VALUES))[None, :], at)
    _send_codes(scaled.permute(1, 0), target, [0, at[1] >> 3, at[0] >> 2], own, turn, ENCODING)


@jit
def _differentiate(
    buffers: gl.tuple,
    step: gl.tensor,
    half: gl.tensor,
    across: gl.tuple,
    own: Own,
    JOB: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Overwrite a half's pieces. Raise each thread's amax `across` its rows, and stage that down its columns."""
    KIND: gl.constexpr = JOB.activation
    GRADS: gl.constexpr = len(across)
    for part in range(2):
        parts = [piece(buffer, step, GROUP, part, 2) for buffer in buffers]
        dy, gate = unpack(parts[0].load(_PAIRS)), unpack(parts[1].load(_PAIRS))
        up = unpack(parts[2].load(_PAIRS)) if GRADS > 1 else 1.0
        activated = activate(gate, KIND, False)
        grads = (pack(activate_backward(dy * up, gate, KIND, False)), pack(dy * activated))
        raised = ()  # type: gl.tuple
        if encoding_of(JOB, 0, 1) is not None:
            parts[0].store(pack(activated * up))
        for n in gl.static_range(GRADS):
            parts[1 + n].store(grads[n])
            own_rows = largest(grads[n].reshape(64, 8, 4), 2)
            raised += (larger(across[n], gl.convert_layout(own_rows, across[n].type.layout, assert_trivial=True)),)
            if encoding_of(JOB, 1, 1) is not None:
                _scratch(own[0], 4 * half + 2 * n + part, 16, 32).store(largest(grads[n].reshape(16, 4, 32), 1))
        across = raised
    return across


@jit
def _staged_amax(own: Own, half: gl.tensor, GRADS: gl.constexpr) -> gl.tensor:
    """Of the columns of each gradient in turn, in pairs."""
    staged = reinterpret(own[0], gl.int32, [4 // GRADS, 2 * GRADS, 16, 32], gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
    partial = staged.index(half * (2 // GRADS)).load(gl.BlockedLayout([1, 16, 1], [1, 1, 32], [4, 1, 1], [2, 1, 0]))
    return largest(partial, 1).reshape(64 * GRADS)


@jit
def _row_multipliers(
    across: gl.tuple, spare: Shared, scales: gl.tuple, place: Place, own: Own, ENCODING: gl.constexpr
) -> gl.tuple:
    """Store the scales of each gradient's rows. One thread works out a row's multiplier, and tells the others."""
    LINES: gl.constexpr = 64 * len(across)
    for n in gl.static_range(len(across)):
        _scratch(spare, n, 64, 8).store(across[n])
    sizes = unpack(_scratch(spare, 0, LINES, 8).load(gl.BlockedLayout([1, 8], [32, 1], [4, 1], [1, 0])))
    amax = gl.max(abs_bits(sizes), 1).to(gl.float32, bitcast=True)
    table(own, 0, LINES).store(_multipliers(amax, scales, place[0], place[2], place[1] >> 8, ENCODING))
    multipliers = ()  # type: gl.tuple
    for n in gl.static_range(len(across)):
        multipliers += (table(own, n, 64).load(gl.SliceLayout(1, _VALUES))[:, None],)
    return multipliers


@jit
def _store_sums(source: Shared, spare: Shared, partial_sums: gl.tensor, at: gl.tuple, features: gl.tensor) -> None:
    """Those of a piece's columns. Each warpgroup has a row of the partial sums."""
    scratch = _scratch(spare, 0, 16, 128)
    scratch.store(gl.sum(unpack(source.load(_PAIRS)).reshape(16, 4, 128), 1).to(gl.int32, bitcast=True))
    sums = gl.sum(scratch.load(gl.BlockedLayout([16, 1], [1, 32], [1, 4], [1, 0])).to(gl.float32, bitcast=True), 0)
    columns = at[1] + gl.arange(0, 128, sums.type.layout)
    gl.store(partial_sums + (at[0] >> 6).to(gl.int64) * features + columns, sums, columns < features)


@jit
def _cast_gradients(
    pieces: gl.tuple,
    grads: Grads,
    multipliers: gl.tuple,
    letter: gl.tuple,
    place: Place,
    own: Own,
    half: gl.tensor,
    JOB: gl.constexpr,
) -> None:
    """Write a half's copies and sums, given its rows' multipliers. The first piece is spare by now.

    The rows go first, which gives the `letter`, a mailbox and a message of the columns' amax, time to come.
    """
    GRADS: gl.constexpr = len(pieces) - 1
    ROWS: gl.constexpr = encoding_of(JOB, 1, 0)
    COLUMNS: gl.constexpr = encoding_of(JOB, 1, 1)
    row_codes, column_codes, column_scales, partial_sums = grads[0], grads[2], grads[3], grads[4]
    at, features = (place[0], place[1] + 128 * half), place[3]
    sent = half * GRADS * ((ROWS is not None) + (COLUMNS is not None))
    if COLUMNS is not None:
        seen = mailbox.peek(letter[0], letter[1], gl.arange(0, 64 * GRADS, gl.BlockedLayout([1], [32], [4], [0])))
    for n in gl.static_range(GRADS):
        if partial_sums[n] is not None:
            _store_sums(pieces[1 + n], pieces[0], partial_sums[n], at, features)
    for n in gl.static_range(0 if ROWS is None else GRADS):
        _send_codes(_scaled(pieces[1 + n], multipliers[n], at), row_codes[n], [at[0], at[1] >> 2], own, sent, ROWS)
        sent += 1
    if COLUMNS is not None:
        amax = unpack(mailbox.collect(letter[0], letter[1], seen))
        block = gl.where(at[0] & 255 == 0, at[0] >> 8, -1)  # the first of its four warpgroups stores the scales
        table(own, 0, 128 * GRADS).store(_multipliers(amax, column_scales, at[1], features, block, COLUMNS))
        for n in gl.static_range(GRADS):
            _cast_columns(pieces[1 + n], table(own, n, 128), column_codes[n], at, own, sent + n, COLUMNS)


@jit
def cast_pieces(
    feed: Feed,
    count: gl.tensor,
    targets: Targets,
    amax: gl.tensor,
    place: Place,
    turn: gl.tensor,
    own: Own,
    JOB: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Cast the pieces of the two steps from `count`, and hand those back.

    `amax` is that of the result's columns, and `turn` counts this program's tiles.
    """
    buffers, rings = feed
    hidden, grads, box = targets
    GRADS: gl.constexpr = len(JOB.encodings) - 1
    HIDDEN: gl.constexpr = encoding_of(JOB, 0, 1)
    ROWS: gl.constexpr = encoding_of(JOB, 1, 0)
    buffers = (buffers[GROUP], buffers[2], buffers[3])[: 1 + GRADS]
    if HIDDEN is not None:  # the warpgroup of the first token stores the scales
        own[1].store(_multipliers(amax, (hidden[1],), place[1], place[3], -place[0], HIDDEN))
    tma_store_wait(0)  # the staging is about to hold maxima
    barrier()

    across = (gl.zeros((64, 8), gl.int32, gl.BlockedLayout([4, 1], [4, 8], [4, 1], [1, 0])),) * GRADS
    for half in range(2):
        step, at = count + half, (place[0], place[1] + 128 * half)
        await_slot(rings[1], step)
        await_slot(rings[2], step)  # even with no up: no slot may be handed back before it has been claimed
        across = _differentiate(buffers, step, half, across, own, JOB, GROUP)
        if box is not None:
            mailbox.post(box, 2 * turn + half, _staged_amax(own, half, GRADS), GROUP)
        if HIDDEN is not None:
            _cast_columns(piece(buffers[0], step, GROUP, 0, 1), table(own, half, 128), hidden[0], at, own, half, HIDDEN)

    spare = piece(buffers[0], count, GROUP, 0, 1)
    multipliers = None if ROWS is None else _row_multipliers(across, spare, grads[1], place, own, ROWS)
    for half in range(2):
        pieces = [piece(buffer, count + half, GROUP, 0, 1) for buffer in buffers]
        _cast_gradients(pieces, grads, multipliers, (box, 2 * turn + half), place, own, half, JOB)
        for n in gl.static_range(3):  # the last send has fenced what every warp did to these slots
            release(rings[n], count + half)
