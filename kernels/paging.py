"""Addresses keys in a paged cache of [block, kv_head, slot, K|V], with any strides."""

import triton
import triton.language as tl


@triton.jit
def get_slot_offsets(
    block_table: tl.tensor,  # of one request
    tile: tl.tensor,
    key_mask: tl.tensor,  # [BLOCK_N], false where the table may have ended
    STRIDES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Returns [BLOCK_N, 1], the offsets of the keys from position `tile * BLOCK_N` on."""
    n = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    if BLOCK_SIZE % BLOCK_N == 0:  # the tile lies in one block
        block = tl.load(block_table + tile * BLOCK_N // BLOCK_SIZE).to(tl.int64)
    else:
        block = tl.load(block_table + n // BLOCK_SIZE, key_mask, 0).to(tl.int64)
    return (block * STRIDES[0] + (n % BLOCK_SIZE).to(tl.int64) * STRIDES[2])[:, None]
