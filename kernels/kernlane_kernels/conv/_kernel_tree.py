"""Before a step on a tree of drafts: turn each draft's first child and next sibling into its parent."""

import triton
import triton.language as tl

from .._common._device import find_slot, link_ptr


@triton.jit
def find_parents_kernel(children, siblings, parents, table, BLOCK: tl.constexpr):
    request = tl.program_id(0).to(tl.int64)
    _slot, real = find_slot(table, request, 0)
    for first in range(0, parents.drafts, BLOCK):
        drafts = first + tl.arange(0, BLOCK).to(tl.int64)
        # Links point forwards, so one pass backwards meets a draft's elder siblings, and then its parent.
        eldest, parent = drafts, tl.zeros_like(drafts)
        for back in range(1, parents.drafts):
            earlier = tl.cast(parents.drafts - 1 - back, tl.int64)
            child = tl.load(link_ptr(children, request, earlier))
            sibling = tl.load(link_ptr(siblings, request, earlier))
            parent = tl.where((child == eldest) & (earlier < eldest), earlier, parent)
            eldest = tl.where((sibling == eldest) & (earlier < eldest), earlier, eldest)
        tl.store(link_ptr(parents, request, drafts), parent, mask=real & (drafts < parents.drafts))
