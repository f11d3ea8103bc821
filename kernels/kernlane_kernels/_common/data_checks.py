"""The checks behind `validate_data=True`. They read tensor contents, so each one waits for the GPU."""

import torch


def check_range(name: str, values: torch.Tensor, low: float, high: float) -> None:
    outside = values[~((values >= low) & (values <= high))]  # written so that NaN is outside
    if outside.numel():
        raise ValueError(f"{name} holds {outside[0].item()}; expected values from {low} to {high}")


def check_offsets(name: str, offsets: torch.Tensor, tokens: int) -> None:
    check_range(name, offsets, 0, tokens)
    if offsets[0] != 0:
        raise ValueError(f"{name} starts with {offsets[0].item()}; expected 0")
    falls = (offsets.diff() < 0).nonzero()
    if falls.numel():
        at = int(falls[0])
        raise ValueError(f"{name} falls from {offsets[at]} to {offsets[at + 1]}; expected it never to fall")


def check_longest(name: str, offsets: torch.Tensor, most: int, limited_by: str) -> None:
    longest = int(offsets.diff().max()) if offsets.numel() > 1 else 0
    if longest > most:
        raise ValueError(f"{name} has a request of {longest} tokens; {limited_by} allows at most {most}")


def check_slots(name: str, indices: torch.Tensor, slots: int, null_block_id: int | None) -> None:
    """Each real slot belongs to one request. A slot past the pool is padding, but more likely a mistake."""
    table = indices if indices.ndim == 2 else indices[:, None]
    owner_of: dict[int, int] = {}
    for request, row in enumerate(table.tolist()):
        for slot in row:
            if slot < 0 or slot == null_block_id:
                continue
            if slot >= slots:
                raise ValueError(f"{name} holds slot {slot}; expected one below {slots}, or -1 for padding")
            if owner_of.setdefault(slot, request) != request:
                raise ValueError(
                    f"{name} gives slot {slot} to requests {owner_of[slot]} and {request}; expected one owner"
                )
