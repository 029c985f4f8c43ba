"""Passes tiles between the programs of one launch, once per time step, without a barrier.

The lowest bit of each float32 carries a phase, and a receiver polls until all its values have the
step's phase. So a value and its validity arrive together, in one round trip to the L2 cache.

The mailbox is (channel, slot, sender, tile), and starts as zeros. Two slots suffice: a program
sends step t + 2 only after receiving step t + 1 from all the others, which have then read step t.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

SLOT_COUNT = 2
_SLOT_COUNT = gl.constexpr(SLOT_COUNT)
_MAX_POLL_COUNT = gl.constexpr(1 << 26)  # tens of seconds


@gluon.jit
def _get_slot(
    mailbox: gl.tensor, channel: gl.tensor, step: gl.tensor, tile: gl.tensor, SENDERS: gl.constexpr
) -> gl.tuple:
    """Return the first sender's addresses, and the step's phase."""
    units = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))[:, None]
    rows = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    slot = channel * _SLOT_COUNT + step % _SLOT_COUNT
    pointer = mailbox + slot * SENDERS * tile.numel + (rows * tile.shape[0] + units)
    return pointer, (step // _SLOT_COUNT + 1) % 2


@gluon.jit
def send_tile(
    mailbox: gl.tensor,
    channel: gl.tensor,
    sender: gl.tensor,
    step: gl.tensor,
    tile: gl.tensor,
    SENDERS: gl.constexpr,
) -> None:
    pointer, phase = _get_slot(mailbox, channel, step, tile, SENDERS)
    words = tile.to(gl.int32, bitcast=True) & -2 | phase
    gl.store(pointer + sender * tile.numel, words, cache_modifier=".cg")


@gluon.jit
def receive_tiles(
    mailbox: gl.tensor, channel: gl.tensor, step: gl.tensor, like: gl.tensor, SENDERS: gl.constexpr
) -> gl.tuple:
    """Wait for each sender's tile for `step`, with the shape and layout of `like`."""
    pointer, phase = _get_slot(mailbox, channel, step, like, SENDERS)
    tiles = (like,) * SENDERS
    is_pending = True
    poll_count = 0
    while is_pending:
        gl.device_assert(poll_count < _MAX_POLL_COUNT, "a slice of the recurrence timed out")
        received: gl.tuple = ()
        mismatches = gl.zeros_like(like, dtype=gl.int32)
        for sender in gl.static_range(SENDERS):
            words = gl.load(pointer + sender * like.numel, volatile=True)
            mismatches |= words ^ phase
            received += (words.to(gl.float32, bitcast=True),)
        tiles = received
        is_pending = gl.max(mismatches & 1) != 0
        poll_count += 1
    return tiles
