"""First launch: merge the lists of a tile's tokens into one, sorted and free of repeats.

Each block in it comes with a mask that has a bit for every token that chose it.
"""

import triton
import triton.language as tl

from ._device_tiles import SIZES, find_tile, position_of

NO_BLOCK = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=[*SIZES, "batch_stride", "head_stride"])
def merge_lists_kernel(
    chosen_ptr,
    batch_stride,
    head_stride,
    token_stride,
    entry_stride,
    lists_ptr,
    query_offsets,
    key_offsets,
    queries,
    keys,
    sequences,
    tiles,
    capacity,
    list_length,
    key_heads,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    ENTRIES: tl.constexpr,
    WINDOW: tl.constexpr,
):
    """Fill `lists`, [tiles, 1 + capacity, 2]: (wholly past blocks, all blocks), then (block, mask) pairs."""
    program = tl.program_id(0).to(tl.int64)
    batch, head, tile = program // tiles // key_heads, program // tiles % key_heads, program % tiles
    sizes = queries, keys, sequences
    first_row, _end, query_span, key_span = find_tile(tile, query_offsets, key_offsets, sizes, GROUP, ROWS)
    first_token = first_row // GROUP
    last_token = tl.minimum((first_row + ROWS - 1) // GROUP, query_span[1] - 1)
    bits = tl.arange(0, TILE_TOKENS)
    token = (first_token + bits)[:, None]
    position = position_of(token, query_span, key_span)
    has_list = (token >= query_span[0]) & (token <= last_token) & (position >= 0)
    first_own_block = position_of(first_token, query_span, key_span) // BLOCK_SIZE
    chosen_ptr += batch * batch_stride + head * head_stride + token * token_stride
    list_ptr = lists_ptr + program * (1 + capacity) * 2
    words, places = tl.arange(0, WINDOW // 32)[None, None, :], tl.arange(0, 32)[None, None, :]

    # Each window of blocks starts at the next one chosen, so there are never more windows than entries.
    window_start, count, past_count = 0, 0, 0
    while window_start != NO_BLOCK:
        window = window_start + tl.arange(0, WINDOW)
        chosen = tl.full((TILE_TOKENS, WINDOW // 32), 0, tl.int32)  # a bit for each block of the window
        beyond = tl.full((), NO_BLOCK, tl.int32)
        for first_entry in range(0, list_length, ENTRIES):
            entry = (first_entry + tl.arange(0, ENTRIES))[None, :].to(tl.int64)
            blocks = tl.load(chosen_ptr + entry * entry_stride, has_list & (entry < list_length), -1)
            counts = (blocks >= 0) & (blocks <= position // BLOCK_SIZE)
            blocks = tl.where(counts, blocks, NO_BLOCK).to(tl.int32)
            ahead = (blocks - window_start)[:, :, None]
            chosen |= tl.reduce_or(tl.where(ahead >> 5 == words, 1 << (ahead & 31), 0), 1)
            beyond = tl.minimum(beyond, tl.min(tl.where(blocks >= window_start + WINDOW, blocks, NO_BLOCK)))
        flags = ((chosen[:, :, None] >> places) & 1).to(lists_ptr.dtype.element_ty)
        masks = tl.sum(flags << bits[:, None, None], 0).reshape(WINDOW)
        listed = (masks != 0).to(tl.int32)
        place = count + tl.cumsum(listed, 0)
        tl.store(list_ptr + 2 * place, window, mask=listed == 1)
        tl.store(list_ptr + 2 * place + 1, masks, mask=listed == 1)
        count += tl.sum(listed)
        past_count += tl.sum(tl.where(window < first_own_block, listed, 0))
        window_start = beyond
    tl.store(list_ptr, past_count)
    tl.store(list_ptr + 1, count)
