"""A state carries everything: where a sequence is cut, and which kernel takes each piece, does not matter."""

import random
from dataclasses import replace

import pytest
import torch
from kernel_calls import FEW_HEADS, make_call
from kernel_checks import assert_output_matches, assert_state_matches
from kernel_operators import CHUNKED, CONV_PREFILL, CONV_UPDATE, GDN_DECODE, KDA_DECODE, each

DECODER_OF = {"conv": CONV_UPDATE, "kda": KDA_DECODE, "gdn": GDN_DECODE}
PREFILL = [CONV_PREFILL, *CHUNKED]
# fp32 shows a small fault that the rounding of bf16 would hide.
seeded = pytest.mark.parametrize(("seed", "dtype"), [(0, torch.bfloat16), (1, torch.float32)], ids=str)


def run_in_pieces(call, pieces):
    """Each piece is an operator and how many more tokens it takes of each sequence."""
    call = call.but(pool=call["pool"].clone())
    position, outputs, order = call["boundaries"].tolist()[:-1], [], []
    for operator, lengths in pieces:
        rows = [start + t for start, length in zip(position, lengths, strict=True) for t in range(length)]
        outputs.append(replace(call.on_tokens(rows, lengths), operator=operator).launch().output)
        position = [start + length for start, length in zip(position, lengths, strict=True)]
        order += rows
    return torch.cat(outputs)[torch.tensor(order).argsort()], call["pool"]


def assert_same_result(call, result, other):
    assert_output_matches(call, result[0], other[0])
    assert_state_matches(call, result[1][call["slots"]], other[1][call["slots"]])


@each(PREFILL)
@seeded
def test_prefill_split_anywhere_equals_prefill_in_one_piece(operator, seed, dtype):
    choose = random.Random(seed).randint
    lengths = [choose(65, 96), choose(2, 32)]
    first = [choose(1, length - 1) for length in lengths]
    rest = [length - cut for length, cut in zip(lengths, first, strict=True)]
    call = make_call(operator, lengths, dtype=dtype, **FEW_HEADS)
    assert_same_result(call, run_in_pieces(call, [(operator, first), (operator, rest)]), call.run())


@each(PREFILL)
@seeded
def test_prefill_then_decode_equals_decoding_every_token(operator, seed, dtype):
    choose, decoder, steps = random.Random(seed).randint, DECODER_OF[operator.family], 2
    prompts = [choose(33, 48), choose(1, 4)]
    call = make_call(operator, [prompt + steps for prompt in prompts], dtype=dtype, **FEW_HEADS)
    served = run_in_pieces(call, [(operator, prompts), *[(decoder, [1, 1])] * steps])
    assert_same_result(call, served, replace(call, operator=decoder).run())
