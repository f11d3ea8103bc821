"""A frame's transition and injection, from its Gram matrix A, its value-key products B and its decay."""

import math

import torch

from .._common.checks import check_tensor
from .._common.hardware import launch_device, multiprocessors
from .._common.runtime.compiling import compilable
from .._common.runtime.replay import allocate, launch, replayable
from ._kernel import delta_factors_kernel

__all__ = ["can_use_vdn_delta_factors", "delta_factor_apply", "vdn_delta_factors"]

SIZE = 128
RULES = ("vdn_solve", "vdn_scaled", "sana_scaled")
Factors = tuple[torch.Tensor, torch.Tensor]


def vdn_delta_factors(A: torch.Tensor, B: torch.Tensor, alpha: torch.Tensor) -> Factors:
    """diag(alpha) (I + A)⁻¹ and B (I + A)⁻¹, in one launch.

    A (symmetric, positive semi-definite) and B are contiguous fp32 [..., 128, 128]; alpha is [..., 128].
    Both results are NaN for a matrix whose I + A is not positive definite.
    """
    _check_fusable(A, B, alpha)
    return _fused_delta_factors(A, B, alpha, tokens=1)


def can_use_vdn_delta_factors(A: torch.Tensor, B: torch.Tensor, alpha: torch.Tensor) -> bool:
    """Whether `vdn_delta_factors` accepts these inputs."""
    try:
        _check_fusable(A, B, alpha)
    except ValueError:
        return False
    return True


def delta_factor_apply(
    rule: str,
    alpha: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    *,
    tokens_per_frame: int,
    fused: bool = False,
) -> Factors:
    """The transition and injection of a rule, with n = `tokens_per_frame`:

        vdn_solve      diag(alpha) (I + A)⁻¹       B (I + A)⁻¹
        vdn_scaled     diag(alpha) (I + A/n)⁻¹     (B/√n) (I + A/n)⁻¹
        sana_scaled    diag(alpha) (I − A/n)       B/√n

    The solving rules run as a chain of torch calls, at any size; with `fused`, they run in the kernel
    wherever `can_use_vdn_delta_factors` is true.
    """
    if rule not in RULES:
        raise ValueError(f"rule is {rule!r}; expected one of {RULES}")
    if not isinstance(tokens_per_frame, int) or tokens_per_frame < 1:
        raise ValueError(f"tokens_per_frame is {tokens_per_frame!r}; expected a positive integer")
    tokens = 1 if rule == "vdn_solve" else tokens_per_frame
    if fused and rule != "sana_scaled" and can_use_vdn_delta_factors(A, B, alpha):
        return _fused_delta_factors(A, B, alpha, tokens)

    _check_shapes(A, B, alpha, (torch.float32, torch.float64))
    if tokens > 1 or rule == "sana_scaled":
        A, B = A / tokens, B / math.sqrt(tokens)
    identity = torch.eye(A.shape[-1], dtype=A.dtype, device=A.device)
    if rule == "sana_scaled":
        return alpha[..., None] * (identity - A), B
    factor, failed = torch.linalg.cholesky_ex(identity + A)  # plain `cholesky` would wait for the GPU
    half = torch.linalg.solve_triangular(factor, identity, upper=False)
    bad = (failed != 0) | ~A.sum((-2, -1)).isfinite()  # Cholesky reads only one triangle
    inverse = (half.mT @ half).masked_fill_(bad[..., None, None], math.nan)
    return alpha[..., None] * inverse, B @ inverse


def _check_shapes(
    A: torch.Tensor, B: torch.Tensor, alpha: torch.Tensor, dtypes: tuple[torch.dtype, ...]
) -> None:
    if not isinstance(A, torch.Tensor):
        raise ValueError(f"A is {type(A).__name__}; expected a tensor")
    if A.ndim < 2 or A.shape[-1] != A.shape[-2]:
        raise ValueError(f"A has shape {list(A.shape)}; expected square matrices, [..., K, K]")
    check_tensor("A", A, A.device, dtypes)
    check_tensor("B", B, A.device, (A.dtype,), (*A.shape[:-2], "V", A.shape[-1]))
    check_tensor("alpha", alpha, A.device, (A.dtype,), tuple(A.shape[:-1]))


def _check_fusable(A: torch.Tensor, B: torch.Tensor, alpha: torch.Tensor) -> None:
    launch_device("A", A)
    _check_shapes(A, B, alpha, (torch.float32,))
    for name, tensor in (("A", A), ("B", B)):
        if tensor.shape[-2:] != (SIZE, SIZE):
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [..., {SIZE}, {SIZE}]")
    for name, tensor in (("A", A), ("B", B), ("alpha", alpha)):
        if not tensor.is_contiguous():
            raise ValueError(f"{name} has strides {list(tensor.stride())}; expected a contiguous tensor")


@compilable(lambda call: (torch.empty_like(call["A"]), torch.empty_like(call["B"])))
@replayable
def _fused_delta_factors(A: torch.Tensor, B: torch.Tensor, alpha: torch.Tensor, tokens: int) -> Factors:
    transition, injection = allocate(A), allocate(B)
    if A.numel():
        launch(
            delta_factors_kernel,
            A.numel() // SIZE**2,
            *(A, B, alpha, transition, injection),
            a_factor=1 / tokens,
            b_factor=tokens**-0.5,
            sm_count=multiprocessors(A.device),
            num_warps=8,
            enable_fp_fusion=False,  # or the variant for unaligned pointers could round differently
        )
    return transition, injection
