"""Third launch, of a decoding step that was split: join the softmaxes over the parts of each list."""

import triton
import triton.language as tl

from .._common._device import LOG2_E, exp, narrow


@triton.jit(do_not_specialize=["parts"])
def join_parts_kernel(
    part_out_ptr,
    part_lse_ptr,
    out_ptr,
    lse_ptr,
    parts,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    MOST_PARTS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    part, channels = tl.arange(0, MOST_PARTS), tl.arange(0, BLOCK_D)
    lse = tl.load(part_lse_ptr + row * parts + part, mask=part < parts, other=float("-inf"))
    inside = (part < parts)[:, None] & (channels < D)[None, :]
    outputs = tl.load(part_out_ptr + (row * parts + part[:, None]) * D + channels[None, :], inside, 0.0)

    peak = tl.max(lse)
    shares = exp(lse - tl.where(peak == float("-inf"), 0.0, peak))
    total = tl.sum(shares)
    total = tl.where(total == 0, 1.0, total)  # a row with no key gives zeros, and an lse of -inf
    output = narrow(tl.sum(outputs * (shares / total)[:, None], 0), out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * D + channels, output, mask=channels < D)
    if lse_ptr is not None:
        tl.store(lse_ptr + row, peak + tl.log2(total) / LOG2_E)
