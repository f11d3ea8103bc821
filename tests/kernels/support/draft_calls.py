"""Calls that verify chains or trees of drafts, and leave a state for each draft in a buffer."""

import torch
from kernel_calls import FEW_HEADS, indices, make_call

UNWRITTEN = 7


def buffer_name(operator):
    return "draft_windows" if operator.family == "conv" else "draft_states"


def make_verification(operator, trees, *, rows=None, room=None, chain=False, **options):
    """Each tree lists its drafts' parents, with 0 for the root's. Request n has row N − 1 − n of N + 1."""
    call = make_call(operator, [len(tree) for tree in trees], **FEW_HEADS | options)
    longest = max(map(len, trees))
    shape = len(trees) + 1, longest if room is None else room, *call["pool"].shape[1:]
    call = call.but(
        **{buffer_name(operator): call["pool"].new_full(shape, UNWRITTEN)},
        draft_rows=indices(reversed(range(len(trees))) if rows is None else rows, call["slots"].dtype),
    )
    if chain:
        return call
    parents = indices([padded(tree, longest, 0) for tree in trees], call["slots"].dtype)
    if operator.family != "conv":
        return call.but(draft_parents=parents)
    children = [[first_child(tree, draft, after=draft) for draft in range(longest)] for tree in trees]
    siblings = [
        padded(
            [-1] + [first_child(tree, tree[draft], after=draft) for draft in range(1, len(tree))], longest, -1
        )
        for tree in trees
    ]
    return call.but(
        draft_children=indices(children, parents.dtype),
        draft_siblings=indices(siblings, parents.dtype),
        draft_parents=torch.full_like(parents, UNWRITTEN),
    )


def padded(values, length, filler):
    return [*values, *[filler] * (length - len(values))]


def first_child(tree, parent, after):
    return next((draft for draft in range(after + 1, len(tree)) if tree[draft] == parent), -1)


def random_tree(choose, drafts):
    return [0, *(choose(0, draft - 1) for draft in range(1, drafts))]


def path_to(tree, draft):
    return [*path_to(tree, tree[draft]), draft] if draft else [0]
