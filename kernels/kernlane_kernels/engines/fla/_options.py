"""FLA's options, in our terms."""

import torch
from torch import Tensor


def beta_scale(allow_neg_eigval: bool, use_beta_sigmoid_in_kernel: bool) -> float:
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval is set; expected use_beta_sigmoid_in_kernel with it")
    return 2.0 if allow_neg_eigval else 1.0


def log_rates(A_log: Tensor | None, v: Tensor, use_gate_in_kernel: bool) -> Tensor | None:
    """KDA's raw gate has a rate of 1 if none is given."""
    if not use_gate_in_kernel:
        return None
    return v.new_zeros(v.shape[-2], dtype=torch.float32) if A_log is None else A_log
