"""Random calls of the one-launch decode step, and the two calls that it must equal."""

import torch
from kernel_calls import ON_GPU, boundaries_of, indices, normal, uniform

import kernlane_kernels
from kernlane import assert_matches
from kernlane_kernels import causal_conv1d_update, fused_recurrent_kda

# Key heads, value heads, K and V. A GPU gets the tuned head size.
HEADS = (2, 2, 128, 128) if ON_GPU else (1, 1, 16, 16)
POOLS = ("conv_state", "initial_state")


def make_step(
    lengths,
    accepted=None,
    *,
    columns=3,
    dense=False,
    heads=HEADS,
    width=4,
    dtype=torch.bfloat16,
    pool_dtype=torch.float32,
):
    """The arguments, by name. With `accepted`, each request has room for `columns` tokens."""
    key_heads, value_heads, key_size, value_size = heads
    requests, columns = len(lengths), 1 if accepted is None else columns
    channels, slots = 2 * key_heads * key_size + value_heads * value_size, requests * columns + 2
    rows = (requests, lengths[0]) if dense else (1, sum(lengths))
    table = indices((torch.randperm(slots - 2) + 1).tolist())
    return {
        "x": normal(*rows, channels).to(dtype),
        "conv_state": normal(slots, width - 2 + columns, channels).to(dtype).mT,
        "weight": normal(channels, width),
        "bias": normal(channels),
        "g": normal(*rows, value_heads, key_size).to(dtype),
        "beta": normal(*rows, value_heads).to(dtype),
        "initial_state": (normal(slots, value_heads, value_size, key_size) / 4).to(pool_dtype),
        "cu_seqlens": None if dense else boundaries_of(lengths),
        "ssm_state_indices": table if accepted is None else table.view(requests, columns),
        "num_accepted_tokens": None if accepted is None else indices(accepted),
        "sigmoid_beta": True,
        "compute_gate": True,
        "a_log": uniform(-0.5, 0.5, value_heads),
        "g_bias": uniform(-8, 2, value_heads * key_size),
    }


def two_calls(x, conv_state, weight, bias, g, beta, activation="silu", **options):
    slots, offsets = options["ssm_state_indices"], options["cu_seqlens"]
    mixed = causal_conv1d_update(
        *(x.mT if offsets is None else x[0], conv_state, weight, bias, activation),
        conv_state_indices=slots if slots is None or slots.ndim == 1 else slots[:, 0],
        num_accepted_tokens=options["num_accepted_tokens"],
        query_start_loc=offsets,
        null_block_id=options.get("null_block_id"),
    )
    mixed = mixed.mT if offsets is None else mixed[None]
    _, heads, value_size, key_size = options["initial_state"].shape
    q, k = mixed[..., : -heads * value_size].unflatten(2, (2, -1, key_size)).unbind(2)
    v = mixed[..., -heads * value_size :].unflatten(2, (heads, value_size))
    return fused_recurrent_kda(q, k, v, g, beta, **options)[0]


def run(step, function=kernlane_kernels.fused_conv_recurrent_kda):
    """The output and both pools, from a call on copies of the pools."""
    pools = {name: step[name].clone() for name in POOLS}
    return function(**step | pools), *pools.values()


def assert_as_two_calls(step, result=None, *, exact=True):
    """On a GPU, the order of a sum follows the register layout, which the two share only for keys of 128."""
    (output, window, state), expected = result or run(step), run(step, two_calls)
    assert (output.shape, output.dtype) == (expected[0].shape, expected[0].dtype)
    assert torch.equal(window, expected[1]), "the convolution's pools differ"
    if not ON_GPU or (exact and state.shape[3] == 128):
        assert torch.equal(output, expected[0]), "the outputs differ"
        assert torch.equal(state, expected[2]), "the states differ"
    else:
        assert_close((output, window, state), expected)


def assert_close(result, expected):
    (output, window, state), exact = result, [tensor.double() for tensor in expected]
    assert torch.equal(window, expected[1]), "the convolution's pools differ"
    for name, got, wanted in (("output", output, exact[0]), ("state", state, exact[2])):
        precision = torch.bfloat16 if state.dtype == torch.bfloat16 else got.dtype
        bounds = {"rtol": 5e-5, "atol": 5e-5 * wanted.abs().max().item(), "norm": 5e-5}
        assert_matches(
            got, wanted, name=name, **bounds if precision == torch.float32 else {"precision": precision}
        )
